"""The planner that chooses when to switch to a larger batch size."""

import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np

from thalweg._checks import check_integer
from thalweg.batching._bins import Bins
from thalweg.batching._law import ScalingLaw, loss_of, warn_if_extrapolating
from thalweg.batching._plan import Plan, as_factors
from thalweg.batching._seesaw import count_base_steps
from thalweg.errors import InputError

Shape = Callable[[float], float]
_SCAN, _SHAPE_POINTS = 60, 4096
# Where a stage's bins end, as shares of it: even, and finer toward both of its ends.
_ENDS = np.geomspace(1e-5, 1, 24)
_STAGE = np.unique(np.concatenate([np.linspace(0, 1, 25), _ENDS, 1 - _ENDS]))[1:]


def late_switch(
    law: ScalingLaw,
    *,
    total_samples: int,
    batch_sizes: Iterable[int],
    max_steps: int | None = None,
    lr_shape: Shape | None = None,
) -> Plan:
    """Return the plan with the lowest predicted loss that uses these batch sizes in rising order.

    Any size may go unused. ``total_samples`` and ``max_steps`` both hold exactly. For that, the
    first step may be short by a multiple of the sizes' greatest common divisor, and a remainder
    below that divisor is added to the last step. It does not tune the learning rate, and a switch
    is no substitute for learning rate decay.

    Args:
        law: A scaling law fitted to pilot runs at two or more batch sizes.
        total_samples: The number of samples to train on.
        batch_sizes: The batch sizes to choose from.
        max_steps: The maximum number of optimizer steps.
        lr_shape: A function from the fraction of the data seen, 0 to 1, to the learning rate
            factor. None means a constant learning rate.

    Raises:
        ValueError: If the pilots had one batch size, or ``max_steps`` cannot be met.

    Example:
        >>> law = ScalingLaw(floor=0.0, signal=1.0, s=0.3, noise=0.5, gamma=0.5, tau=10.0)
        >>> plan = late_switch(law, total_samples=32_000, batch_sizes=[4, 32])
        >>> [(round(seen / 32_000, 1), size) for seen, size in plan.stages]
        [(0.0, 4), (0.6, 32)]
    """
    planner = Planner(law, total_samples, batch_sizes, max_steps, lr_shape)
    plan = planner.plan(planner.best_shares())
    warn_if_extrapolating(law, plan)
    return plan


class Planner:
    """Predicts the final loss from the fraction of the data that each batch size gets."""

    def __init__(
        self,
        law: ScalingLaw,
        total_samples: int,
        batch_sizes: Iterable[int],
        max_steps: int | None,
        shape: Shape | None,
    ) -> None:
        self.sizes = check_budget(law, total_samples, batch_sizes, max_steps)
        self._law, self._total, self._shape = law, int(total_samples), shape
        self._max_steps = math.inf if max_steps is None else int(max_steps)
        self._steps = self._total / np.array(self.sizes)
        self._grid = np.linspace(0, 1, _SHAPE_POINTS + 1)
        factors = self._factors((self._grid[1:] + self._grid[:-1]) / 2)
        if not factors.any():
            raise InputError("lr_shape is 0 throughout, so nothing would be learned.")
        self._area = np.concatenate([[0.0], np.cumsum(factors) / _SHAPE_POINTS])

    def loss(self, shares: np.ndarray) -> float:
        """Return the final loss, as if steps could be split."""
        shares = np.maximum(shares, 0.0) / np.maximum(shares, 0.0).sum()
        used = np.append(0.0, (np.cumsum(shares) - shares)[:, None] + shares[:, None] * _STAGE)
        sizes = np.repeat(self.sizes, len(_STAGE))
        area = np.maximum(np.diff(np.interp(used, self._grid, self._area)), 0.0)
        edges = np.append(0.0, np.cumsum(area * self._total / sizes))
        ratios = area / np.maximum(np.diff(used), 1e-15) / sizes
        return float(loss_of(self._law, Bins(edges, ratios, edges[-1:]))[0])

    def fits(self, shares: np.ndarray) -> bool:
        """Whether these shares keep to the budget of steps."""
        return bool(self._steps @ shares <= self._max_steps * (1 + 1e-9))

    def best_shares(self) -> np.ndarray:
        """Scan every pair of sizes, and polish the best with all of them."""
        from scipy import optimize

        alone = np.eye(len(self.sizes))
        options = [alone[-1]]
        for small, large in itertools.combinations(range(len(self.sizes)), 2):
            many, few = self._steps[small], self._steps[large]
            latest = min(1.0, (self._max_steps - few) / (many - few))
            switches = latest * (1 - np.append(0.0, np.geomspace(1e-4, 1, _SCAN - 1)))
            options += [
                at * alone[small] + (1 - at) * alone[large] for at in switches if latest >= 0
            ]
        start = min(options, key=self.loss)
        scale = max(self.loss(start) - self._law.floor, 1e-12)
        rules = [optimize.LinearConstraint(np.ones(len(start)), 1, 1)]
        if math.isfinite(self._max_steps):
            rules.append(optimize.LinearConstraint(self._steps / self._max_steps, ub=1))
        polished = optimize.minimize(
            lambda shares: (self.loss(shares) - self._law.floor) / scale,
            start,
            method="SLSQP",
            bounds=[(0, 1)] * len(start),
            constraints=rules,
            options={"ftol": 1e-10},
        ).x
        # A share that is only the solver's rounding would still become a whole step.
        polished = np.where(polished > 1e-9, polished, 0.0)
        polished /= polished.sum()
        return polished if self.fits(polished) and self.loss(polished) < self.loss(start) else start

    def plan(self, shares: np.ndarray) -> Plan:
        """Round the later stages up to whole steps, and let the first make up for it."""
        odd = self._total % math.gcd(*self.sizes)
        counts = np.ceil(self._steps * shares - 1e-6).astype(np.int64)
        # With one step more than it needs, the first stage can always fill the plan up.
        counts[np.flatnonzero(counts)[:1] if counts.any() else 0] += 1
        backward = np.repeat(self.sizes, counts)[::-1]
        ends = np.minimum(np.cumsum(backward), self._total - odd)
        sizes = np.trim_zeros(np.diff(ends, prepend=0), "b")[::-1]
        sizes = np.append(sizes[:-1], sizes[-1:].sum() + odd)
        return Plan(sizes, self._factors((np.cumsum(sizes) - sizes / 2) / self._total))

    def _factors(self, shares: np.ndarray) -> np.ndarray:
        if self._shape is None:
            return np.ones(len(shares))
        return as_factors("lr_shape's factors", [self._shape(share) for share in shares.tolist()])


def check_budget(
    law: ScalingLaw, total_samples: int, batch_sizes: Iterable[int], max_steps: int | None
) -> list[int]:
    """Return the sizes in rising order, if the law and the budgets allow them."""
    if law.batch_range is not None and law.batch_range[0] == law.batch_range[1]:
        raise InputError(
            f"All pilots had a batch of {law.batch_range[0]:,}, which says nothing about other "
            "sizes. Add a pilot at another size, and one that switches."
        )
    given = list(batch_sizes) if isinstance(batch_sizes, Iterable) else []
    if not given:
        raise InputError(f"batch_sizes must list one or more sizes, got {batch_sizes!r}.")
    for size in given:
        check_integer("Each of batch_sizes", size, least=1)
    sizes = sorted(set(map(int, given)))
    fewest = count_base_steps(total_samples, sizes[-1])
    if max_steps is None:
        count_base_steps(total_samples, sizes[0])
        return sizes
    check_integer("max_steps", max_steps, least=1)
    if max_steps < fewest:
        raise InputError(
            f"max_steps must be at least {fewest:,} for {total_samples:,} samples in batches of up "
            f"to {sizes[-1]:,}, got {max_steps:,}. Raise it, or allow a larger batch."
        )
    return sizes
