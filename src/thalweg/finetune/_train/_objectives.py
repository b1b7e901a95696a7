"""A step's loss: the mean over its trained tokens, or over its pairs."""

from typing import Any

from torch import Tensor

from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._batches import collate, count_trained
from thalweg.finetune._data._pairs import Pair
from thalweg.finetune._planner._memory import Footprint
from thalweg.finetune._train._preference import pair_loss, pair_rows
from thalweg.lm import causal_lm_logps, causal_lm_loss


class Objective:
    """The loss of one step's rows or pairs, over all processes."""

    def __init__(self, rows: list[Any], settings: FinetuneConfig) -> None:
        self._settings, self._paired = settings, isinstance(rows[0], Pair)
        self._total = len(rows) if self._paired else count_trained(rows)

    def share(self, model: Any, part: list[Any], footprint: Footprint) -> Tensor:
        """Return what some of the rows add to the loss; there may be none."""
        device = next(model.parameters()).device
        ids, labels = collate(pair_rows(part) if self._paired else part, device)
        keep = footprint.layers_to_keep(ids.numel())
        if not self._paired:
            return causal_lm_loss(model, ids, labels, num_items=self._total, keep_layers=keep)
        logps = causal_lm_logps(model, ids, labels, keep_layers=keep)
        return pair_loss(logps, part, self._settings) / self._total
