"""The public function. It checks its options before any heavy library is loaded."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from thalweg._checks import check_choice, check_integer, check_number
from thalweg.errors import InputError
from thalweg.finetune._api import PathLike, preview
from thalweg.finetune._config import OPTIMIZERS, FinetuneConfig

if TYPE_CHECKING:
    from thalweg.finetune._compare._result import OptimizerComparison


def compare_optimizers(
    model: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    minutes: float,
    optimizers: str | Sequence[str] = OPTIMIZERS,
    trials: int = 4,
    seeds: int = 4,
    batch_size: int | None = None,
    max_length: int | None = None,
    eval_data: PathLike | None = None,
    eval_rows: int | None = None,
    embeddings: bool = True,
    lora_rank: int = 8,
    dtype: str | None = None,
    device: str | None = None,
    seed: int = 0,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    chat_template: PathLike | None = None,
    retry_failed: bool = False,
    force: bool = False,
    trust_remote_code: bool = False,
    on_step: Callable[[dict[str, Any]], None] | None = None,
) -> "OptimizerComparison":
    """Find which optimizer of :func:`finetune` does best on a model and a file, at equal time.

    Each tries ``trials`` rates around its automatic one, and runs the best on ``seeds`` fresh
    seeds. Rates are chosen on one set of held-out rows, and scored on another. Every run has a
    process of its own, so that its peak memory is its own; no weights are kept. The same call
    again repeats no run, also with more optimizers, trials or seeds.

    Args:
        model: A hub name or a folder.
        data: A file, or a folder of them.
        out: The folder for the journal, ``comparison.json`` and ``report.html``.
        minutes: The training time of each run.
        optimizers: Names, in a list or with commas between them. The first is the baseline.
            ``"lora"`` is left out with a notice where peft is missing.
        trials: Rates to try for each optimizer.
        seeds: Measuring runs for each optimizer; at least 2.
        batch_size: Rows a step, the same for all. None is the least of their own defaults.
        max_length: As for :func:`finetune`.
        eval_data: The rows of the final score. Those for tuning always come from ``data``.
        eval_rows: The rows in each of the two held-out sets. None is 2%, from 4 to 256.
        embeddings: As for :func:`finetune`.
        lora_rank: As for :func:`finetune`.
        dtype: As for :func:`finetune`.
        device: As for :func:`finetune`.
        seed: The source of all runs' seeds.
        prompt_column: As for :func:`finetune`.
        completion_column: As for :func:`finetune`.
        text_column: As for :func:`finetune`.
        encoding: As for :func:`finetune`.
        chat_template: As for :func:`finetune`.
        retry_failed: Repeat the runs that failed in an earlier call.
        force: Start afresh in a folder that holds another comparison or other files.
        trust_remote_code: Allow the model's own Python files to run.
        on_step: Called after each training step with the ``optimizer``, the number of this ``run``
            among ``runs``, the share ``done`` of the whole and the ``seconds_left``.

    Returns:
        A :class:`thalweg.compare.Comparison` of held-out losses, which also has the
        ``recommended`` optimizer, the ``command`` that trains with it, ``loss_before`` and
        ``notices``. Each arm's ``means`` has its ``peak_memory_bytes`` and ``general_loss``.

    Raises:
        ValueError: If an option, the data, the model or the folder cannot be used.
        RuntimeError: If the baseline fails.
    """
    arguments = locals()
    names = optimizers.split(",") if isinstance(optimizers, str) else list(optimizers)
    names = [name.strip() if isinstance(name, str) else name for name in names]
    for name in names or [""]:
        check_choice("--optimizers", name, OPTIMIZERS)
    check_number("--minutes", minutes, positive=True)
    check_integer("--trials", trials, least=1)
    check_integer("--seeds", seeds, least=2)
    if eval_rows is not None:
        check_integer("--eval-rows", eval_rows, least=1)
    if not out or not data:
        raise InputError("Give DATA, and --out DIR, the folder for the comparison.")
    settings = FinetuneConfig.from_arguments((preview.__kwdefaults__ or {}) | arguments)
    from thalweg.finetune._compare._run import OptimizerSearch

    contest = OptimizerSearch(
        settings, list(dict.fromkeys(names)), int(trials), int(seeds), on_step
    )
    return contest.run(retry_failed=retry_failed)
