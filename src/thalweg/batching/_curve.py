"""A loss curve, with the plan that produced it."""

import os

import numpy as np
from numpy.typing import ArrayLike

from thalweg.batching._columns import log_source
from thalweg.batching._logs import Log, last_of_each
from thalweg.batching._plan import Plan, as_numbers, check_plan, frozen, refuse_unless
from thalweg.errors import InputError


class Curve:
    """A run's loss curve. Its ``steps`` are sorted and unique, and its ``losses`` are finite.

    Args:
        steps: The number of finished optimizer steps at each measurement. If a step repeats, its
            last loss counts.
        losses: The measurements. Those that are not finite are left out.
        plan: The run's batch sizes and learning rate factors. The curve may end before the plan.

    Raises:
        ValueError: If a step is not a whole number within the plan, or no loss is left.

    Example:
        >>> curve = Curve([2, 1, 2, 3], [9.0, 3.0, 2.0, float("nan")], Plan([8, 8, 8]))
        >>> curve.steps.tolist(), curve.losses.tolist()
        ([1, 2], [3.0, 2.0])
    """

    def __init__(self, steps: ArrayLike, losses: ArrayLike, plan: Plan) -> None:
        check_plan(plan)
        at, values = as_numbers("steps", steps), as_numbers("losses", losses)
        if len(at) != len(values):
            raise InputError(f"Each of steps needs a loss: got {len(at)} and {len(values)}.")
        check_steps(np.where(np.isfinite(values), at, 0), plan)
        at, values = last_of_each(at, values)
        if not len(at):
            raise InputError("The curve has no finite loss.")
        self.steps, self.losses, self.plan = frozen(at.astype(np.int64)), frozen(values), plan

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        plan: Plan,
        *,
        column: str | None = None,
        step_column: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> "Curve":
        """Read an export of W&B or TensorBoard, or any table of steps and losses.

        The folder or ``metrics.jsonl`` of ``thalweg finetune`` and the ``trainer_state.json`` of
        transformers are read too.

        Args:
            path: The file.
            plan: The run's batch sizes and learning rate factors.
            column: The name of the loss column or of the run, if the file has several.
            step_column: The name of the step column. None means ``global_step``, or else ``step``.
            encoding: The text encoding, where it is not detected.
            decimal: ``"."`` or ``","``, where the decimal mark is ambiguous.

        Raises:
            ValueError: If the column is unclear, a cell is bad, or a step lies beyond the plan.
        """
        log = Log.read(log_source(path, encoding), column, step_column, decimal)
        return curve_of(log, plan)

    def __repr__(self) -> str:
        return f"<Curve: {len(self.steps):,} losses up to step {self.steps[-1]:,}>"


def curve_of(log: Log, plan: Plan) -> Curve:
    """Return a log's curve, naming the file in any error."""
    steps, losses = log.losses
    try:
        return Curve(steps, losses, plan)
    except InputError as error:
        raise log.table.source.error(None, str(error)) from None


def check_steps(steps: np.ndarray, plan: Plan) -> None:
    """Raise unless every value is a number of finished steps within this plan."""
    refuse_unless((steps >= 0) & (steps == steps.round()), "steps", steps, "whole, from 0 up")
    if steps.max(initial=0) > len(plan):
        raise InputError(
            f"Step {steps.max():,.0f} lies beyond the plan's {len(plan):,} steps. Steps count "
            "optimizer steps; these may be tokens or micro-batches."
        )
