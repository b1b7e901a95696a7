"""Measuring the learning rate: short trial runs from the source weights, on the run's own rows."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._store import Rows
from thalweg.finetune._notices import LOG
from thalweg.finetune._output._checkpoint import TrainerState
from thalweg.finetune._output._folder import RunFolder
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.finetune._train._signals import Interrupted
from thalweg.finetune._train._trainer import UPDATE_TOKENS, DivergedError, Trainer
from thalweg.finetune._train._validation import loss_of, spread

_MOST_TRIALS, _STRIDE = 5, 4.0
# A trial's steps, as a share of the run's. With its scoring, five trials add under 15%.
_SHARE = 0.022
_LEAST_STEPS, _SCORED_ROWS = 2, (4, 64)
# On a small model, trials of these steps take only seconds: at most these FLOPs each.
_CHEAP_STEPS, _CHEAP_FLOPS = 4, 4e11
# The best learning rate falls with this power of a run's length.
_POWER = 0.3

Search = dict[str, Any]


def plan_search(recipe: Recipe, steps: int, model: Any) -> Search | None:
    """Return a run's search before its first trial; None if the first guess must do."""
    # The loss of pairs also falls while a model is ruined, so trials would favour too high a rate.
    if recipe.config.lr is not None or isinstance(recipe.rows, Pairs):
        return None
    steps, weights = recipe.even_steps(steps), model.num_parameters()
    flops = 6 * weights * (recipe.tokens_per_step + UPDATE_TOKENS)
    length = max(int(_SHARE * steps), min(_CHEAP_STEPS, steps // 4, int(_CHEAP_FLOPS / flops)))
    if length < _LEAST_STEPS:
        return None
    factor, first = (length / steps) ** _POWER, recipe.guess_rate(model, length)
    return {"steps": length, "factor": factor, "first": first, "trials": [], "best": None}


def next_rate(search: Search) -> float | None:
    """Return the learning rate to try next; None once the best lies between two worse ones."""
    rates, losses = _curve(search)
    if len(rates) < 2:
        return _rounded(search["first"] * _STRIDE ** len(rates))
    best = int(np.argmin(losses))
    if len(rates) >= _MOST_TRIALS or 0 < best < len(rates) - 1:
        return None
    return _rounded(rates[best] * (_STRIDE if best else 1 / _STRIDE))


def best_rate(search: Search) -> float:
    """Return the low point of a parabola through the best trial and its neighbours."""
    rates, losses = _curve(search)
    best = int(np.argmin(losses))
    if not 0 < best < len(rates) - 1:
        return rates[best]
    below, above = (losses[best + side] - losses[best] for side in (-1, 1))
    # A trial that blew up says only that its rate is too high, and not how steep the slope is.
    above = min(above, 4 * below)
    shift = (below - above) / (2 * (below + above)) if below else 0.0
    return _rounded(rates[best] * _STRIDE**shift)


def find_rate(
    search: Search,
    strategy: Strategy,
    recipe: Recipe,
    held_out: Rows | Pairs,
    dist: DistContext,
    folder: RunFolder,
    store: Callable[[], None],
) -> float:
    """Run the trials that ``search`` still lacks, and return the run's learning rate.

    The weights must be those of the folder's checkpoint, and are so again afterwards. ``store`` is
    called after each trial, so that a stopped run does not repeat it.
    """
    steps = search["steps"]
    least, most = _SCORED_ROWS
    count = min(most, max(least, steps * recipe.batch_size // 2))
    scored = spread(held_out if len(held_out) else recipe.rows, count)
    # A warm-up in steps could be longer than a trial.
    warmup = recipe.config.warmup if recipe.config.warmup < 1 else 0.03
    while (lr := next_rate(search)) is not None:
        LOG.info("Trying a learning rate of %g for %s steps", lr, steps)
        config = dataclasses.replace(recipe.config, lr=lr, warmup=warmup, minutes=None)
        trial = dataclasses.replace(recipe, config=config, steps=steps, ramp=None)
        try:
            Trainer(
                strategy, trial, steps, TrainerState(), dist, None, [], time.monotonic()
            ).train()
            loss = loss_of(strategy, scored, config)
        except DivergedError:
            loss = None
        except Interrupted as stop:
            message = "Stopped while trying learning rates. The same command resumes."
            raise Interrupted(message, stop.signal) from None
        search["trials"].append({"lr": lr, "loss": loss})
        store()
        strategy.restore(folder.state)
    search["best"] = best_rate(search)
    return _rounded(search["best"] * search["factor"])


def _curve(search: Search) -> tuple[list[float], list[float]]:
    trials = sorted(search["trials"], key=lambda trial: trial["lr"])
    losses = [math.inf if trial["loss"] is None else trial["loss"] for trial in trials]
    return [trial["lr"] for trial in trials], losses


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
