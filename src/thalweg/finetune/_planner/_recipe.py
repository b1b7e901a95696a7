"""The recipe: all that decides a run's weights. Free memory has no say in it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from thalweg.batching import Plan
from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._batches import Batches, collate
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._prepare import sides
from thalweg.finetune._data._ramp import PlannedBatches, base_batch, read_plan, seesaw_plan
from thalweg.finetune._data._store import Rows
from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._notices import Notices
from thalweg.finetune._optimizers._rates import automatic_rate, weight_scale
from thalweg.finetune._optimizers._specs import spec_of
from thalweg.finetune._planner._placement import Workload
from thalweg.finetune._planner._shapes import ModelShapes
from thalweg.lm import Batching

VERSION = 2
_BATCH = 8
# A short run takes smaller batches, so that it has this many steps to learn in.
_LEAST_STEPS = 16
# A step's size ignores the size of its loss, so beta and the margin act only between its pairs.
_LEAST_PAIRS = 4
# A longer run is taken to meet its longest rows in one step.
_STEPS_SEARCHED = 2000


@dataclass(frozen=True)
class Recipe:
    """A run's batches and length.

    Attributes:
        config: What was asked, with the batch filled in.
        rows: Those to train on.
        steps: None if the run goes by the clock.
        ramp: Each step's rows and share of the learning rate, if the batch changes.
        version: That of the plan. A run ends by the rules that it began with.
    """

    config: FinetuneConfig
    rows: Rows | Pairs
    steps: int | None
    ramp: Plan | None
    version: int = VERSION

    @classmethod
    def of(cls, config: FinetuneConfig, rows: Rows | Pairs, processes: int) -> "Recipe":
        """Size the batches and the run for these rows."""
        ramp = None if config.plan is None else read_plan(config.plan, Notices(quiet=True))
        batch = config.batch_size or _automatic_batch(config, rows, processes)
        config = dataclasses.replace(config, batch_size=batch if ramp is None else base_batch(ramp))
        if config.seesaw:
            ramp = seesaw_plan(config, len(rows))
        if ramp is not None:
            return cls(config, rows, len(ramp), ramp)
        if config.epochs is None:
            return cls(config, rows, config.max_steps, None)
        # Rounded first, or 0.1 * 30 would be 4 steps.
        steps = math.ceil(round(config.epochs * -(-len(rows) // batch), 9))
        return cls(config, rows, max(1, steps), None)

    @property
    def batch_size(self) -> int:
        """The rows of a step; if that changes, the number that it grows from."""
        return self.config.batch_size or 1

    @property
    def largest_batch(self) -> int:
        """The most rows in a step."""
        return self.batch_size if self.ramp is None else int(self.ramp.batch_sizes.max())

    @property
    def tokens_per_step(self) -> int:
        """The mean number of tokens in a step of :attr:`batch_size` rows."""
        return round(min(self.batch_size, len(self.rows)) * self.rows.index["length"].mean())

    def batches(self) -> Batches | PlannedBatches:
        """Return each step's share of the rows."""
        if self.ramp is None:
            return Batches(self.rows, self.batch_size, self.config.seed)
        return PlannedBatches(self.rows, self.ramp, self.config.seed)

    def complete(self, model: Any, steps: int, notify: Notices) -> dict[str, Any]:
        """Return the options as they are stored, with those that go by the loaded weights."""
        config, spec = self.config, spec_of(self.config)
        own = spec.resolve(config, model, steps, notify) or {}
        if self.ramp is not None:
            # The learning rate is that of the run at its first batch.
            steps = -(-self.ramp.total_samples // self.batch_size)
        calibration = spec.rate_for_pairs if isinstance(self.rows, Pairs) else spec.rate
        lr = config.lr or automatic_rate(calibration, weight_scale(model), steps)
        return {"batch_size": self.batch_size, "order": config.order, "lr": lr} | own

    def workload(self, info: ModelInfo, processes: int) -> Workload:
        """Return what a placement must fit, as far as that is known before the weights load."""
        ends, batches = self.rows.index["end"], self.batches()
        if self.steps is not None and self.steps <= _STEPS_SEARCHED:
            steps = (batches.numbers(step) for step in range(self.steps))
            numbers = max(steps, key=lambda some: ends[some].sum())
        else:
            numbers = np.resize(np.argsort(ends)[::-1], self.largest_batch)
        share = sorted(numbers, key=lambda number: -ends[number])[: -(-len(numbers) // processes)]
        rows = [side[number] for number in share for side in sides(self.rows)]
        dtype = getattr(torch, info.dtype or "float32")
        source = getattr(info.config, "dtype", None)
        return Workload(
            ModelShapes.of(info.skeleton),
            dtype,
            source.itemsize if isinstance(source, torch.dtype) else dtype.itemsize,
            collate(rows, torch.device("cpu")),
            len(sides(self.rows)),
            Batching.expected(info.skeleton),
        )

    def warn(self, processes: int, notify: Notices) -> None:
        """Tell the user what this optimizer makes of two voters, and of a single pair."""
        spec = spec_of(self.config)
        if processes == 2 and spec.reduction == "vote":
            notify(
                "Two voters tie whenever their signs differ, and a tie moves nothing: nearly half "
                "of the weights stay put in each step. An odd number of processes avoids that."
            )
        if spec.takes_signs and isinstance(self.rows, Pairs) and self.batch_size <= processes:
            notify(
                "With one pair in a process's step, a sign step is the same whatever --beta and "
                "--margin are. Raise --batch-size, or use another --optimizer."
            )


def check_batch(config: FinetuneConfig, processes: int) -> None:
    """Refuse a batch that leaves some processes without a row in every step."""
    if config.batch_size is not None and config.batch_size < processes:
        raise InputError(
            f"--batch-size {config.batch_size} counts the rows of all {processes} processes, so "
            f"some would have none. Give at least {processes}."
        )


def _automatic_batch(config: FinetuneConfig, rows: Rows | Pairs, processes: int) -> int:
    batch = _BATCH
    if config.epochs is not None:
        least = _LEAST_PAIRS if isinstance(rows, Pairs) else 1
        batch = min(batch, max(least, int(config.epochs * len(rows) / _LEAST_STEPS)))
    return -(-batch // processes) * processes
