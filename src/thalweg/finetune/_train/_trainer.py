"""The training loop: steps, the clock, saving, and stopping when asked."""

import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from thalweg.errors import TrainingError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._batches import Batches
from thalweg.finetune._data._ramp import PlannedBatches
from thalweg.finetune._optimizers._rates import rate_factor
from thalweg.finetune._output._checkpoint import Progress, save_checkpoint
from thalweg.finetune._output._folder import RunFolder
from thalweg.finetune._planner._memory import peak_memory
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.finetune._strategies._resident import Learner
from thalweg.finetune._train._signals import Interrupted, deferred_signals

_SAVE_SECONDS, _SAVE_RATIO = 600.0, 20
_MOST_BAD_STEPS = 10

OnStep = Callable[[dict[str, Any]], None]


@dataclass
class Loop:
    """Trains from ``progress`` to the end. ``steps`` is a guess if the run goes by the clock.

    Without a ``folder`` nothing is logged or saved.
    """

    learner: Learner
    batches: Batches | PlannedBatches
    settings: FinetuneConfig
    steps: int
    progress: Progress
    folder: RunFolder | None
    team: DistContext
    device: torch.device
    began: float
    on_step: OnStep | None

    def __post_init__(self) -> None:
        # Tokenising and scoring the reference are work that a first save protects, too.
        self._saved_at = self.began
        self._save_length, self._bad_steps = 0.0, 0
        self._earlier_seconds = self.progress.seconds

    @property
    def done(self) -> float:
        """The share of the run that is over."""
        if isinstance(self.batches, PlannedBatches):
            return self.batches.done(self.progress.step)
        if self.settings.minutes is None:
            return self.progress.step / self.steps
        return self.progress.train_seconds / (60 * self.settings.minutes)

    def run(self) -> None:
        """Take the remaining steps, and leave a checkpoint of the last."""
        with deferred_signals() as received:
            while self.done < 1:
                self._step()
                # The leader's clock counts, and a signal to any process stops all.
                save, *stops = self.team.all_reduce_sum(
                    self.team.is_main and self._save_is_due(),
                    *(number in received for number in (signal.SIGINT, signal.SIGTERM)),
                )
                if save or any(stops) or self.done >= 1:
                    self._save()
                if any(stops):
                    raise self._stopped(signal.SIGINT if stops[0] else signal.SIGTERM)
        if self.team.all_reduce_sum(len(received))[0]:
            raise self._stopped(received[0] if received else signal.SIGTERM)

    def update_totals(self) -> None:
        """Bring the run's seconds and peak memory up to now."""
        self.progress.seconds = self._earlier_seconds + time.monotonic() - self.began
        self.progress.peak_memory_bytes = max(
            self.progress.peak_memory_bytes, peak_memory(self.device)
        )

    def _step(self) -> None:
        started, progress = time.monotonic(), self.progress
        rows = self.batches[progress.step]
        lr = (self.settings.lr or 0.0) * self._rate_factor()
        share = self.learner.step(progress.step, rows, lr)
        loss, seconds = self.team.all_reduce_sum(
            share, self.team.is_main * (time.monotonic() - started)
        )
        finite, tokens = math.isfinite(loss), sum(map(len, rows))
        progress.step += 1
        progress.tokens += tokens
        progress.train_seconds += seconds
        progress.skipped_steps += not finite
        self._bad_steps = 0 if finite else self._bad_steps + 1
        if self.team.is_main:
            line = {"step": progress.step, "loss": loss if finite else None, "lr": lr}
            line |= {"batch_size": len(rows), "tokens": tokens}
            if self.folder is not None:
                self.folder.log(line)
            self.update_totals()
            if self.on_step is not None:
                pace = {"seconds": seconds, "done": min(1.0, self.done)}
                self.on_step(line | pace | {"peak_memory_bytes": progress.peak_memory_bytes})
        if self._bad_steps >= _MOST_BAD_STEPS:
            advice = " Start again with --force, and a lower --lr or --dtype float32."
            raise TrainingError(
                f"The loss was not finite for {self._bad_steps} steps in a row, up to step "
                f"{progress.step}.{advice * (self.folder is not None)}"
            )

    def _rate_factor(self) -> float:
        if isinstance(self.batches, PlannedBatches):
            return float(self.batches.plan.lr_factors[self.progress.step])
        return rate_factor(self.done, 1 / self.steps)

    def _save_is_due(self) -> bool:
        every = self.settings.save_every
        wait = max(_SAVE_SECONDS, _SAVE_RATIO * self._save_length) if every is None else 60 * every
        return time.monotonic() - self._saved_at >= wait

    def _save(self) -> None:
        if (folder := self.folder) is None:
            return

        def write() -> None:
            folder.sync_metrics()
            self.update_totals()
            save_checkpoint(folder.state, self.learner, self.progress, bases)

        started, instant = time.monotonic(), self.learner.instant
        bases = [] if instant is None else self.team.gather(instant.state_dict())
        self.team.run_on_main(write)
        self._saved_at = time.monotonic()
        self._save_length = self._saved_at - started

    def _stopped(self, number: int) -> Interrupted:
        message = f"Stopped and saved after step {self.progress.step}. The same command resumes."
        return Interrupted(message, number)
