"""Batch size schedules: ``--seesaw`` and ``--plan``."""

import warnings
from typing import Any

import numpy as np

from thalweg.batching import Plan, seesaw
from thalweg.batching.internal import samples_seen, shuffled, steady_sizes
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._batches import SORTED_BATCHES
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._store import Rows
from thalweg.finetune._notices import Notices
from thalweg.finetune._optimizers._rates import rate_factor


def read_plan(path: str, notify: Notices) -> Plan:
    """Read the plan in a file, and turn the reader's warnings into notices."""
    with warnings.catch_warnings(record=True, action="always") as guesses:
        plan = Plan.from_csv(path)
    for guess in guesses or ():
        notify(str(guess.message))
    return plan


def base_batch(plan: Plan) -> int:
    """Return the batch that a plan grows from."""
    return int(steady_sizes(plan.batch_sizes).min())


def seesaw_plan(settings: FinetuneConfig, rows: int) -> Plan:
    """Return Seesaw's version of the run that ``settings`` describe."""
    batch = settings.batch_size or 1
    total = batch * (settings.max_steps or 0) or max(1, round((settings.epochs or 1) * rows))
    steps = -(-total // batch)
    return seesaw(
        lambda step: rate_factor(step / steps, 1 / steps, settings.lr_scheduler, settings.warmup),
        batch_size=batch,
        total_samples=total,
        max_batch_size=settings.max_batch_size,
    )


class PlannedBatches:
    """The rows of any step of a plan, as a function of the seed alone."""

    def __init__(self, rows: Rows | Pairs, plan: Plan, seed: int) -> None:
        self.plan, self._rows, self._seed = plan, rows, seed
        self._seen = samples_seen(plan)
        self._window: dict[int, np.ndarray] = {}

    def __getitem__(self, step: int) -> list[Any]:
        return [self._rows[number] for number in self.numbers(step)]

    def numbers(self, step: int) -> np.ndarray:
        """Return the indices of a step's rows."""
        if step not in self._window:
            self._window = self._deal(step)
        return self._window[step]

    def done(self, step: int) -> float:
        """Return the fraction of the plan's samples that come before a step."""
        return float(self._seen[step] / self._seen[-1])

    def _deal(self, step: int) -> dict[int, np.ndarray]:
        """Group the rows of this step and its neighbours by length, to reduce padding."""
        first = step - step % SORTED_BATCHES
        steps = np.arange(first, min(first + SORTED_BATCHES, len(self.plan)))
        begins, ends = (
            at // len(self._rows) for at in (self._seen[steps], self._seen[steps + 1] - 1)
        )
        # Only within one epoch, or sorting would put the repeats of a row into one batch.
        own = step - first
        steps = steps[
            ((begins == ends) & (ends == ends[own]) & (begins[own] == ends)) | (steps == step)
        ]
        positions = np.arange(self._seen[steps[0]], self._seen[steps[-1] + 1])
        numbers = shuffled(positions, len(self._rows), self._seed)
        numbers = numbers[np.argsort(self._rows.index["end"][numbers], kind="stable")]
        turns = np.random.RandomState([*divmod(self._seed, 2**32), steps[0]]).permutation(steps)
        parts = np.split(numbers, np.cumsum(self.plan.batch_sizes[turns])[:-1])
        return dict(zip(turns.tolist(), parts, strict=True))
