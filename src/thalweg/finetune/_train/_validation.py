"""Scoring the held-out rows during a run, stopping early, and keeping the best weights."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig, flag
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._store import Rows
from thalweg.finetune._output._checkpoint import TrainerState, read_state
from thalweg.finetune._output._folder import RunFolder
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.finetune._train._evaluation import mean_loss
from thalweg.finetune._train._preference import score_pairs
from thalweg.finetune._train._verdict import clearly_lower, lowest

_VALIDATIONS, _LEAST_ROWS = 10, 4
# Scoring a token takes at most half the time of training on one, so this is 4% of a run's time.
_TOKEN_SHARE = 0.08
# Before rows repeat, earlier weights are seldom better, so the time spent on saving the best
# checkpoint is limited to this fraction of the training time, plus these seconds.
_SAVING_SHARE, _SAVING_SECONDS = 0.01, 2.0


def plan_validation(recipe: Recipe, held_out: Rows | Pairs, steps: int) -> dict[str, int] | None:
    """Return the validation interval and row count, or None if validating would cost too much."""
    config = recipe.config
    asked = [name for name in ("eval_every", "patience") if config.is_given(name)]
    asked += ["keep"] if config.keep == "best" else []
    if not len(held_out):
        if asked:
            raise InputError(f"{flag(asked[0])} needs held-out rows, and this run has none.")
        return None
    if asked:
        every = config.eval_every or math.ceil(steps / _VALIDATIONS)
        return {"every": every, "rows": len(held_out)}
    trained = recipe.even_steps(steps) * min(recipe.batch_size, len(recipe.rows))
    lengths = recipe.rows.index["length"].mean() / held_out.index["length"].mean()
    affordable = _TOKEN_SHARE * trained * lengths
    # Validating on a subset of the rows costs one more pass, before the first step.
    rows = min(len(held_out), max(_LEAST_ROWS, int(affordable / (_VALIDATIONS + 1))))
    count = min(_VALIDATIONS, int(affordable / rows) - (rows < len(held_out)))
    return {"every": math.ceil(steps / count), "rows": rows} if count > 1 else None


def spread(rows: Rows | Pairs, count: int) -> Rows | Pairs:
    """Return at most ``count`` of the rows, chosen by hash and not by the file's order."""
    return rows.take(np.sort(np.argsort(rows.index["content"], kind="stable")[:count]))


def loss_of(strategy: Strategy, rows: Rows | Pairs, config: FinetuneConfig) -> float | None:
    """Return the mean loss of a trained token or of a pair; None if it is not finite."""
    if isinstance(rows, Pairs):
        return score_pairs(strategy, rows, config)["eval_loss"]
    return mean_loss(strategy, rows)


@dataclass
class Validator:
    """Validates a run every so many steps. Every process calls every method, in turn.

    Attributes:
        strategy: Holds the weights.
        recipe: The run's batches and options.
        rows: The validation rows.
        every: The number of steps between validations.
        state: The run's progress. Each result is appended to its ``validations``.
        dist: The distributed context.
        folder: Where ``eval.jsonl`` and the best checkpoint are written.
    """

    strategy: Strategy
    recipe: Recipe
    rows: Rows | Pairs
    every: int
    state: TrainerState
    dist: DistContext
    folder: RunFolder

    def __post_init__(self) -> None:
        self._config, self._saving_seconds = self.recipe.config, 0.0
        # The best checkpoint's loss is read from its own file, since after a kill that file may be
        # newer than the last checkpoint.
        self._saved: dict[str, Any] | None = self.dist.run_on_main(self._read_saved)

    def start(self, known: float | None) -> None:
        """Record the loss at step 0. ``known`` is that loss, if it was already computed."""
        if not self.state.validations:
            self._note(loss_of(self.strategy, self.rows, self._config) if known is None else known)
        self._write()

    @property
    def out_of_patience(self) -> bool:
        """Whether ``--patience`` validations in a row have brought no new best."""
        lines = self.state.validations
        since = (lowest(lines) or {"step": 0})["step"]
        return sum(line["step"] > since for line in lines) >= (self._config.patience or math.inf)

    def after_step(self, *, last: bool) -> dict[str, float | None]:
        """Validate if that is due, and then return the ``eval_loss``."""
        if self.state.step % self.every and not last:
            return {}
        self._note(loss := loss_of(self.strategy, self.rows, self._config))
        self._write()
        better = loss is not None and (self._saved is None or loss < self._saved["eval_loss"])
        if better and not last and self.dist.run_on_main(self._worth_saving):
            started = time.monotonic()
            self.strategy.save(self.folder.best, self.state)
            self._saved = self.state.validations[-1]
            self._saving_seconds += time.monotonic() - started
        return {"eval_loss": loss}

    def restore_kept(self) -> int:
        """Load the weights that the result should have, and return their step."""
        saved, last = self._saved, self.state.validations[-1]["eval_loss"]
        if saved is None or saved["step"] >= self.state.step:
            return self.state.step
        lower = self._config.keep == "best" and (last is None or saved["eval_loss"] < last)
        if not (lower or clearly_lower(saved["eval_loss"], last)):
            return self.state.step
        return self.strategy.restore(self.folder.best).step

    def _note(self, loss: float | None) -> None:
        line = {"step": self.state.step, "eval_loss": loss, "rows": len(self.rows)}
        self.state.validations.append(line)

    def _write(self) -> None:
        self.dist.run_on_main(lambda: self.folder.metrics.write_validations(self.state.validations))

    def _read_saved(self) -> dict[str, Any] | None:
        return read_state(self.folder.best).validations[-1] if self.folder.best.exists() else None

    def _worth_saving(self) -> bool:
        config, state = self._config, self.state
        if config.keep is not None:
            return config.keep == "best"
        repeats = (state.step + self.every) * self.recipe.largest_batch > len(self.recipe.rows)
        allowed = _SAVING_SECONDS + _SAVING_SHARE * state.train_seconds
        goes_on = config.epochs is None or config.epochs > 1
        return (repeats and goes_on) or bool(config.patience) or self._saving_seconds < allowed
