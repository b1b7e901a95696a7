"""The scaling law's terms, summed over bins of steps and not over single ones."""

from dataclasses import dataclass

import numpy as np

from thalweg.batching._plan import Plan

# Below this fraction of the peak, relative changes of the learning rate no longer matter.
_FAINT = 1e-4
_FINEST, _ROUGH = 0.004, 0.05


@dataclass(frozen=True)
class Bins:
    """Intervals of a run. Time is measured as the sum of the learning rate factors.

    Attributes:
        edges: The time at the start, and at each bin's end.
        ratios: Each bin's mean of the learning rate factor divided by the batch size.
        times: When the loss is wanted; each is one of the edges.
    """

    edges: np.ndarray
    ratios: np.ndarray
    times: np.ndarray

    def lags(self) -> np.ndarray:
        """Return how long before each time each edge lies; 0 for later edges."""
        return np.maximum(self.times[:, None] - self.edges, 0.0)

    def terms(self, faded: np.ndarray, s: float, rho: float, t0: float) -> np.ndarray:
        """Return what floor, signal, noise and coupling multiply. ``faded`` is F at the lags."""
        # A bin that takes no time adds nothing, even where 0 ** -s is infinite.
        live = np.diff(self.edges) > 0
        middles = np.where(live, (self.edges[1:] + self.edges[:-1]) / 2 + t0, 1.0)
        noise = np.where(live, self.ratios**rho, 0.0)
        # Summed by parts: the differences are taken of two vectors and not of the matrix.
        changes = np.diff([noise, noise * middles**-s], prepend=0.0, append=0.0)
        with np.errstate(divide="ignore"):
            signal = (self.times + t0) ** -s
        return np.column_stack([np.ones_like(signal), signal, faded @ -changes.T])


def fade(lags: np.ndarray, tau: float, gamma: float) -> np.ndarray:
    """Return ``F - 1`` for ``F(x) = (1 + x / tau) ** -gamma``. Only its differences count."""
    return np.expm1(-gamma * np.log1p(lags / tau))


class PlanBinner:
    """A plan that is prepared for binning, with up to about ``3 * detail`` edges of its own.

    A bin ends wherever the ratio of learning rate to batch size has changed enough, and so at every
    jump. ``power`` is the exponent of the mean inside a bin. A plan is ``rough`` if it has too many
    jumps for that.
    """

    def __init__(self, plan: Plan, *, detail: int, power: float = 1.0) -> None:
        factors, steps = plan.lr_factors, len(plan)
        self._factors, self._power = factors, power
        self._time = np.concatenate([[0.0], np.cumsum(factors)])
        self._weighted = factors * (factors / plan.batch_sizes) ** power
        floor = max(_FAINT * factors.max(), np.finfo(float).tiny)
        moved = np.cumsum(abs(np.diff(np.log(np.maximum(factors, floor) / plan.batch_sizes))))
        resolution = max(_FINEST, moved.max(initial=0) / detail)
        levels, self.rough = moved // resolution, bool(resolution > _ROUGH)
        changes = 1 + np.flatnonzero(np.diff(levels, prepend=0))
        # The first steps matter by their distance from the first that takes any time.
        first = int((factors > 0).argmax())
        early = first + np.geomspace(1, steps - first, detail // 2)
        self._cuts = np.concatenate([[0, first], changes, early.round()]).astype(np.int64)
        self._spacing = max(1, steps // (2 * detail))

    def bins(self, steps: np.ndarray, *, recent: int = 0) -> Bins:
        """Return the bins for the loss after these steps, ``recent`` finer ones before each."""
        last = int(steps.max())
        before = steps[:, None] - np.geomspace(1, max(1, last), recent).round().astype(np.int64)
        cuts = np.union1d(self._cuts[self._cuts < last], np.append(steps, before.clip(min=0)))
        even = np.arange(0, last, self._spacing)
        gaps = np.diff(cuts)[cuts.searchsorted(even, "right") - 1]
        cuts = np.union1d(cuts, even[gaps > 2 * self._spacing])
        time, mass = (np.add.reduceat(v[:last], cuts[:-1]) for v in (self._factors, self._weighted))
        ratios = (mass / np.where(time > 0, time, 1.0)) ** (1 / self._power)
        return Bins(self._time[cuts], ratios, self._time[steps])
