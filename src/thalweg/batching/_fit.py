"""Fitting the scaling law: a search over five exponents and scales, around a linear solve."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import optimize

from thalweg._checks import check_number
from thalweg.batching._bins import PlanBinner, fade
from thalweg.batching._curve import Curve
from thalweg.batching._plan import steady_sizes
from thalweg.batching._traits import warm_up_steps
from thalweg.errors import InputError

LEAST_POINTS, _MOST_POINTS, _MOST_JUMPS = 12, 300, 20
_DETAIL = 75
_LINEAR = ("floor", "signal", "noise", "coupling")
# tau and gamma come last, so that finite differences in the others reuse one kernel.
_SEARCHED = ("s", "rho", "t0", "tau", "gamma")


def fit_law(curves: Sequence[Curve], skip: float) -> dict[str, float]:
    """Return the nine parameters of the law with the least relative error on the curves."""
    points = _check(curves, skip)
    binned = [
        PlanBinner(curve.plan, detail=_DETAIL).bins(steps)
        for curve, (steps, _) in zip(curves, points, strict=True)
    ]
    lags, losses = [bins.lags() for bins in binned], np.concatenate([found for _, found in points])

    @functools.lru_cache(maxsize=1)
    def faded(tau: float, gamma: float) -> list[np.ndarray]:
        return [fade(lag, tau, gamma) for lag in lags]

    def solve(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        s, rho, t0, tau, gamma = np.exp(logs).tolist()
        parts = [b.terms(f, s, rho, t0) for b, f in zip(binned, faded(tau, gamma), strict=True)]
        terms = np.concatenate(parts) / losses[:, None]
        norms = np.linalg.norm(terms, axis=0)
        norms[norms == 0] = 1.0
        sizes = optimize.nnls(terms / norms, np.ones(len(terms)), maxiter=100)[0] / norms
        return sizes, terms @ sizes - 1

    total = max(1.0, *(float(curve.plan.lr_factors.sum()) for curve in curves))
    low, high = np.log([(0.02, 0.5, 0.001, 0.1, 0.02), (3, 1.5, total, total, 0.99)])
    results = [
        optimize.least_squares(
            lambda logs: solve(logs)[1],
            np.clip(np.log([0.5, 1.0, total / 100, tau, 0.5]), low + 0.01, high - 0.01),
            bounds=(low, high),
            loss="soft_l1",
            f_scale=1e-3,
            max_nfev=40,
        )
        for tau in (total / 100, total / 1000)
    ]
    best = min(results, key=lambda result: result.cost).x
    values = [*solve(best)[0].tolist(), *np.exp(best).tolist()]
    return dict(zip(_LINEAR + _SEARCHED, values, strict=True))


def usable_points(curve: Curve, skip: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and losses after warm-up and ``skip``, averaged in blocks if many."""
    start = max(warm_up_steps(curve.plan.lr_factors), skip * curve.steps[-1])
    steps, losses = (values[curve.steps > start] for values in (curve.steps, curve.losses))
    if len(steps) <= _MOST_POINTS:
        return steps, losses
    # The loss drops fast after a jump, so no block reaches across one.
    ratios = curve.plan.lr_factors / steady_sizes(curve.plan.batch_sizes)
    jumps = 1 + np.flatnonzero(abs(np.diff(ratios)) > 0.25 * ratios.max())[:_MOST_JUMPS]
    even = np.linspace(0, len(steps), _MOST_POINTS + 1).astype(np.int64)
    cuts = np.union1d(even, steps.searchsorted(jumps, "right"))
    steps, losses = (np.add.reduceat(v, cuts[:-1]) / np.diff(cuts) for v in (steps, losses))
    return steps.round().astype(np.int64), losses


def _check(curves: Sequence[Curve], skip: float) -> list[tuple[np.ndarray, np.ndarray]]:
    check_number("skip", skip)
    if skip >= 1:
        raise InputError(f"skip is a fraction of each run, and must be below 1, got {skip!r}.")
    if not curves or not all(isinstance(curve, Curve) for curve in curves):
        raise InputError("curves must be one or more thalweg.batching.Curve.")
    points = [usable_points(curve, skip) for curve in curves]
    for number, (curve, (_, losses)) in enumerate(zip(curves, points, strict=True), 1):
        if not len(losses) or not curve.plan.lr_factors[: curve.steps[-1]].any():
            raise InputError(f"Pilot {number} has no loss after its warm-up. Run it for longer.")
        if losses.min() <= 0:
            raise InputError(f"Pilot {number} has a loss of {losses.min():g}; all must be above 0.")
    if (count := sum(len(steps) for steps, _ in points)) < LEAST_POINTS:
        raise InputError(
            f"The fit needs {LEAST_POINTS} losses after warm-up and the first {skip:.0%} of each "
            f"run, and has {count}. Evaluate more often, or add a pilot."
        )
    return points
