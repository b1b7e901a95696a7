""":func:`evaluate`, which checks its options before loading any heavy library."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from thalweg._checks import check_integer
from thalweg.errors import InputError
from thalweg.finetune._api import PathLike
from thalweg.finetune._config import FinetuneConfig, spell_out

# The options of finetune that an evaluation takes too.
EVALUATE_OPTIONS = (
    *("revision", "memory", "max_length", "load_in_4bit", "dtype", "device", "prompt_column"),
    *("completion_column", "text_column", "encoding", "chat_template", "plain_dpo", "force"),
    "trust_remote_code",
)


def evaluate(
    model: PathLike,
    data: Any,
    *,
    baseline: PathLike | None = None,
    out: PathLike | None = None,
    answers: bool = True,
    answer_pattern: str | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 32,
    limit: int | None = None,
    on_step: Callable[[dict[str, Any]], None] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a model on data: its loss, its token accuracy, and whether its answers are right.

    Rows are read and masked as :func:`finetune` does, and all of them are scored.

    Args:
        model: A hub name or a folder; it may be an adapter or a quantised checkpoint.
        data: One source of any kind that :func:`finetune` takes. If it has splits, the held-out
            one is used.
        baseline: Another model, scored on the same rows for a paired difference.
        out: A JSON Lines file for each row's loss and answer.
        answers: Whether to generate a greedy answer to each prompt, for ``exact_match``.
        answer_pattern: A regular expression. Only its last match is compared, or that match's
            first group.
        max_new_tokens: The most tokens in an answer. None means twice the reference answer's length
            plus 16, and with a pattern at least 256.
        batch_size: The most answers to generate at once. It is lowered if memory is short.
        limit: Score only this many rows, a random sample that is the same every time.
        on_step: Called periodically with the name of the ``stage`` and the fraction ``done``.
        **options: ``revision``, ``memory``, ``max_length``, ``load_in_4bit``, ``dtype``,
            ``device``, the columns, ``encoding``, ``chat_template``, ``plain_dpo`` and
            ``trust_remote_code``, as for :func:`finetune`; and ``force``, to replace ``out``.
            The baseline takes all but ``revision``.

    Returns:
        A dict with ``model``, ``format``, ``rows``, ``skipped``, ``cut`` and the scored ``tokens``;
        ``loss``, ``perplexity`` and ``token_accuracy``; ``exact_match`` over the ``answered`` rows,
        of which ``unfinished`` reached their token limit; ``pair_accuracy``; and ``notices``. A
        metric that does not apply is None. With a baseline, ``baseline`` has the same for that
        model, and ``difference`` has each metric's ``change`` with the ``low`` and ``high`` ends of
        its 95% confidence interval. For preference pairs, ``reward_accuracy`` is the fraction in
        which the preferred answer gained more log-probability over the baseline than the rejected
        one.

    Raises:
        ValueError: If an option, the data or a model cannot be used, or a model does not fit the
            memory budget.
    """
    if unknown := sorted(options.keys() - set(EVALUATE_OPTIONS)):
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    counts = {"--batch-size": batch_size, "--max-new-tokens": max_new_tokens, "--limit": limit}
    for name, value in counts.items():
        if value is not None:
            check_integer(name, value, least=1)
    if not answers and (answer_pattern is not None or max_new_tokens is not None):
        raise InputError(
            "--answer-pattern and --max-new-tokens are for answers. Drop --no-answers."
        )
    try:
        pattern = None if answer_pattern is None else re.compile(answer_pattern)
    except re.error as error:
        raise InputError(f"--answer-pattern is not a regular expression: {error}.") from None
    options |= {"data": data, "eval_rows": 0, "batch_size": 1, "max_steps": 1}
    if data is None:
        raise InputError("Give DATA, the rows to score.")
    configs = [FinetuneConfig.from_arguments(model=model, **options)]
    if len(configs[0].sources) > 1:
        raise InputError("Give one DATA at a time, so that each figure is of one data set.")
    if baseline is not None:
        configs.append(
            FinetuneConfig.from_arguments(model=baseline, **options | {"revision": None})
        )
    from thalweg.finetune._evaluate._answers import Answering
    from thalweg.finetune._evaluate._run import run_evaluation

    answering = Answering(pattern, max_new_tokens, batch_size) if answers else None
    target = None if out is None else Path(out).expanduser()
    return run_evaluation(configs, answering, limit, target, on_step)


evaluate.__signature__ = spell_out(evaluate, EVALUATE_OPTIONS)  # type: ignore[attr-defined]
