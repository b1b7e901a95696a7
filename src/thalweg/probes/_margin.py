"""The exact hard-margin classifier in a chosen norm, with its certificate."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import linalg

from thalweg._checks import check_choice
from thalweg.errors import InputError
from thalweg.probes._margin_solvers import (
    NotSeparableError,
    solve_l2,
    solve_linf,
    solve_with_intercept,
)
from thalweg.probes._signed_rows import as_numbers, rows_and_signs

_GAP = 1e-6


@dataclass(frozen=True, eq=False)
class MaxMargin:
    """A max-margin classifier.

    Attributes:
        direction: The weights, of shape (features,), with norm 1 in the chosen norm.
        margin: The least ``y_i (x_i . direction + intercept)``.
        dual: A point ``c`` on the simplex, of shape (samples,), which is positive on support
            vectors. No margin exceeds the dual norm of ``sum(c_i y_i x_i)``. With an intercept,
            each class has half of it.
        gap: The relative duality gap: how far the margin is below that bound, as a fraction of it.
        intercept: 0 unless it was fitted.
    """

    direction: np.ndarray
    margin: float
    dual: np.ndarray
    gap: float
    intercept: float = field(default=0.0, kw_only=True)


def max_margin(
    X: Any, y: Any = None, *, norm: Any = "l2", fit_intercept: bool = False
) -> MaxMargin:
    """Return the ``w`` of norm 1 that maximises ``min_i y_i (x_i . w + b)``.

    The l-infinity maximiser need not be unique, so compare margins and not directions.

    Args:
        X: An array or a tensor of shape (samples, features).
        y: Two distinct labels, of which the larger is +1. None means that ``X`` is signed already.
        norm: ``"l2"``, ``"linf"``, or for ``sqrt(w^T M w)`` a positive diagonal of shape
            (features,) or a positive definite ``M``.
        fit_intercept: Whether ``b`` is free, and outside the norm as in an SVM; else it is 0.

    Raises:
        NotSeparableError: If no such ``w`` has a positive margin. It is a ``ValueError``.
        ValueError: If an input has the wrong shape, is not finite, or has other than two classes.

    Warns:
        RuntimeWarning: If rounding leaves a ``gap`` above 1e-6.

    Example:
        >>> found = max_margin([[3, 4], [-3, -4], [9, 9]], ["spam", "ham", "spam"])
        >>> found.direction.round(6).tolist(), round(found.margin, 6)
        ([0.6, 0.8], 5.0)
    """
    rows, signs = rows_and_signs(X, y)
    if fit_intercept and y is None:
        raise InputError("fit_intercept=True needs the labels y: signed rows have lost them.")
    if isinstance(norm, str):
        check_choice("norm", norm, ("l2", "linf"))
        return _solved(rows, signs, norm, fit_intercept)
    root = _root_of(as_numbers("norm", norm), rows.shape[1])
    if root.ndim == 1:
        found = _solved(rows / root, signs, "l2", fit_intercept)
        return replace(found, direction=found.direction / root)
    white = linalg.solve_triangular(root, rows.T, lower=True).T
    found = _solved(white, signs, "l2", fit_intercept)
    return replace(found, direction=linalg.solve_triangular(root.T, found.direction))


def _solved(rows: np.ndarray, signs: np.ndarray, norm: str, fit_intercept: bool) -> MaxMargin:
    solve, orders = (solve_l2, (2.0, 2.0)) if norm == "l2" else (solve_linf, (np.inf, 1.0))
    if not fit_intercept:
        rows = rows * signs[:, None]
        return certified(rows, *solve(rows), orders, stacklevel=4)
    # Far from the origin, the products with the weights would cancel.
    centre, dual = rows.mean(axis=0), np.zeros(len(rows))
    above, below = rows[signs > 0] - centre, rows[signs < 0] - centre
    try:
        weights, dual[signs > 0], dual[signs < 0] = solve_with_intercept(above, below, solve)
        centre += (above[np.argmin(above @ weights)] + below[np.argmax(below @ weights)]) / 2
        found = certified((rows - centre) * signs[:, None], weights, dual, orders, stacklevel=4)
    except NotSeparableError:
        raise NotSeparableError(
            "No hyperplane separates the classes, to float64's precision: their convex hulls meet."
        ) from None
    return replace(found, intercept=-float(centre @ found.direction))


def certified(
    rows: np.ndarray,
    weights: np.ndarray,
    dual: np.ndarray,
    orders: tuple[float, float] = (2, 2),
    stacklevel: int = 3,
) -> MaxMargin:
    """Measure a solver's answer on all rows. ``orders`` are of the norm and of its dual."""
    direction = weights / linalg.norm(weights, orders[0])
    if not (margin := float((rows @ direction).min())) > 0:
        raise NotSeparableError
    gap = max(0.0, 1 - margin / float(linalg.norm(dual @ rows, orders[1])))
    if gap > _GAP:
        warnings.warn(
            f"The margin is so narrow that it is certified only to a relative gap of {gap:.1g}. "
            "Standardise the columns of X.",
            RuntimeWarning,
            stacklevel=stacklevel,
        )
    return MaxMargin(direction, margin, dual, gap)


def _root_of(metric: np.ndarray, width: int) -> np.ndarray:
    """Return the root of a diagonal, or the lower Cholesky factor of a matrix."""
    if metric.shape == (width,):
        if metric.min() <= 0:
            raise InputError(f"A diagonal norm must be positive, but has {metric.min():g}.")
        return np.sqrt(metric)
    if metric.shape != (width, width):
        raise InputError(
            f"norm must be l2, linf, or of shape ({width},) or ({width}, {width}), got the shape "
            f"{metric.shape}."
        )
    # The tolerance allows for a matrix that was computed in float32.
    if abs(metric - metric.T).max() > 1e-5 * abs(metric).max():
        raise InputError("The matrix of a norm must be symmetric.")
    try:
        return linalg.cholesky((metric + metric.T) / 2, lower=True)
    except linalg.LinAlgError as error:
        raise InputError("The matrix of a norm must be positive definite.") from error
