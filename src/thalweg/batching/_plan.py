"""A plan: a batch size and a learning rate factor for every optimizer step."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from thalweg.batching._columns import log_source
from thalweg.batching._plan_file import read_plan, write_plan
from thalweg.errors import InputError

if TYPE_CHECKING:
    import torch

    from thalweg.batching._scheduler import PlanScheduler

# Whole numbers up to here are exact in float64.
MOST_SAMPLES = 2**53


class Plan:
    """An immutable schedule of batch sizes and learning rates, with one entry per optimizer step.

    Args:
        batch_sizes: The global batch size of each step, summed over all processes.
        lr_factors: Each step's multiplier of the peak learning rate. The default is 1.

    Raises:
        ValueError: If there is no step, the lengths differ, a size is not a whole number from 1
            up, or a factor is negative or not finite.

    Example:
        >>> plan = Plan([2, 2, 4], [1.0, 1.0, 0.5])
        >>> len(plan), plan.total_samples, plan.stages
        (3, 8, [(0, 2), (4, 4)])
    """

    __slots__ = ("_factors", "_sizes")

    def __init__(self, batch_sizes: ArrayLike, lr_factors: ArrayLike | None = None) -> None:
        sizes = as_numbers("batch_sizes", batch_sizes)
        if not len(sizes):
            raise InputError("A plan needs at least one step, and batch_sizes is empty.")
        refuse_unless(
            (sizes >= 1) & (sizes == sizes.round()), "batch_sizes", sizes, "whole numbers from 1 up"
        )
        if sizes.sum() >= MOST_SAMPLES:
            raise InputError(f"batch_sizes add up to {sizes.sum():g} samples; the limit is 2**53.")
        factors = (
            np.ones_like(sizes) if lr_factors is None else as_factors("lr_factors", lr_factors)
        )
        if len(factors) != len(sizes):
            raise InputError(
                f"Each step needs one of lr_factors: got {len(factors)} for {len(sizes)} steps."
            )
        self._sizes, self._factors = frozen(sizes.astype(np.int64)), frozen(factors)

    @property
    def batch_sizes(self) -> np.ndarray:
        """The global batch size of each step."""
        return self._sizes

    @property
    def lr_factors(self) -> np.ndarray:
        """Each step's multiplier of the peak learning rate."""
        return self._factors

    @property
    def total_samples(self) -> int:
        """The total number of samples in all steps."""
        return int(self._sizes.sum())

    @property
    def stages(self) -> list[tuple[int, int]]:
        """The samples seen and the new batch size, at the start and at each change."""
        changes = np.flatnonzero(np.diff(self._sizes, prepend=0))
        seen, sizes = samples_seen(self)[changes], self._sizes[changes]
        return list(zip(seen.tolist(), sizes.tolist(), strict=True))

    def lr_scheduler(self, optimizer: "torch.optim.Optimizer") -> "PlanScheduler":
        """Return a scheduler that multiplies each group's initial learning rate by the factor.

        Step it after each optimizer step. Its ``last_epoch`` is the number of finished steps.
        Loading its state sets the learning rates, and raises ``ValueError`` if the state was saved
        under another plan.
        """
        from thalweg.batching._scheduler import PlanScheduler

        return PlanScheduler(optimizer, self._factors, digest(self))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the columns ``step`` (from 1), ``batch_size`` and ``lr_factor``, exactly."""
        write_plan(Path(path).expanduser(), self._sizes, self._factors)

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        *,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> "Plan":
        """Read a plan as :meth:`to_csv` wrote it, or as a spreadsheet saved it again.

        Args:
            path: A table with a row for every step. ``lr_factor`` may be left out.
            encoding: The text encoding, where it is not detected.
            decimal: ``"."`` or ``","``, where the decimal mark is ambiguous.

        Raises:
            ValueError: If a step is missing or a cell is bad. It names the line.
        """
        return cls(*read_plan(log_source(path, encoding), decimal))

    def __len__(self) -> int:
        return len(self._sizes)

    def __eq__(self, other: object) -> bool:
        return digest(self) == digest(other) if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(digest(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._sizes, self._factors)

    def __repr__(self) -> str:
        sizes = f"batches of {self._sizes.min():,} to {self._sizes.max():,}"
        return f"<Plan: {len(self):,} steps, {self.total_samples:,} samples, {sizes}>"


def digest(plan: Plan) -> str:
    """Return a hash that identifies the plan."""
    content = plan.batch_sizes.astype("<i8").tobytes() + plan.lr_factors.astype("<f8").tobytes()
    return hashlib.sha256(content).hexdigest()


def samples_seen(plan: Plan) -> np.ndarray:
    """Return the samples before each step, and then the total."""
    return np.concatenate([[0], np.cumsum(plan.batch_sizes)])


def steady_sizes(sizes: np.ndarray) -> np.ndarray:
    """Return the sizes without the lone odd steps that open a run or end an epoch."""
    if len(sizes) < 3:
        return sizes
    middles = np.median(np.stack([sizes[:-2], sizes[1:-1], sizes[2:]]), axis=0)
    return np.pad(middles.astype(np.int64), 1, mode="edge")


def check_plan(plan: object) -> None:
    """Raise unless the object is a plan."""
    if not isinstance(plan, Plan):
        raise InputError(
            f"plan must be a thalweg.batching.Plan, got {type(plan).__name__}. "
            "Plan.from_csv reads one from a file."
        )


def as_numbers(name: str, values: Any) -> np.ndarray:
    """Return a flat float64 copy."""
    try:
        numbers = np.asarray(values)
        if numbers.ndim == 1 and numbers.dtype.kind in "iufO":
            return numbers.astype(np.float64)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be a flat sequence of numbers, got {values!r:.80}.")


def as_factors(name: str, values: Any) -> np.ndarray:
    """Validate learning rate factors, and return them as an array."""
    factors = as_numbers(name, values)
    refuse_unless(np.isfinite(factors) & (factors >= 0), name, factors, "finite and at least 0")
    # Adding 0 turns -0.0, which would have another digest, into 0.0.
    return factors + 0.0


def refuse_unless(good: np.ndarray, name: str, values: np.ndarray, wanted: str) -> None:
    """Raise an error that names the first value where ``good`` is false."""
    if not good.all():
        at = int(good.argmin())
        raise InputError(f"{name} must be {wanted}, got {values[at]:g} at index {at}.")


def frozen(values: np.ndarray) -> np.ndarray:
    """Return a copy that cannot be made writable."""
    return np.frombuffer(values.tobytes(), values.dtype)
