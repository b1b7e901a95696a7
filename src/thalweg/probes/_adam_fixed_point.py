"""Adam's limit direction on separable data (Baek, Song and Yun, ICLR 2026, arXiv:2510.26303)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thalweg._checks import check_integer, check_number
from thalweg.probes._margin import MaxMargin, certified, max_margin
from thalweg.probes._margin_solvers import NotSeparableError, solve_l2
from thalweg.probes._signed_rows import signed_rows

_DAMPING, _FLOOR = 0.7, 1e-12


@dataclass(frozen=True, eq=False)
class AdamFixedPoint(MaxMargin):
    """The max-margin classifier in the norm that Adam settles on.

    Attributes:
        metric: That norm's diagonal, of shape (features,), with largest entry 1. None for full
            batches, whose norm is l-infinity.
        converged: Whether the iteration met ``tol``. Convergence is not guaranteed.
        n_iter: How many margin problems it solved.
    """

    metric: np.ndarray | None
    converged: bool
    n_iter: int


def adam_fixed_point(
    X: Any, y: Any = None, *, batch_size: int = 1, tol: float = 1e-8, max_iter: int = 1000
) -> AdamFixedPoint:
    """Predict the direction of Adam on the logistic loss, as ``beta2`` nears 1 and ``eps`` 0.

    With ``c`` the samples' shares of the gradient and ``r = (n - b) / (b (n - 1))``, Adam's
    denominator is ``M(c) = sqrt((1 - r) (sum c_i z_i)^2 + r n sum c_i^2 z_i^2)``, entry by entry.
    The limit has the largest margin in the norm of ``M(c)``, and ``c`` as its dual. The paper has
    ``b = 1``; larger batches, drawn without replacement, are our extension.

    Args:
        X: An array or a tensor of shape (samples, features).
        y: Two distinct labels, of which the larger is +1. None means that ``X`` is signed already.
        batch_size: ``b``. From ``n`` on, the answer is the l-infinity solution.
        tol: Stop once ``c`` and the dual are this close in l1.
        max_iter: Stop after this many rounds, with ``converged`` false.

    Raises:
        NotSeparableError: If the classes are not separable.
        ValueError: If an input or an option is not as described.

    Example:
        >>> from thalweg.probes import separable_data
        >>> found = adam_fixed_point(separable_data("rademacher"))
        >>> found.converged, found.metric.round(6).tolist()
        (True, [1.0, 1.0, 1.0, 1.0])
    """
    check_integer("batch_size", batch_size, least=1)
    check_integer("max_iter", max_iter, least=1)
    check_number("tol", tol, positive=True)
    rows = signed_rows(X, y)
    if batch_size >= (count := len(rows)):
        found = max_margin(rows, norm="linf")
        return AdamFixedPoint(**vars(found), metric=None, converged=True, n_iter=0)
    if not (scale := abs(rows).max()):
        raise NotSeparableError
    # Equal rows have equal gradients. A solver would give one of them the share of all.
    distinct, which, copies = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    unit, spread = distinct / scale, (count - batch_size) / (batch_size * (count - 1))
    shares, squares, support, rounds = copies / count, unit**2 / copies[:, None], None, 0
    converged = False
    while not converged and rounds < max_iter:
        metric = np.sqrt((1 - spread) * (shares @ unit) ** 2 + spread * count * shares**2 @ squares)
        metric = np.maximum(metric / metric.max(), _FLOOR)
        weights, dual = solve_l2(white := distinct / np.sqrt(metric), support)
        converged, support = bool(abs(dual - shares).sum() < tol), np.flatnonzero(dual)
        shares, rounds = shares + _DAMPING * (dual - shares), rounds + 1
    found = certified(white, weights, dual)
    direction, dual = found.direction / np.sqrt(metric), (dual / copies)[which.reshape(-1)]
    return AdamFixedPoint(direction, found.margin, dual, found.gap, metric, converged, rounds)
