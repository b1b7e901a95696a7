""":func:`compare_optimizers`, which checks its options before loading any heavy library."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from thalweg._checks import check_choice, check_integer, check_number
from thalweg.errors import InputError
from thalweg.finetune._api import PathLike
from thalweg.finetune._config import ARMS, OPTIMIZERS, FinetuneConfig, spell_out

if TYPE_CHECKING:
    from thalweg.finetune._compare._result import OptimizerComparison

# The options of finetune that a comparison takes too.
SHARED_OPTIONS = (
    *("batch_size", "memory", "max_length", "eval_data", "eval_rows", "embeddings", "lora_rank"),
    *("dtype", "device", "seed", "prompt_column", "completion_column", "text_column", "encoding"),
    *("chat_template", "force", "trust_remote_code", "revision", "lora_alpha"),
)


def compare_optimizers(
    model: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    minutes: float,
    optimizers: str | Sequence[str] = tuple(OPTIMIZERS),
    trials: int = 4,
    seeds: int = 4,
    retry_failed: bool = False,
    on_step: Callable[[dict[str, Any]], None] | None = None,
    **options: Any,
) -> "OptimizerComparison":
    """Find which optimizer of :func:`finetune` does best on a model and a file, at equal time.

    Each optimizer tries ``trials`` learning rates around its automatic one, and runs the best on
    ``seeds`` fresh seeds. Learning rates are chosen on a validation set, and scored on a separate
    test set. Every run has its own process, so that its peak memory is measured alone, and no
    weights are kept. Repeating the call reuses all finished runs, even with more optimizers, trials
    or seeds.

    Args:
        model: A hub name or a folder.
        data: A file, or a folder of them.
        out: The folder for the journal, ``comparison.json`` and ``report.html``.
        minutes: The training time of each run.
        optimizers: Names, in a list or with commas between them. The first is the baseline.
            ``"qlora"`` is ``"lora"`` in 4 bits. Either is left out with a notice where its extra
            is missing.
        trials: How many learning rates to try for each optimizer.
        seeds: How many runs to make at each optimizer's best learning rate; at least 2.
        retry_failed: Repeat the runs that failed in an earlier call.
        on_step: Called after each training step with the ``optimizer``, the number of this ``run``
            among ``runs``, the fraction ``done`` overall and the ``seconds_left``.
        **options: ``batch_size``, ``memory``, ``max_length``, ``eval_data``, ``eval_rows``,
            ``embeddings``, ``lora_rank``, ``lora_alpha``, ``dtype``, ``device``, ``seed``,
            ``revision``, the column names, ``encoding``, ``chat_template``, ``force`` and
            ``trust_remote_code``, as for :func:`finetune`. ``eval_data`` gives the test rows; the
            validation rows always come from ``data``, and ``eval_rows`` is the size of each of the
            two sets.

    Returns:
        A :class:`thalweg.compare.Comparison` of held-out losses, which also has the
        ``recommended`` optimizer, the ``command`` that trains with it, ``loss_before`` and
        ``notices``. Each arm's ``means`` has its ``peak_memory_bytes`` and ``general_loss``.

    Raises:
        ValueError: If an option, the data, the model or the folder cannot be used.
        RuntimeError: If the baseline fails.
    """
    if unknown := sorted(options.keys() - set(SHARED_OPTIONS)):
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    names = optimizers.split(",") if isinstance(optimizers, str) else list(optimizers)
    names = [name.strip() if isinstance(name, str) else name for name in names]
    for name in names or [""]:
        check_choice("--optimizers", name, ARMS)
    check_number("--minutes", minutes, positive=True)
    check_integer("--trials", trials, least=1)
    check_integer("--seeds", seeds, least=2)
    if options.get("eval_rows") is not None:
        check_integer("--eval-rows", options["eval_rows"], least=1)
    if not out or data is None:
        raise InputError("Give DATA, and --out DIR, the folder for the comparison.")
    config = FinetuneConfig.from_arguments(
        model=model, data=data, out=out, minutes=minutes, **options
    )
    config.refuse_ignored(ARMS[name]["optimizer"] for name in names)
    from thalweg.finetune._compare._run import OptimizerSearch

    search = OptimizerSearch(config, list(dict.fromkeys(names)), int(trials), int(seeds), on_step)
    return search.run(retry_failed=retry_failed)


compare_optimizers.__signature__ = spell_out(compare_optimizers, SHARED_OPTIONS)  # type: ignore[attr-defined]
