"""Raising the automatic learning rate early in a run, while its steps keep pointing the same way.

Trial runs see only the first steps, and a model with much to learn soon bears a higher learning
rate than it did then. The sign of that is the steps' alignment, ``2 <step, w - w0> / |step|^2``. It
is 0 for a random walk, and it grows as the learning rate falls below the best one.
"""

import math
from typing import Any

import numpy as np

from thalweg._torch import find_layers
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._optimizers._specs import spec_of
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._strategies._base import Strategy

_LEAST_STEPS, _WATCHED_SHARE = 30, 0.3
_GAIN, _FASTEST_RISE, _FASTEST_FALL, _MOST = 2200, 1.5, 1.2, 32.0
# On a task that is nearly learned, the steps also line up, but larger ones only cause forgetting.
_LEAST_LOSS = 1.5
# Rounding to bf16 lengthens a step. Allowing for more than this would amplify the sample's noise.
_MOST_ROUNDING = 4

Boost = dict[str, Any]


def plan_boost(recipe: Recipe, steps: int, model: Any) -> Boost | None:
    """Return for how many steps the learning rate is adapted, and how; None if it is not."""
    config, steps = recipe.config, recipe.even_steps(steps)
    if config.lr is not None or isinstance(recipe.rows, Pairs) or not spec_of(config).boosts:
        return None
    if steps < _LEAST_STEPS or not find_layers(model):
        return None
    # Rows that come again also line the steps up, so only the first epoch counts.
    watched = min(int(_WATCHED_SHARE * steps), len(recipe.rows) // recipe.batch_size)
    # This is the alignment at the best learning rate, in sweeps of 100 to 1,000 steps.
    target = max(0.01, 0.125 * math.log(steps / 100))
    return {"steps": watched, "target": target, "gain": _GAIN / max(100, steps)}


def alignment(step: np.ndarray, travelled: np.ndarray, lr: float) -> float:
    """Return how far a step goes on in the direction ``travelled``; 0 if nothing moved."""
    seen = float(np.square(step).sum(dtype=np.float64))
    meant = max(min(seen, len(step) * lr**2), seen / _MOST_ROUNDING)
    return 2 * float((step * travelled).sum(dtype=np.float64)) / meant if meant else 0.0


class RateBooster:
    """Adapts a factor on the learning rate. The weights must still be the source's.

    Every rank sees the same sample of the weights. A resumed run needs only the factor.
    """

    def __init__(self, strategy: Strategy, boost: Boost) -> None:
        self._strategy, self._boost = strategy, boost
        self._source = strategy.sample_weights()
        self._last: np.ndarray | None = None

    def before_step(self, step: int) -> None:
        """Note the weights, unless the last step left them here. ``step`` counts from 0."""
        if self._last is None and step < self._boost["steps"]:
            self._last = self._strategy.sample_weights()

    def after_step(self, step: int, lr: float, loss: float, factor: float) -> float:
        """Return the factor for the next step, which is never below 1."""
        last, boost = self._last, self._boost
        if last is None or step >= boost["steps"]:
            return factor
        self._last = self._strategy.sample_weights()
        excess = alignment(self._last - last, last - self._source, lr) - boost["target"]
        if not math.isfinite(excess):
            return factor
        rise = math.log(_FASTEST_RISE) if loss > _LEAST_LOSS else 0.0
        # The alignment takes some steps to build up, so the same excess counts for more early on.
        change = min(rise, max(-math.log(_FASTEST_FALL), boost["gain"] * excess / max(1, step)))
        return min(_MOST, max(1.0, factor * math.exp(change)))
