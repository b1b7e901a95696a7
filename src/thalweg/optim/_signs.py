"""The sign step, which ``ABSignSGD`` and ``LayerwiseSignSGD`` share."""

from collections.abc import Callable

import torch
from torch import Tensor

from thalweg._torch import vocabulary_rows
from thalweg.optim._kernels._chooser import passes_for
from thalweg.optim._state import state_dtype
from thalweg.optim._update import Gradient, StepSize, row_chunks


@torch.no_grad()
def sign_step(
    weights: Tensor,
    gradient: Gradient,
    size: StepSize,
    *,
    reduce: Callable[[Tensor], Tensor] | None = None,
    only_if: Tensor | None = None,
) -> None:
    """Apply ``w <- (1 - lr * weight_decay) * w - lr * sign(g)``, a chunk of rows at a time.

    Args:
        weights: Changed in place.
        gradient: Its terms are summed before the sign is taken.
        size: The learning rate, the weight decay and the key of stochastic rounding.
        reduce: Turns this rank's gradient into the one that all ranks agree on.
        only_if: A boolean scalar on the device. If it is false, the weights are unchanged.
    """

    def values(rows: Tensor, start: int) -> Tensor:
        mine = gradient.rows(rows, start)
        return mine if reduce is None else reduce(mine)

    weights = torch.atleast_1d(weights.detach())
    if weights.is_cpu or not weights.is_contiguous():
        for start, rows in row_chunks(weights):
            signs = values(rows, start).sign()
            with size.moving(rows, start, only_if) as moved:
                moved.sub_(signs, alpha=size.lr)
        return
    factor = weights.new_ones(1, dtype=state_dtype(weights))
    factor = factor if only_if is None else factor.where(only_if, torch.nan)
    whole = reduce is None and not gradient.deferred
    for start, rows in row_chunks(weights, len(weights) if whole else _rows_at_once(weights)):
        shape = (1, -1, rows.shape[-1])
        stacks = rows.view(shape), values(rows, start).reshape(shape)
        passes_for(weights).step_(*stacks, None, None, factor, size, start)


def _rows_at_once(weights: Tensor) -> int | None:
    return vocabulary_rows(weights.shape[1]) if weights.ndim == 2 else None
