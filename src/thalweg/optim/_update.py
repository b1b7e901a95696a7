"""The sign step on one tensor: ``w <- (1 - lr * weight_decay) * w - lr * sign(g)``."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from thalweg._torch._protocols import DeferredGradient
from thalweg.optim._rounding import round_into

# Elements updated at once: within the cache on a CPU, few kernel launches elsewhere.
_CPU_CHUNK, _DEVICE_CHUNK = 2**20, 2**24


@dataclass(frozen=True)
class SparseRows:
    """An embedding's gradient, as the rows that were looked up. Rows may repeat."""

    rows: Tensor
    values: Tensor

    def add_rows(self, out: Tensor, start: int) -> None:
        """Add the rows from ``start`` on to ``out``."""
        # Rows outside are added as zeros, since selecting them would wait for the device.
        offsets = self.rows - start
        places = offsets.clamp(0, len(out) - 1)
        out.index_add_(0, places, (self.values * (places == offsets)[:, None]).to(out.dtype))

    def is_finite(self) -> Tensor:
        """Return whether every value is finite."""
        return self.values.isfinite().all()


@dataclass(frozen=True)
class Gradient:
    """All that is known of one parameter's gradient: a dense term, deferred ones, or nothing."""

    dense: Tensor | None
    deferred: list[DeferredGradient]

    @property
    def exists(self) -> bool:
        """Whether backward reached the parameter."""
        return self.dense is not None or bool(self.deferred)

    def is_finite(self, device: torch.device) -> Tensor:
        """Return a boolean scalar, without waiting for the device."""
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


@torch.no_grad()
def sign_step(
    parameter: Tensor,
    gradient: Gradient,
    *,
    lr: float,
    weight_decay: float,
    key: tuple[int, ...],
    vote: Callable[[Tensor], Tensor] | None = None,
    only_if: Tensor | None = None,
) -> None:
    """Move a parameter by the sign of its gradient, a chunk of rows at a time.

    Args:
        parameter: Changed in place.
        gradient: Its terms are summed before the sign is taken.
        lr: The size of the step.
        weight_decay: Decoupled decay.
        key: Seeds the rounding of 16-bit weights.
        vote: Turns this rank's gradient into the signs that all ranks agree on.
        only_if: A boolean scalar on the device; where it is false, nothing moves.
    """
    weights = torch.atleast_1d(parameter.detach())
    if not weights.numel():
        return
    chunk = _CPU_CHUNK if weights.is_cpu else _DEVICE_CHUNK
    size = max(1, chunk // weights[0].numel())
    for start in range(0, len(weights), size):
        rows = weights[start : start + size]
        values = gradient.rows(rows, start)
        signs = values.sign() if vote is None else vote(values)
        half = rows.element_size() < 4
        moved = rows.float() if half else rows if only_if is None else rows.clone()
        if weight_decay:
            moved.mul_(1 - lr * weight_decay)
        moved.sub_(signs, alpha=lr)
        if only_if is not None:
            moved = torch.where(only_if, moved, rows)
        if half:
            round_into(rows, moved, (*key, start))
        elif moved is not rows:
            rows.copy_(moved)
