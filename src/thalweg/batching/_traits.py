"""The properties of a plan that decide what a pilot run of it can tell the fit."""

from dataclasses import dataclass

import numpy as np

from thalweg.batching._plan import Plan, steady_sizes

# Smaller changes of the learning rate are treated as rounding in a log.
_SAME_RATE = 0.99


def warm_up_steps(factors: np.ndarray) -> int:
    """Return the number of steps before the learning rate's first maximum."""
    return int(((factors > 0) & (np.diff(factors, append=0.0) <= 0)).argmax())


@dataclass(frozen=True)
class Traits:
    """A run's extreme batch sizes, and what it changes after warm-up."""

    smallest: int
    largest: int
    switches: bool
    decays: bool
    joint: bool

    @classmethod
    def of(cls, plan: Plan, steps: int) -> "Traits":
        """Describe the first ``steps`` steps."""
        sizes, factors = steady_sizes(plan.batch_sizes[:steps]), plan.lr_factors[:steps]
        start = warm_up_steps(factors)
        rates = factors[start:]
        switches = bool(np.ptp(sizes[start:]))
        decays = bool((rates < _SAME_RATE * np.maximum.accumulate(rates)).any())
        joint = switches and bool(rates.min() < _SAME_RATE * rates.max())
        return cls(int(sizes.min()), int(sizes.max()), switches, decays, joint)
