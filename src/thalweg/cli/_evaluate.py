"""``thalweg evaluate``."""

from typing import Annotated, Any

from typer import Argument

from thalweg._plaintext import columns
from thalweg.cli import _options as shared
from thalweg.cli._options import option
from thalweg.cli._progress import progress_display
from thalweg.cli._run_options import with_run_options
from thalweg.cli._tables import describe_stage
from thalweg.cli._terminal import OUT, print_json, running, safe
from thalweg.finetune import evaluate
from thalweg.finetune.options import EVALUATE_OPTIONS

_HELP = {
    "load_in_4bit": "Load the layers' weights in 4 bits.",
    "dtype": "float32, bfloat16 or float16. [default: the checkpoint's]",
    "plain_dpo": "For preference pairs: always prefer the chosen answer, ignoring safety flags.",
    "force": "Write over an existing --out.",
}
# Each metric's title, and whether it is shown as a percentage.
_FIGURES = {
    "loss": ("Loss", False),
    "perplexity": ("Perplexity", False),
    "token_accuracy": ("Token accuracy", True),
    "exact_match": ("Exact match", True),
    "pair_accuracy": ("Pair accuracy", True),
}


@with_run_options(EVALUATE_OPTIONS, _HELP)
def command(
    model: shared.Model,
    data: Annotated[str, Argument(help="A file, a folder, or a data set on the hub.")],
    *,
    baseline: Annotated[
        str | None, option("A second model to compare with, on the same rows.", "MODEL")
    ] = None,
    out: Annotated[str | None, option("Save each row's answer, as JSON Lines.", "FILE")] = None,
    answers: Annotated[
        bool, option("Generate answers by greedy decoding, to measure exact match.")
    ] = True,
    answer_pattern: Annotated[
        str | None,
        option(
            "Compare only the last match of this regular expression, or that match's first group.",
            "REGEX",
        ),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        option("The most tokens in an answer. [default: about twice the reference answer's]", "N"),
    ] = None,
    batch_size: Annotated[int, option("The most answers to generate at once.", "N")] = 32,
    limit: Annotated[
        int | None, option("Score only a fixed sample of this many rows.", "N")
    ] = None,
    as_json: shared.AsJson = False,
    **options: Any,
) -> None:
    """Score a model on your data: its loss, its token accuracy, and whether its answers are right.

    DATA is anything that finetune reads. For public benchmarks, use lm-evaluation-harness.

    \b
    Examples:
      thalweg evaluate tuned test.jsonl --baseline HuggingFaceTB/SmolLM2-135M-Instruct
      thalweg evaluate tuned test.jsonl --answer-pattern '#### (.*)' --out answers.jsonl
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    options |= {"baseline": baseline, "out": out, "answers": answers, "limit": limit}
    options |= {"answer_pattern": answer_pattern, "max_new_tokens": max_new_tokens}
    with running(resumes=False), progress_display(describe_stage) as show:
        found = evaluate(model, data, **options, batch_size=batch_size, on_step=show)
    if as_json:
        print_json(found)
    else:
        OUT.print(safe(_describe(found)))


def _describe(found: dict[str, Any]) -> str:
    models = [found, found["baseline"]] if "baseline" in found else [found]
    table = [["", "Model", "Baseline", "Difference (95% interval)"]]
    for name, (title, share) in _FIGURES.items():
        if found[name] is not None:
            spec = ".1%" if share else ".4f" if name == "loss" else ",.2f"
            values = ["" if one[name] is None else format(one[name], spec) for one in models]
            table.append([title, *values, _difference(found.get("difference", {}).get(name), spec)])
    unit = "pairs" if found["format"] == "preference" else "rows"
    lines = [f"{found['rows']:,} {unit}, with {found['tokens']:,} scored tokens", ""]
    lines.append(columns(table if len(models) > 1 else [row[:2] for row in table[1:]]))
    if (gained := found.get("reward_accuracy")) is not None:
        lines.append(f"\nAgainst the baseline, the winner gained on the loser in {gained:.1%}.")
    return "\n".join(lines)


def _difference(found: dict[str, float | None] | None, spec: str) -> str:
    if found is None:
        return ""
    if found["low"] is None:
        return f"{found['change']:+{spec}} (too few rows for an interval)"
    return f"{found['change']:+{spec}} ({found['low']:+{spec}} to {found['high']:+{spec}})"
