"""Scoring preference data: the reference model's log-probabilities, and the held-out accuracy."""

import time
from typing import Any, cast

import numpy as np
import torch

from thalweg.errors import TrainingError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._batches import count_trained
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._notices import LOG
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._train._objectives import pair_loss, pair_rows

_PAIRS_AT_ONCE = 32
_LOG_SECONDS = 30.0


def score_reference(strategy: Strategy, recipe: Recipe, held_out: Pairs) -> None:
    """Store the untrained model's log-probabilities with all the pairs that the run will use."""
    train = cast(Pairs, recipe.rows)
    for pairs, numbers in ((train, _reached(recipe)), (held_out, np.arange(len(held_out)))):
        found = _log_probabilities(strategy, pairs, numbers)
        if not np.isfinite(found).all():
            line = pairs.index["line"][numbers[np.isfinite(found).all(axis=1).argmin()]]
            raise TrainingError(
                f"The untrained model's score of the pair on line {line} is not finite. "
                "Try --dtype float32."
            )
        pairs.entries["reference"][numbers] = found


def _reached(recipe: Recipe) -> np.ndarray:
    """Return the indices of the pairs that training will use; with ``--minutes``, all of them."""
    train = recipe.rows
    batches, used = recipe.batches(), set[int]()
    for step in range(recipe.steps or 0):
        used.update(batches.numbers(step).tolist())
        if len(used) == len(train):
            break
    return np.array(sorted(used or range(len(train))))


def score_pairs(strategy: Strategy | None, pairs: Pairs, config: FinetuneConfig) -> dict[str, Any]:
    """Return the mean DPO loss, the reward accuracies, and the preferred answers' loss per token.

    The loss and the two accuracies also improve while both answers lose likelihood, and then
    ``safe_answer_loss`` rises. A ``strategy`` of None scores the reference model.
    """
    names = ("eval_loss", "pair_accuracy", "safety_accuracy", "safe_answer_loss")
    scores = dict[str, Any].fromkeys(names)
    numbers, reference = np.arange(len(pairs)), pairs.entries["reference"]
    logps = reference if strategy is None else _log_probabilities(strategy, pairs, numbers)
    if not len(pairs) or not np.isfinite(logps).all():
        return scores
    losses = [float(pair_loss(torch.tensor(logps[n]), [pairs[n]], config)) for n in numbers]
    tokens = count_trained([pairs[n].winner for n in numbers])
    scores["safe_answer_loss"] = -float(logps[:, 0].sum()) / tokens if tokens else None
    gains = logps - reference
    right, unsafe = gains[:, 0] > gains[:, 1], ~pairs.entries["loser_safe"]
    scores |= {"eval_loss": sum(losses) / len(pairs), "pair_accuracy": float(right.mean())}
    scores["pair_losses"] = losses
    return scores | {"safety_accuracy": float(right[unsafe].mean()) if unsafe.any() else None}


def _log_probabilities(strategy: Strategy, pairs: Pairs, numbers: np.ndarray) -> np.ndarray:
    found, shown = np.zeros((len(numbers), 2)), time.monotonic()
    for start in range(0, len(numbers), _PAIRS_AT_ONCE):
        some = [pairs[number] for number in numbers[start : start + _PAIRS_AT_ONCE]]
        found[start : start + len(some)] = strategy.score(pair_rows(some)).reshape(-1, 2)
        if time.monotonic() - shown > _LOG_SECONDS:
            LOG.info("Scored %s of %s pairs", f"{start + len(some):,}", f"{len(numbers):,}")
            shown = time.monotonic()
    return found
