"""``thalweg compare``."""

from collections import deque
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from thalweg._plaintext import duration
from thalweg.cli import _options as shared
from thalweg.cli._options import option
from thalweg.cli._progress import progress_display
from thalweg.cli._run_options import with_run_options
from thalweg.cli._terminal import ERR, OUT, print_json, running, safe
from thalweg.finetune import compare_optimizers
from thalweg.finetune.options import OPTIMIZERS, SHARED_OPTIONS

_HELP = {
    "batch_size": "The batch size in rows, for every optimizer. [default: 8]",
    "eval_data": "A file of test rows for the final score.",
    "eval_rows": "The rows in each held-out set (validation, test). [default: 2%, from 4 to 256]",
    "seed": "The random seed from which each run's seed is derived.",
}


@with_run_options(SHARED_OPTIONS, _HELP)
def command(
    model: shared.Model,
    data: Annotated[str, Argument(help="A data file, or a folder of data files.")],
    *,
    out: Annotated[
        str, option("The folder for the journal of finished runs and the report.", "DIR")
    ],
    minutes: Annotated[float, option("The training time of each run, in minutes.", "M")],
    optimizers: Annotated[
        str,
        option(
            "The optimizers to compare, separated by commas. The first is the baseline.", "NAMES"
        ),
    ] = ",".join(OPTIMIZERS),
    trials: Annotated[int, option("How many learning rates to try for each optimizer.", "N")] = 4,
    seeds: Annotated[
        int, option("How many seeds to run at each optimizer's best learning rate.", "N")
    ] = 4,
    as_json: shared.AsJson = False,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Repeat failed runs.")] = False,
    **options: Any,
) -> None:
    """Find which optimizer of finetune does best on your model and your data.

    Every optimizer gets the same training time and the same learning rate tuning. The comparison
    takes M x (trials + seeds) minutes for each optimizer, plus loading and scoring, and keeps no
    weights. Repeat the command to resume it, or to add optimizers, trials or seeds.

    \b
    Example:
      thalweg compare HuggingFaceTB/SmolLM2-135M-Instruct rows.jsonl --out results --minutes 2
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    options |= {"out": out, "minutes": minutes, "optimizers": optimizers, "trials": trials}
    options |= {"seeds": seeds, "retry_failed": retry_failed}
    with running(), progress_display(_describe) as show:
        result = compare_optimizers(model, data, **options, on_step=show)
    ERR.print(safe(f"Report: {Path(out) / 'report.html'}\n"))
    if as_json:
        print_json(result.to_dict())
    else:
        OUT.print(safe(str(result)))


def _describe(recent: deque[dict[str, Any]]) -> str:
    step = recent[-1]
    left = duration(step["seconds_left"])
    return f"run {step['run']} of {step['runs']}  {step['optimizer']}  {left} left"
