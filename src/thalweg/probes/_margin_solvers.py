"""Hard-margin solvers that only ever hold the rows which may matter.

Each solves on a working set, adds the rows that the answer violates most, and repeats. Both return
weights, and a point on the simplex that certifies them.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, optimize

from thalweg.errors import InputError, ThalwegError

_SLACK = 1e-9
# Rounding alone leaves a hull this far from the origin, as a share of the rows' size.
_NOISE = 1e-14
# For some rows: weights whose least product with them is 1, the rows' duals, and the margin.
_Solution = tuple[np.ndarray, np.ndarray, float]


class NotSeparableError(InputError):
    """No hyperplane through the origin separates the two classes."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "No hyperplane through the origin separates the classes, to float64's precision. "
            "Look for equal rows with opposite labels and for rows of zeros; for an intercept, "
            "pass fit_intercept=True to max_margin."
        )


def solve_l2(rows: np.ndarray, start: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the shortest ``w`` with ``rows @ w >= 1``, and its dual. ``start``: rows to try."""
    if start is None:
        mean = rows.mean(axis=0)
        start = _least(rows @ (mean / (abs(mean).max() or 1)), 2 * rows.shape[1])
    return _generate_rows(rows, start, _nearest_point, spare=0)


def solve_linf(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a ``w`` of least largest entry with ``rows @ w >= 1``, and its dual."""
    guess, _ = solve_l2(rows)
    # In this unit the margin is at least 1, so HiGHS's absolute tolerances are relative ones too.
    unit = abs(guess).max()
    start, spare = _least(rows @ guess, 2 * rows.shape[1]), 2 * rows.shape[1]
    return _generate_rows(rows, start, lambda some: _linear_program(some, unit), spare=spare)


def solve_with_intercept(
    above: np.ndarray,
    below: np.ndarray,
    solve: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights that best separate two classes with an intercept, and each one's duals.

    The intercept cancels in ``(a - b) / 2``, so this is the problem without one on all pairs of a
    row above and a row below. Only the pairs that an answer violates are ever formed.
    """
    weights, count = above.mean(axis=0) - below.mean(axis=0), above.shape[1] + 10
    pairs, duals = np.empty((0, 2), int), None
    while True:
        highs, lows = above @ weights, below @ weights
        first, second = np.argsort(highs)[:count], np.argsort(-lows)[:count]
        new = np.array([(i, second[0]) for i in first] + [(first[0], j) for j in second])
        if duals is not None:
            new = new[highs[new[:, 0]] - lows[new[:, 1]] < 2 * (1 - _SLACK)]
        more = np.unique(np.concatenate([pairs, new]), axis=0)
        if duals is not None and len(more) == len(pairs):
            of_above = np.bincount(pairs[:, 0], duals / 2, len(above))
            return weights, of_above, np.bincount(pairs[:, 1], duals / 2, len(below))
        pairs = more
        weights, duals = solve((above[pairs[:, 0]] - below[pairs[:, 1]]) / 2)


def _generate_rows(
    rows: np.ndarray, working: np.ndarray, solve: Callable[[np.ndarray], _Solution], *, spare: int
) -> tuple[np.ndarray, np.ndarray]:
    """Solve for all rows. Beside the support, the ``spare`` tightest stay in the working set."""
    lowest = np.inf
    while True:
        weights, duals, margin = solve(rows[working])
        products = rows @ weights
        tight = _least(products[working], spare)
        products[working] = np.inf
        if not len(violated := np.flatnonzero(products < 1 - _SLACK)):
            dual = np.zeros(len(rows))
            dual[working] = duals
            return weights, dual
        # Rows are dropped only after real progress, so that ties and rounding cannot cycle.
        if margin < lowest * (1 - _SLACK):
            lowest, working = margin, np.union1d(working[duals > 0], working[tight])
        worst = violated[_least(products[violated], max(rows.shape[1], 20))]
        working = np.concatenate([working, worst])


def _least(values: np.ndarray, count: int) -> np.ndarray:
    return np.argpartition(values, count)[:count] if count < len(values) else np.arange(len(values))


def _nearest_point(rows: np.ndarray) -> _Solution:
    """Solve in l2, through the point of the rows' convex hull that is nearest the origin."""
    if not (scale := abs(rows).max()):
        raise NotSeparableError
    rows, target = rows / scale, np.append(np.zeros(rows.shape[1]), 1.0)
    system = np.vstack([rows.T, np.ones(len(rows))])
    duals = optimize.nnls(system, target, maxiter=100 * len(rows))[0]
    duals /= duals.sum()
    nearest, support = duals @ rows, rows[duals > 0]
    if (margin := float(np.linalg.norm(nearest))) <= _NOISE * np.linalg.norm(duals @ abs(rows)):
        raise NotSeparableError
    weights = nearest / margin**2
    if abs(support @ weights - 1).max() > _SLACK / 10:
        # A point near the origin has lost its digits to cancellation, but its support still
        # determines the weights.
        weights = _through(support)
    if (rows @ weights).min() <= 0:
        raise NotSeparableError
    return weights / scale, duals, margin * scale


def _through(support: np.ndarray) -> np.ndarray:
    """Return the shortest ``w`` with ``support @ w = 1``, refined once."""
    inverse = linalg.pinv(support, rtol=_NOISE / 100)
    weights = inverse.sum(axis=1)
    return weights + inverse @ (1 - support @ weights)


def _linear_program(rows: np.ndarray, unit: float) -> _Solution:
    """Solve ``max t`` with ``rows @ w >= t`` and ``-1 <= w <= 1``."""
    count, width = rows.shape
    reach = np.append(rows.any(axis=0), np.inf)
    found = optimize.linprog(
        np.append(np.zeros(width), -1.0),
        A_ub=np.column_stack([-unit * rows, np.ones(count)]),
        b_ub=np.zeros(count),
        bounds=np.column_stack([-reach, reach]),
        method="highs-ds",
        options={"presolve": False}
        | dict.fromkeys(("primal_feasibility_tolerance", "dual_feasibility_tolerance"), _SLACK),
    )
    if not found.success or found.fun >= 0:
        raise ThalwegError(f"HiGHS found no l-infinity margin: {found.message} Rescale X.")
    duals, margin = np.maximum(-found.ineqlin.marginals, 0), -found.fun / unit
    return found.x[:width] / margin, duals / duals.sum(), margin
