"""Preference data in a run: the reference's scores, the loss, and the held-out accuracy."""

import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from thalweg.errors import TrainingError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._batches import collate
from thalweg.finetune._data._pairs import Pair, Pairs
from thalweg.finetune._notices import LOG
from thalweg.finetune._planner._inputs import Outline
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.lm import causal_lm_logps
from thalweg.preference import safe_dpo_loss

_LOG_SECONDS = 30.0


def pair_rows(pairs: Sequence[Pair]) -> list[np.ndarray]:
    """Return each winner, followed by its loser."""
    return [row for pair in pairs for row in (pair.winner, pair.loser)]


def pair_loss(logps: Tensor, pairs: Sequence[Pair], settings: FinetuneConfig) -> Tensor:
    """Return the pairs' summed loss, from the log-probabilities of their :func:`pair_rows`."""
    if not pairs:
        return logps.sum()
    reference = torch.tensor([pair.reference for pair in pairs]).to(logps)
    return safe_dpo_loss(
        *logps.view(-1, 2).unbind(dim=1),
        *reference.unbind(dim=1),
        chosen_safe=[True] * len(pairs),
        rejected_safe=[pair.loser_safe for pair in pairs],
        beta=settings.beta,
        margin=settings.margin,
        reduction="sum",
    )


def score_reference(model: Any, outline: Outline, team: DistContext) -> None:
    """Store the untrained model's log-probabilities with all the pairs that the run will use."""
    train, held_out = cast(Pairs, outline.data.train), cast(Pairs, outline.data.held_out)
    for pairs, numbers in ((train, _reached(outline)), (held_out, np.arange(len(held_out)))):
        found = _log_probabilities(model, pairs, numbers, team)
        if not np.isfinite(found).all():
            line = pairs.index["line"][numbers[np.isfinite(found).all(axis=1).argmin()]]
            raise TrainingError(
                f"The untrained model's score of the pair on line {line} is not finite. "
                "Try --dtype float32."
            )
        pairs.entries["reference"][numbers] = found


def _reached(outline: Outline) -> np.ndarray:
    """Return the numbers of the pairs that the steps reach; all, in a run by the clock."""
    train = outline.data.train
    batches, used = outline.batches(train), set[int]()
    for step in range(outline.steps or 0):
        used.update(batches.numbers(step).tolist())
        if len(used) == len(train):
            break
    return np.array(sorted(used or range(len(train))))


def score_pairs(
    model: Any | None, pairs: Pairs, settings: FinetuneConfig, team: DistContext
) -> dict[str, float | None]:
    """Return the mean loss and the shares in the right order. None stands for the reference."""
    scores = dict[str, float | None].fromkeys(("eval_loss", "pair_accuracy", "safety_accuracy"))
    numbers, reference = np.arange(len(pairs)), pairs.entries["reference"]
    logps = reference if model is None else _log_probabilities(model, pairs, numbers, team)
    if not len(pairs) or not np.isfinite(logps).all():
        return scores
    loss = pair_loss(torch.from_numpy(logps.copy()), [pairs[n] for n in numbers], settings)
    gains = logps - reference
    right, unsafe = gains[:, 0] > gains[:, 1], ~pairs.entries["loser_safe"]
    scores |= {"eval_loss": float(loss) / len(pairs), "pair_accuracy": float(right.mean())}
    return scores | {"safety_accuracy": float(right[unsafe].mean()) if unsafe.any() else None}


@torch.no_grad()
def _log_probabilities(
    model: Any, pairs: Pairs, numbers: np.ndarray, team: DistContext
) -> np.ndarray:
    found, shown = np.zeros((len(numbers), 2)), time.monotonic()
    for at in range(team.rank, len(numbers), team.size):
        batch = collate(pair_rows([pairs[numbers[at]]]), model.device)
        found[at] = causal_lm_logps(model, *batch).tolist()
        if time.monotonic() - shown > _LOG_SECONDS:
            LOG.info("Scored %s of %s pairs", f"{at + 1:,}", f"{len(numbers):,}")
            shown = time.monotonic()
    return np.reshape(team.all_reduce_sum(*found.ravel().tolist()), found.shape)
