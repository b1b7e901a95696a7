"""The recipe: everything that decides the trained weights. It never depends on free memory."""

import dataclasses
import math
from collections.abc import Sequence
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
from thalweg.finetune._optimizers._rates import starting_rate, weight_scale
from thalweg.finetune._optimizers._specs import spec_of
from thalweg.finetune._planner._placement import Workload
from thalweg.finetune._planner._shapes import ModelShapes
from thalweg.lm import Batching

VERSION = 2
# About the length of a row of --replay, with its prompt.
REPLAY_TOKENS = 96
_BATCH = 8
# A short run takes smaller batches, so that it has this many steps to learn in.
_LEAST_STEPS = 16
# A model of this size runs on an accelerator, which a step of fewer tokens leaves mostly idle.
_LARGE_MODEL, _LARGE_MODEL_TOKENS = 10**9, 2048
# An update's size does not depend on the scale of the loss, so beta and the margin only weight the
# pairs of one batch against each other.
_LEAST_PAIRS = 4
# A run with more steps is assumed to have all its longest rows in one batch.
_STEPS_SEARCHED = 2000


@dataclass(frozen=True)
class Recipe:
    """A run's batches and its number of steps.

    Attributes:
        config: The options, with the batch size filled in.
        rows: The training rows.
        steps: The number of steps; None under ``--minutes``.
        ramp: Each step's batch size and learning rate factor, if the batch size changes.
        version: The plan's format version. A resumed run keeps the rules that it began with.
        replay: The source model's own answers, which ``--replay`` adds to the batches.
    """

    config: FinetuneConfig
    rows: Rows | Pairs
    steps: int | None
    ramp: Plan | None
    version: int = VERSION
    replay: Sequence[np.ndarray] = ()

    @classmethod
    def of(
        cls, config: FinetuneConfig, rows: Rows | Pairs, processes: int, weights: int = 0
    ) -> "Recipe":
        """Choose the batch size and the steps for these rows and a model of ``weights`` size."""
        if config.replay and isinstance(rows, Pairs):
            raise InputError("--replay adds single answers, so it cannot go with preference pairs.")
        ramp = None if config.plan is None else read_plan(config.plan, Notices(quiet=True))
        batch = config.batch_size or max(processes, _automatic_batch(config, rows, weights))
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
        """The batch size; if it changes over the run, the size that it grows from."""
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
        """Return the sampler that gives each step's batch."""
        if self.ramp is None:
            return Batches(self.rows, self.batch_size, self.config.seed)
        return PlannedBatches(self.rows, self.ramp, self.config.seed)

    def replay_count(self, step: int) -> int:
        """Return how many rows of ``--replay`` the steps before this one take."""
        seen = step * self.batch_size if self.ramp is None else self.ramp.batch_sizes[:step].sum()
        return math.ceil(round(seen * self.config.replay / (1 - self.config.replay), 9))

    def replayed(self, step: int) -> list[np.ndarray]:
        """Return the rows that ``--replay`` adds to a step's batch."""
        if not self.replay:
            return []
        numbers = range(self.replay_count(step), self.replay_count(step + 1))
        return [self.replay[number % len(self.replay)] for number in numbers]

    def even_steps(self, steps: int) -> int:
        """Return the steps that the run would take if its batch did not grow."""
        return steps if self.ramp is None else -(-self.ramp.total_samples // self.batch_size)

    def guess_rate(self, model: Any, steps: int) -> float:
        """Return an estimate of the best learning rate for a run of ``steps`` steps."""
        spec = spec_of(self.config)
        calibration = spec.rate_for_pairs if isinstance(self.rows, Pairs) else spec.rate
        # A step of the same size for each weight changes a wider layer's output more.
        narrow = min(1.0, spec.rate_width / model.get_input_embeddings().weight.shape[1])
        return starting_rate(calibration, narrow * weight_scale(model), steps)

    def complete(self, model: Any, steps: int, notify: Notices) -> dict[str, Any]:
        """Return the resolved options to store, including those that depend on the weights."""
        config = self.config
        own = spec_of(config).resolve(config, model, steps, notify) or {}
        lr = config.lr or self.guess_rate(model, self.even_steps(steps))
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
        added = self.replay_count(1) * self.largest_batch / self.batch_size
        rows += [np.arange(REPLAY_TOKENS)] * math.ceil(added / processes)
        dtype = getattr(torch, info.dtype or "float32")
        source = getattr(info.config, "dtype", None)
        stored = source.itemsize if isinstance(source, torch.dtype) else dtype.itemsize
        return Workload(
            ModelShapes.of(info.skeleton),
            dtype,
            1 if info.quantisation else stored,
            collate(rows, torch.device("cpu")),
            len(sides(self.rows)),
            Batching.expected(info.skeleton),
            processes,
            as_stored=info.is_plain and not self.config.load_in_4bit,
            # Under --minutes, a step is taken to last a second.
            steps=self.steps or round(60 * (self.config.minutes or 0)),
        )

    def warn(self, processes: int, notify: Notices) -> None:
        """Warn about a majority vote of two processes, and about a sign step on a single pair."""
        spec = spec_of(self.config)
        if processes == 2 and self.config.reduce == "vote":
            notify(
                "With two processes, --reduce vote ties whenever their signs differ, so nearly "
                "half of the weights get no update in each step. An odd number of processes "
                "avoids that."
            )
        voters = processes if self.config.reduce == "vote" else 1
        if spec.takes_signs and isinstance(self.rows, Pairs) and self.batch_size <= voters:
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


def _automatic_batch(config: FinetuneConfig, rows: Rows | Pairs, weights: int) -> int:
    seen = math.inf if config.epochs is None else config.epochs * len(rows)
    batch = _BATCH
    if weights >= _LARGE_MODEL:
        filling = math.ceil(_LARGE_MODEL_TOKENS / rows.index["length"].mean())
        batch = max(batch, int(min(filling, len(rows), seen / (2 * _LEAST_STEPS))))
    least = _LEAST_PAIRS if isinstance(rows, Pairs) else 1
    return int(min(batch, max(least, seen / _LEAST_STEPS)))
