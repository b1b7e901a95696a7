"""Seesaw (Meterez et al., ICLR 2026, arXiv:2510.14717).

It grows the batch size in place of decaying the learning rate.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from thalweg._checks import check_choice, check_integer
from thalweg.batching._plan import MOST_SAMPLES, Plan, as_factors
from thalweg.errors import InputError

_POWERS = {"sqrt": 0.5, "linear": 1.0}
_CAP = 4
# A plan is held in memory, at about 100 bytes a step while it is made.
MOST_STEPS = 10**8


def seesaw(
    schedule: Callable[[int], float] | ArrayLike,
    *,
    batch_size: int,
    total_samples: int,
    max_batch_size: int | None = None,
    multiple_of: int = 1,
    rule: str = "sqrt",
) -> Plan:
    """Return the plan that grows the batch size where ``schedule`` would lower the learning rate.

    A step that starts where the schedule has fallen to ``1 / r`` of its peak so far takes
    ``B = min(r * batch_size, max_batch_size)`` samples, rounded down to ``multiple_of``. Its
    learning rate factor is the schedule's mean over those samples times ``(B / batch_size) ** p``.
    Warm-up is unchanged, and at the maximum batch size the learning rate decays again. The last
    step takes the remaining samples, which may be up to ``multiple_of - 1`` over the maximum.

    Args:
        schedule: The learning rate factor of each step of the run at a constant batch size. It is a
            function of the step, as for ``LambdaLR``, or ``ceil(total_samples / batch_size)``
            numbers.
        batch_size: That run's global batch size, summed over all processes.
        total_samples: The samples (rows, not tokens) to train on, over all epochs.
        max_batch_size: The largest batch size. The default is 4 times ``batch_size``.
        multiple_of: Every batch size but the last is a multiple of this. Use the micro-batch size
            times the number of processes.
        rule: ``"sqrt"`` (p = 1/2) for Adam and normalised SGD, ``"linear"`` (p = 1) for SGD.

    Raises:
        ValueError: If ``batch_size`` is not a multiple of ``multiple_of`` or exceeds
            ``max_batch_size``, or a factor is negative or not finite.

    Example:
        >>> plan = seesaw([1, 1, 0.5, 0.5], batch_size=8, total_samples=32)
        >>> plan.batch_sizes.tolist(), plan.lr_factors.round(2).tolist()
        ([8, 8, 16], [1.0, 1.0, 0.71])
    """
    check_choice("rule", rule, _POWERS)
    base_steps = count_base_steps(total_samples, batch_size)
    cap = _check_sizes(batch_size, max_batch_size, multiple_of)
    batch_size, total_samples, multiple_of = int(batch_size), int(total_samples), int(multiple_of)
    listed = [schedule(step) for step in range(base_steps)] if callable(schedule) else schedule
    factors = as_factors("The schedule's factors", listed)
    if len(factors) != base_steps:
        raise InputError(
            f"schedule must have a factor for each of the {base_steps} base steps "
            f"(total_samples / batch_size, rounded up), got {len(factors)}."
        )
    peaks = np.maximum.accumulate(factors)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        grown = batch_size * np.where(peaks > 0, peaks / factors, 1.0)
    # The nudge keeps 0.3 / 0.1 from rounding down to 2.
    units = np.floor(np.minimum(grown, min(cap, MOST_SAMPLES)) / multiple_of + 1e-9)
    wanted = (multiple_of * units.astype(np.int64)).tolist()
    begun, seen = [0], wanted[0]
    # A remainder below multiple_of starts no step, and so is added to the last one.
    while seen <= total_samples - multiple_of:
        begun.append(seen)
        seen += wanted[seen // batch_size]
    starts = np.array(begun)
    sizes = np.diff(starts, append=total_samples)
    means = _step_means(factors, batch_size, starts, sizes)
    return Plan(sizes, means * (sizes / batch_size) ** _POWERS[rule])


def count_base_steps(total_samples: int, batch_size: int) -> int:
    """Return the steps of a run at a constant batch, if a plan can hold that many."""
    check_integer("batch_size", batch_size, least=1)
    check_integer("total_samples", total_samples, least=1)
    steps = -(-int(total_samples) // int(batch_size))
    if steps > MOST_STEPS:
        raise InputError(
            f"total_samples {total_samples:,} in batches of {batch_size:,} is {steps:,} steps, and "
            f"a plan holds up to {MOST_STEPS:,}. It counts samples, not tokens."
        )
    return steps


def _check_sizes(batch_size: int, cap: int | None, multiple_of: int) -> int:
    check_integer("multiple_of", multiple_of, least=1)
    if batch_size % multiple_of:
        raise InputError(
            f"batch_size {batch_size} is not a multiple of multiple_of {multiple_of}. Change one, "
            f"such as to batch_size {-(-batch_size // multiple_of) * multiple_of}."
        )
    if cap is None:
        return _CAP * int(batch_size)
    check_integer("max_batch_size", cap, least=int(batch_size))
    return int(cap)


def _step_means(
    factors: np.ndarray, batch_size: int, starts: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Return the mean base factor over each step's samples."""
    # Piece by piece: differences of a running sum would lose the small factors at the end.
    cuts = np.concatenate([starts, batch_size * np.arange(len(factors))])
    cuts.sort(kind="stable")
    lengths = np.diff(cuts, append=starts[-1] + sizes[-1])
    steps = np.searchsorted(starts, cuts, side="right") - 1
    return np.bincount(steps, factors[cuts // batch_size] * (lengths / sizes[steps]))
