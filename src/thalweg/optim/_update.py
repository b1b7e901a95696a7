"""Updating one tensor a chunk of rows at a time: its gradient, weight decay and rounding."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from thalweg._torch import DeferredGradient
from thalweg.optim._residuals import Residual
from thalweg.optim._rounding import stochastic_round_

# A chunk of this many elements fits a CPU's cache, or hides a kernel launch on a GPU.
_CPU_CHUNK, _DEVICE_CHUNK = 2**20, 2**22


@dataclass(frozen=True)
class Gradient:
    """One parameter's gradient, which may have a dense term, deferred terms, or neither.

    ``reduced`` is true once it has been combined over all ranks.
    """

    dense: Tensor | None
    deferred: list[DeferredGradient]
    reduced: bool = False

    @property
    def exists(self) -> bool:
        """Whether backward reached the parameter."""
        return self.dense is not None or bool(self.deferred)

    def is_finite(self, device: torch.device) -> Tensor:
        """Return whether the gradient is finite, as a boolean scalar and with no host sync."""
        finite = torch.ones((), dtype=torch.bool, device=device)
        if self.dense is not None and self.dense.numel():
            # Both ends are finite only if everything is, and this allocates nothing.
            finite &= torch.stack(torch.aminmax(self.dense)).isfinite().all()
        for term in self.deferred:
            finite &= term.is_finite()
        return finite

    def rows(self, like: Tensor, start: int) -> Tensor:
        """Return the sum of the terms for the rows ``like``, which begin at ``start``."""
        dense = self.dense
        if dense is not None:
            dense = torch.atleast_1d(dense)[start : start + len(like)]
            if not self.deferred:
                return dense
        total = torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))
        if dense is not None:
            total += dense
        for term in self.deferred:
            term.add_rows(total, start)
        return total


@dataclass(frozen=True)
class StepSize:
    """One parameter's settings for one step. ``key`` seeds the rounding of bf16 and fp16."""

    lr: float
    weight_decay: float
    key: tuple[int, ...]
    residual: Residual | None = None

    @contextlib.contextmanager
    def moving(self, rows: Tensor, start: int, only_if: Tensor | None = None) -> Iterator[Tensor]:
        """Yield the decayed rows in float32 or wider, and write them back after the caller's edit.

        ``only_if`` is a boolean on the device. Where it is false, the rows are unchanged.
        """
        half = rows.element_size() < 4
        before = rows if self.residual is None else self.residual.exact(rows)
        exact = before.float() if half else before
        moved = exact.clone() if only_if is not None and exact is before else exact
        if self.weight_decay:
            moved.mul_(1 - self.lr * self.weight_decay)
        yield moved
        if only_if is not None:
            moved = torch.where(only_if, moved, before)
        if self.residual is not None:
            self.residual.store_(rows, moved, (*self.key, start))
        elif half:
            stochastic_round_(rows, moved, (*self.key, start))
        elif moved is not rows:
            rows.copy_(moved)


def chunk_size(weights: Tensor) -> int:
    """Return how many elements are updated at once."""
    return _CPU_CHUNK if weights.is_cpu else _DEVICE_CHUNK


def row_chunks(weights: Tensor, size: int | None = None) -> Iterator[tuple[int, Tensor]]:
    """Yield ``(start, rows)`` for ``size`` rows at a time, or for one chunk's worth."""
    if weights.numel():
        size = size or max(1, chunk_size(weights) // weights[0].numel())
        for start in range(0, len(weights), size):
            yield start, weights[start : start + size]
