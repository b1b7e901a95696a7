"""The two public functions. They check their options before any heavy library is loaded."""

import os
from collections.abc import Callable
from typing import Any

from thalweg.finetune._config import FinetuneConfig

PathLike = str | os.PathLike[str]


def finetune(
    model: PathLike,
    data: PathLike | None = None,
    *,
    out: PathLike,
    optimizer: str = "layerwise",
    lr: float | str = "auto",
    epochs: float | None = None,
    max_steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    micro_batch_size: int | str | None = None,
    seesaw: bool = False,
    max_batch_size: int | None = None,
    plan: PathLike | None = None,
    max_length: int | None = None,
    eval_data: PathLike | None = None,
    eval_rows: int | None = None,
    embeddings: bool = True,
    order: str = "depth",
    lora_rank: int = 8,
    beta: float = 0.1,
    margin: float = 10.0,
    plain_dpo: bool = False,
    instant: bool = False,
    dtype: str | None = None,
    device: str | None = None,
    seed: int = 0,
    save_every: float | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    chat_template: PathLike | None = None,
    samples: int = 3,
    demo: bool = False,
    force: bool = False,
    trust_remote_code: bool = False,
    on_step: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Train a causal language model on a file, and write an ordinary ``transformers`` folder.

    The same call again resumes an unfinished run, and returns the record of a finished one. Under
    ``torchrun`` every process makes the same call. Notices go to the ``thalweg.finetune`` logger.

    Args:
        model: A hub name or a folder.
        data: A file, or a folder of them. None only with ``demo``.
        out: The folder for the checkpoint and the result.
        optimizer: ``"layerwise"``, ``"absignsgd"``, ``"adamw"`` or ``"lora"``.
        lr: The peak rate. ``"auto"`` goes by the weights' scale and the run's length.
        epochs: Passes over the data; 1 if no length is given.
        max_steps: The run's length in steps, in place of ``epochs``.
        minutes: The run's length in training time, in place of ``epochs``.
        batch_size: Rows a step, over all processes. None is 8, or under ``"layerwise"`` as many
            of those as fit the memory target.
        micro_batch_size: Rows at once in one process. It changes the result by rounding only.
        seesaw: Grow the batch where the rate would fall, for the same rows in fewer steps.
            ``batch_size``, ``lr`` and the length describe the run without it.
        max_batch_size: The largest batch under ``seesaw``. None is 4 times ``batch_size``.
        plan: A file of :class:`thalweg.batching.Plan`, which sets each step's rows and share of
            ``lr``, and so the run's length.
        max_length: Tokens a row. None is the longest row within the model's limit; text: 1,024.
        eval_data: Held-out rows from a file of their own.
        eval_rows: How many rows to hold out. None is 2%, from 4 to 256; 0 is none.
        embeddings: Whether to train the embeddings, the final norm and the head. LoRA never does.
        order: The order of blocks under ``"absignsgd"``: depth, cyclic or random.
        lora_rank: The adapters' rank under ``"lora"``.
        beta: For preference data: the weight of staying near the untrained model.
        margin: For preference data: how far a safe answer must lead an unsafe one.
        plain_dpo: Learn the preferences with no regard to safety flags, which may then be absent.
        instant: Under ``"adamw"``, compress the backward pass by :func:`thalweg.lowrank.instant`.
        dtype: float32, bfloat16 or float16, to store and save in. None is the checkpoint's.
        device: None is an accelerator if there is one, else the CPU.
        seed: Seeds the order of the rows, the rounding and the adapters.
        save_every: Minutes between checkpoints; 0 is every step. None is 10, or 20 times as long
            as a save takes if that is longer.
        prompt_column: The column of prompts, where it is not detected.
        completion_column: The column of answers, where it is not detected.
        text_column: A column to train on as plain text.
        encoding: The text encoding of the data, where it is not detected.
        chat_template: A Jinja file, or ``"plain"``, in place of the model's template.
        samples: How many held-out prompts the report shows answered before and after.
        demo: Train on this Python's docstrings, for two minutes unless a length is given.
        force: Start afresh in a folder that holds a finished run, another run or other files.
        trust_remote_code: Allow the model's own Python files to run.
        on_step: Called on the first process after each step, with its ``step``, ``loss``, ``lr``,
            ``batch_size``, ``tokens`` and ``seconds``, the share ``done`` and
            ``peak_memory_bytes``.

    Returns:
        What ``out/run.json`` holds.

    Raises:
        ValueError: If an option, the data, the model or the folder cannot be used.
        OSError: If the disk is too full or a write fails. The last checkpoint is whole.
        RuntimeError: If the run diverges or runs out of memory.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, once the run is saved.
    """
    settings = FinetuneConfig.from_arguments(locals())
    from thalweg.finetune._run import run

    return run(settings, on_step)


def preview(
    model: PathLike,
    data: PathLike | None = None,
    *,
    out: PathLike | None = None,
    optimizer: str = "layerwise",
    lr: float | str = "auto",
    epochs: float | None = None,
    max_steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    micro_batch_size: int | str | None = None,
    seesaw: bool = False,
    max_batch_size: int | None = None,
    plan: PathLike | None = None,
    max_length: int | None = None,
    eval_data: PathLike | None = None,
    eval_rows: int | None = None,
    embeddings: bool = True,
    order: str = "depth",
    lora_rank: int = 8,
    beta: float = 0.1,
    margin: float = 10.0,
    plain_dpo: bool = False,
    instant: bool = False,
    dtype: str | None = None,
    device: str | None = None,
    seed: int = 0,
    save_every: float | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    text_column: str | None = None,
    encoding: str | None = None,
    chat_template: PathLike | None = None,
    samples: int = 3,
    demo: bool = False,
    force: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Return what :func:`finetune` would train on, with no weights loaded and nothing written.

    It takes the same options.

    Returns:
        ``format``; ``rows`` (usable, before the held-out split), of which ``train_rows`` and
        ``eval_rows``; ``skipped`` (a count for each reason) and ``cut``; ``tokens`` and
        ``trained_tokens``; ``max_length``, ``batch_size``, ``largest_batch``, ``micro_batch_size``
        and ``steps`` (None with ``minutes``); ``weight_bytes`` and ``memory_bytes``, a forecast of
        the peak; and ``examples``, the first five rows, each with its ``text``, the runs of it
        that are ``trained``, and their character ``spans``. For preference data a row is a pair,
        the examples are two winners, each before its loser, and ``pairs`` counts the four kinds.

    Raises:
        ValueError: If an option, the data or the model cannot be used.
    """
    settings = FinetuneConfig.from_arguments(locals())
    from thalweg.finetune._preview import dry_run

    return dry_run(settings)
