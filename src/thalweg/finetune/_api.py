""":func:`finetune` and :func:`preview`, which check options before loading any heavy library."""

import os
from collections.abc import Callable
from typing import Any

from thalweg.finetune._config import FIELDS, FinetuneConfig, spell_out

PathLike = str | os.PathLike[str]


def finetune(
    model: PathLike,
    data: Any = None,
    *,
    out: PathLike,
    on_step: Callable[[dict[str, Any]], None] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a causal language model on a file, and write an ordinary ``transformers`` folder.

    Repeating the call resumes an unfinished run, or returns the record of a finished one. Under
    ``torchrun`` every process makes the same call. Notices go to the ``thalweg.finetune`` logger.

    Args:
        model: A hub name or a folder; it may be an adapter or a quantised checkpoint.
        data: A file, a folder, a data set on the hub, a ``Dataset``, a data frame or a list of
            dicts; or a list of several of these. It may be None only with ``demo``.
        out: The folder for the checkpoint and the result.
        on_step: A callback that rank 0 calls after each step with a dict of ``step``, ``loss``,
            ``lr``, ``batch_size``, ``tokens``, ``seconds``, ``peak_memory_bytes`` and ``done``, the
            finished fraction of the run. After a validation it also has ``eval_loss``.
        **options: The flags of ``thalweg finetune``, spelled with ``_``, such as ``epochs=2``,
            ``memory="8GiB"`` or ``embeddings=False``. ``inspect.signature`` lists them all.

    Returns:
        The run's record, which is also written to ``out/run.json``.

    Raises:
        ValueError: If an option, the data, the model or the folder cannot be used, or the run
            does not fit the memory budget.
        TypeError: If there is no option of a given name.
        OSError: If the disk is too full or a write fails. The last checkpoint stays intact.
        RuntimeError: If the run diverges, ends clearly worse than it began, or runs out of memory.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, after a checkpoint is saved.
    """
    config = FinetuneConfig.from_arguments(model=model, data=data, out=out, **options)
    from thalweg.finetune._run import run

    return run(config, on_step)


def preview(model: PathLike, data: Any = None, **options: Any) -> dict[str, Any]:
    """Return what :func:`finetune` would train on, with no weights loaded and nothing written.

    It takes the same options. If ``memory`` is a size, ``device`` may be one that this machine
    lacks, such as ``cuda``.

    Returns:
        A dict that describes the data, the training and the memory.

        The data has ``format``; ``rows`` (usable, before the held-out split), of which
        ``train_rows`` and ``eval_rows``; ``skipped`` (a count for each reason) and ``cut``
        (truncated rows); ``tokens`` and ``trained_tokens``; and ``examples``, the first five rows,
        each with its ``text``, the parts of it that are ``trained``, and their character ``spans``.
        For preference data a row is a pair, the examples are two preferred answers, each followed
        by its rejected one, and ``pairs`` counts the four kinds of pair.

        The training has ``optimizer``, ``max_length``, ``batch_size``, ``largest_batch``,
        ``tokens_per_step`` and ``steps`` (None with ``minutes``).

        The memory has ``device``, ``strategy``, ``micro_batch_size``, ``recomputed_layers`` (those
        with gradient checkpointing), ``weight_dtype``, ``product_dtype`` (of matrix
        multiplications), ``weight_bytes`` and ``memory_budget_bytes``; and the estimates
        ``memory_bytes``, ``host_memory_bytes`` and ``disk_bytes``.

    Raises:
        ValueError: If an option, the data or the model cannot be used.
    """
    config = FinetuneConfig.from_arguments(model=model, data=data, **options)
    from thalweg.finetune._run import dry_run

    return dry_run(config)


for _function in (finetune, preview):
    _function.__signature__ = spell_out(_function, FIELDS)  # type: ignore[union-attr]
