"""A step's loss: the mean over its trained tokens (SFT), or over its pairs (DPO)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg._torch import send
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._batches import collate, count_trained
from thalweg.finetune._data._pairs import Pair
from thalweg.lm import causal_lm_logps, causal_lm_loss
from thalweg.preference import safe_dpo_loss


class Objective:
    """The loss of one step's rows or pairs, over all processes."""

    def __init__(self, rows: list[Any], config: FinetuneConfig) -> None:
        self._config, self._paired = config, isinstance(rows[0], Pair)
        self._total = len(rows) if self._paired else count_trained(rows)

    def collate(self, part: list[Any]) -> tuple[Tensor, Tensor]:
        """Return a micro-batch's input ids and labels on the CPU. ``part`` may be empty."""
        return collate(pair_rows(part) if self._paired else part, torch.device("cpu"))

    def share(self, model: Any, part: list[Any], **options: Any) -> Tensor:
        """Return a micro-batch's part of the step's loss. The options go to ``thalweg.lm``."""
        ids, labels = self.collate(part)
        if not self._paired:
            return causal_lm_loss(model, ids, labels, num_items=self._total, **options)
        logps = causal_lm_logps(model, ids, labels, **options)
        return pair_loss(logps, part, self._config) / self._total


def pair_rows(pairs: Sequence[Pair]) -> list[np.ndarray]:
    """Return each pair's preferred row, followed by its rejected row."""
    return [row for pair in pairs for row in (pair.winner, pair.loser)]


def pair_loss(logps: Tensor, pairs: Sequence[Pair], config: FinetuneConfig) -> Tensor:
    """Return the pairs' summed loss, from the log-probabilities of their :func:`pair_rows`."""
    if not pairs:
        return logps.sum()
    reference = send(torch.tensor([pair.reference for pair in pairs]).to(logps.dtype), logps.device)
    safe = send(torch.tensor([bool(pair.loser_safe) for pair in pairs]), logps.device)
    return safe_dpo_loss(
        *logps.view(-1, 2).unbind(dim=1),
        *reference.unbind(dim=1),
        chosen_safe=torch.ones_like(safe),
        rejected_safe=safe,
        beta=config.beta,
        margin=config.margin,
        reduction="sum",
    )
