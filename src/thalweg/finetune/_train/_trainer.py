"""The training loop: it takes steps, tracks time, saves checkpoints and stops on a signal."""

import math
import signal
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from thalweg.errors import TrainingError
from thalweg.finetune._data._ramp import PlannedBatches
from thalweg.finetune._optimizers._rates import rate_factor
from thalweg.finetune._optimizers._specs import spec_of
from thalweg.finetune._output._checkpoint import TrainerState
from thalweg.finetune._output._folder import RunFolder
from thalweg.finetune._planner._hardware import peak_memory
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.finetune._train._rate_boost import RateBooster
from thalweg.finetune._train._signals import Interrupted, deferred_signals
from thalweg.finetune._train._validation import Validator

_SAVE_SECONDS, _SAVE_RATIO = 600.0, 20
_MOST_BAD_STEPS = 10
# The update costs about as much as this many more tokens in a step.
UPDATE_TOKENS = 256

# Rank 0 calls a callback with each step's metrics. It cannot change the training.
Callback = Callable[[dict[str, Any]], None]


class DivergedError(TrainingError):
    """Raised when the loss or a gradient was not finite for several steps in a row."""


def time_forward(strategy: Strategy, recipe: Recipe) -> float:
    """Return the seconds of a mean batch's forward pass, from the median of three batches."""
    batches, paces = recipe.batches(), []
    for step in range(3):
        rows, started = batches[step], time.monotonic()
        strategy.forward(rows)
        paces.append((time.monotonic() - started) / sum(map(len, rows)))
    return statistics.median(paces) * recipe.tokens_per_step


def guess_steps(strategy: Strategy, recipe: Recipe, forward_seconds: float) -> int:
    """Guess how many steps fit into ``--minutes``."""
    placement, spec = strategy.placement, spec_of(recipe.config)
    recomputed = 1 - placement.largest.keep_layers / placement.workload.shapes.layers
    passes = spec.step_cost * (1 + recomputed / 4)
    if spec.moves_weights:
        passes *= 1 + UPDATE_TOKENS / recipe.tokens_per_step
    return max(1, round(60 * (recipe.config.minutes or 0) / (forward_seconds * passes)))


@dataclass
class Trainer:
    """Trains from ``state`` to the end of the recipe.

    Attributes:
        strategy: Holds the weights, and takes the steps.
        recipe: The batches and options, with the learning rate filled in.
        steps: The number of steps, which is an estimate under ``--minutes``.
        state: The progress so far.
        dist: The distributed context.
        folder: Where checkpoints are saved. With None, nothing is saved.
        callbacks: Each is called with every step's metrics.
        began: When this process started or resumed the run, on the monotonic clock.
        validator: Runs periodic validation, and may stop the run early.
        booster: Adapts the automatic learning rate early in the run.
    """

    strategy: Strategy
    recipe: Recipe
    steps: int
    state: TrainerState
    dist: DistContext
    folder: RunFolder | None
    callbacks: Sequence[Callback]
    began: float
    validator: Validator | None = None
    booster: RateBooster | None = None

    def __post_init__(self) -> None:
        self._config, self._batches = self.recipe.config, self.recipe.batches()
        # Tokenising and scoring the reference model count towards the first checkpoint's interval.
        self._saved_at = self.began
        self._save_length, self._bad_steps = 0.0, 0
        self._earlier_seconds = self.state.seconds

    @property
    def done(self) -> float:
        """The fraction of the run that is finished."""
        if self.validator is not None and self.validator.out_of_patience:
            return 1.0
        if isinstance(self._batches, PlannedBatches):
            return self._batches.done(self.state.step)
        if self._config.minutes is None:
            return self.state.step / self.steps
        return self.state.train_seconds / (60 * self._config.minutes)

    def train(self) -> None:
        """Take the remaining steps, and save a checkpoint after the last."""
        with deferred_signals() as received:
            while self.done < 1:
                self._train_step()
                # Rank 0's clock decides when to save, and a signal to any rank stops them all.
                save, *stops = self.dist.all_reduce_sum(
                    self.dist.is_main and self._save_is_due(),
                    *(number in received for number in (signal.SIGINT, signal.SIGTERM)),
                )
                if save or any(stops) or self.done >= 1:
                    self._save()
                if any(stops):
                    raise self._stopped(signal.SIGINT if stops[0] else signal.SIGTERM)
        if self.dist.all_reduce_sum(len(received))[0]:
            raise self._stopped(received[0] if received else signal.SIGTERM)

    def update_totals(self) -> None:
        """Update the run's elapsed seconds and peak memory."""
        state, peak = self.state, peak_memory(self.strategy.device)
        state.seconds = self._earlier_seconds + time.monotonic() - self.began
        state.peak_memory_bytes = max(state.peak_memory_bytes, peak)

    def _train_step(self) -> None:
        started, state = time.monotonic(), self.state
        rows = self._batches[state.step] + self.recipe.replayed(state.step)
        lr = (self._config.lr or 0.0) * state.lr_boost * self._rate_factor()
        if self.booster is not None:
            self.booster.before_step(state.step)
        result = self.strategy.train_step(state.step, rows, lr)
        elapsed = time.monotonic() - started if self.dist.is_main else 0.0
        loss, seconds = self.dist.all_reduce_sum(result.loss, elapsed)
        if self.booster is not None:
            state.lr_boost = self.booster.after_step(state.step, lr, loss, state.lr_boost)
        finite, tokens = math.isfinite(loss), sum(map(len, rows))
        skipped = not finite or result.skipped_tensors > 0
        state.step += 1
        state.tokens += tokens
        state.train_seconds += seconds
        state.skipped_steps += skipped
        state.skipped_tensors += result.skipped_tensors
        self._bad_steps = self._bad_steps + 1 if skipped else 0
        scores = {} if self.validator is None else self.validator.after_step(last=self.done >= 1)
        if self.dist.is_main:
            self.update_totals()
            figures = {"step": state.step, "loss": loss if finite else None, "lr": lr}
            figures |= {"batch_size": len(rows), "tokens": tokens, "seconds": seconds}
            figures |= {"done": min(1.0, self.done), "peak_memory_bytes": state.peak_memory_bytes}
            for callback in self.callbacks:
                callback(figures | scores)
        if self._bad_steps >= _MOST_BAD_STEPS:
            advice = " Start again with --force, and a lower --lr or --dtype float32."
            raise DivergedError(
                f"The loss or a gradient was not finite for {self._bad_steps} steps in a row, up "
                f"to step {state.step}.{'' if self.folder is None else advice}"
            )

    def _rate_factor(self) -> float:
        if self.recipe.ramp is not None:
            return float(self.recipe.ramp.lr_factors[self.state.step])
        return rate_factor(
            self.done, 1 / self.steps, self._config.lr_scheduler, self._config.warmup
        )

    def _save_is_due(self) -> bool:
        every = self._config.save_every
        wait = max(_SAVE_SECONDS, _SAVE_RATIO * self._save_length) if every is None else 60 * every
        return time.monotonic() - self._saved_at >= wait

    def _save(self) -> None:
        if self.folder is None:
            return
        started = time.monotonic()
        self.dist.run_on_main(self.folder.metrics.sync)
        self.update_totals()
        self.strategy.save(self.folder.state, self.state)
        self._saved_at = time.monotonic()
        self._save_length = self._saved_at - started

    def _stopped(self, number: int) -> Interrupted:
        message = f"Stopped and saved after step {self.state.step}. The same command resumes."
        return Interrupted(message, number)
