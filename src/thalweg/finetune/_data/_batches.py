"""Choose each step's batch, and collate rows into tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg.finetune._data._encoder import token_ids
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._store import Rows

# Rows are sorted by length within this many batches: little padding, and still well mixed.
SORTED_BATCHES = 32


class Batches:
    """The batch of any step, as a function of the seed alone, so resuming needs no state."""

    def __init__(self, rows: Rows | Pairs, size: int, seed: int) -> None:
        self._rows, self._size, self._seed = rows, size, seed
        self.an_epoch = -(-len(rows) // size)
        self._epoch = -1

    def __getitem__(self, step: int) -> list[Any]:
        return [self._rows[number] for number in self.numbers(step)]

    def numbers(self, step: int) -> np.ndarray:
        """Return the indices of a step's rows."""
        epoch, place = divmod(step, self.an_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        start = self._turns[place] * self._size
        return self._order[start : start + self._size]

    def _shuffle(self, epoch: int) -> None:
        # RandomState, since NumPy promises its stream for all versions.
        generator = np.random.RandomState([*divmod(self._seed, 2**32), epoch])
        self._epoch, self._order = epoch, generator.permutation(len(self._rows))
        # A short last batch stays as drawn, or it would always hold the longest rows.
        whole = self._order[: len(self._rows) // self._size * self._size]
        for start in range(0, len(whole), SORTED_BATCHES * self._size):
            window = whole[start : start + SORTED_BATCHES * self._size]
            window[:] = window[np.argsort(self._rows.index["end"][window], kind="stable")]
        self._turns = generator.permutation(self.an_epoch)


def count_trained(rows: list[np.ndarray]) -> int:
    """Return the number of trained tokens."""
    return sum(int((row >= 0).sum()) for row in rows)


def collate(rows: list[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return ids and labels, up to the last trained token, padded on the right.

    In a causal model no token attends to that padding, so no mask is needed. Labels are masked by
    position and never by token id. An empty list gives one fully masked row, for a rank that has no
    rows in this step.
    """
    ends = [int(np.flatnonzero(row >= 0)[-1]) + 1 for row in rows]
    packed = np.full((max(1, len(rows)), max(ends, default=2)), ~0, dtype=np.int64)
    for line, row, end in zip(packed, rows, ends, strict=False):
        line[:end] = row[:end]
    labels = np.where(packed < 0, -100, packed)
    return torch.from_numpy(token_ids(packed)).to(device), torch.from_numpy(labels).to(device)
