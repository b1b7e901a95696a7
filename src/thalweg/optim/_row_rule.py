"""The arithmetic of AdamAR and AdagradAR on rows, in plain torch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

# Stands for the logarithm of 0: its exponential is 0 in float64, and differences stay defined.
_ERASED = -1000.0


class Rule(NamedTuple):
    """The coefficients of one step. Adagrad has no first moment, and sums squares undamped."""

    step: int
    alpha: float
    seed: int
    rate: float
    eps: float
    beta1: float = 0.0
    beta2: float = 1.0
    gain: float = 1.0

    @classmethod
    def of(cls, group: dict[str, Any], step: int) -> Self:
        """Return a group's rule, with Adam's bias corrections folded into ``rate`` and ``eps``."""
        known = step, float(group["alpha"]), group["seed"]
        lr, eps = float(group["lr"]), float(group["eps"])
        if "betas" not in group:
            return cls(*known, lr, eps)
        beta1, beta2 = map(float, group["betas"])
        root = math.sqrt(1 - beta2**step)
        return cls(*known, lr * root / (1 - beta1**step), eps * root, beta1, beta2, 1 - beta2)


def as_rows(tensor: Tensor) -> Tensor:
    """Return a view whose first axis counts the rows."""
    return tensor if tensor.ndim > 1 else tensor.reshape(1, -1)


def scale_rows(rows: Tensor, factors: Tensor) -> Tensor:
    """Multiply each row by its factor, in place."""
    return rows.mul_(factors.to(rows.dtype).view(-1, *[1] * (rows.ndim - 1)))


def update_rows(
    rows: Tensor, grad: Tensor, moments: Sequence[Tensor], last_touch: Tensor, rule: Rule
) -> None:
    """Decay rows by one step, and move them and their moments, in place."""
    if rule.alpha:
        idle = (rule.step - 1 - last_touch).to(rows.dtype)
        scale_rows(rows, (1 - rule.alpha * idle).clamp_(min=0))
    squares = moments[-1] if rule.beta2 == 1 else moments[-1].mul_(rule.beta2)
    squares.addcmul_(grad, grad, value=rule.gain)
    direction = moments[0].lerp_(grad, 1 - rule.beta1) if len(moments) == 2 else grad
    rows.addcdiv_(direction, squares.sqrt().add_(rule.eps), value=-rule.rate)


def touched_rows(grad: Tensor) -> Tensor:
    """Return which rows have an entry other than zero."""
    flat = grad.flatten(1)
    # Two reductions are several times as fast as any(), which first converts every entry.
    return (flat.amax(1) != 0) | (flat.amin(1) != 0)


def log_decay(alpha: float, steps: int) -> Tensor:
    """Return ``T[n] = sum(log(1 - min(1, alpha * j)) for j < n)`` for ``n`` up to ``steps``.

    The table ends early at its first factor of 0, since all later factors are 0 too.
    """
    count = steps if alpha * steps <= 1 else min(steps, math.ceil(1 / alpha) + 2)
    with np.errstate(divide="ignore"):
        logs = np.log1p(-np.minimum(alpha * np.arange(count), 1.0)).clip(min=_ERASED)
    return torch.from_numpy(np.concatenate([[0.0], logs.cumsum()]))


def split_logs(logs: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each logarithm as a sum of two, so that a device without float64 can subtract them."""
    high = logs.to(dtype)
    return torch.stack([high, (logs - high).to(dtype)], dim=1)


def owed(logs: Tensor, last_touch: Tensor, applied: Tensor, step: int) -> Tensor:
    """Return each row's decay over the steps after ``applied`` up to ``step``, from split logs."""
    last = len(logs) - 1
    end, start = (step - last_touch).clamp_(max=last), (applied - last_touch).clamp_(max=last - 1)
    factors = (logs.index_select(0, end) - logs.index_select(0, start)).sum(1).exp_()
    return factors.masked_fill_(applied == step, 1.0)
