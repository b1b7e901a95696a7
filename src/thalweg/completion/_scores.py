"""Filling a table, and testing the same procedure on cells that are hidden from it."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from thalweg._estimators import draw_seed
from thalweg.completion._estimator import DeepMatrixImputer
from thalweg.completion._table import Coding, moments

_HELD_OUT = 0.1


def fill_and_score(
    imputer: DeepMatrixImputer,
    values: np.ndarray,
    levels: np.ndarray,
    on_step: Callable[[dict[str, Any]], None],
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the filled table, and the errors on hidden cells beside those of means and modes.

    The imputer is left fitted to all of ``values``.
    """

    def fill(given: np.ndarray, stage: str, start: float) -> np.ndarray:
        imputer._fit(
            given, lambda done: on_step({"stage": stage, "done": start + 0.45 * done}), levels
        )
        return imputer.transform(given)

    deviations = moments(values)[1]
    hidden = _hide(values, deviations > 0, draw_seed(imputer.random_state))
    shown = np.where(hidden, np.nan, values)
    with warnings.catch_warnings():
        # The fit that is written gives its own.
        warnings.simplefilter("ignore")
        guess = fill(shown, "testing", 0.0)
    coding = Coding.of(shown, levels)
    guesses = {"error": guess, "mean_error": coding.decode(np.zeros((1, len(coding.means))))}
    scores = _scores(guesses, values, hidden, np.where(deviations > 0, deviations, 1), levels > 0)
    return fill(values, "fitting", 0.5), scores


def _hide(values: np.ndarray, varies: np.ndarray, seed: int) -> np.ndarray:
    """Return a mask of a tenth of each column that varies, which never takes all of one."""
    generator, hidden = np.random.default_rng([seed, 1]), np.zeros(values.shape, bool)
    for place in np.flatnonzero(varies):
        seen = generator.permutation(np.flatnonzero(~np.isnan(values[:, place])))
        hidden[seen[: int(_HELD_OUT * len(seen) + generator.random())], place] = True
    return hidden


def _scores(
    guesses: dict[str, np.ndarray],
    values: np.ndarray,
    hidden: np.ndarray,
    units: np.ndarray,
    categorical: np.ndarray,
) -> dict[str, Any]:
    """Return each guess's RMSE over all numbers in column deviations, and its error by column.

    That is the RMSE in the column's own unit, or the share of its categories that are wrong.
    """
    counts = hidden.sum(0)
    total = int(counts[~categorical].sum())
    columns = [{"kind": "category" if one else "number"} for one in categorical]
    scores: dict[str, Any] = {"held_out": total, "columns": columns}
    for name, guess in guesses.items():
        misses = np.where(categorical, guess != values, (guess - values) / units)
        squares = (np.where(hidden, misses, 0) ** 2).sum(0)
        scores[name] = math.sqrt(squares[~categorical].sum() / total) if total else None
        means = squares / np.maximum(counts, 1)
        errors = np.where(categorical, means, units * np.sqrt(means)).tolist()
        for column, error, count in zip(scores["columns"], errors, counts, strict=True):
            column[name] = error if count else None
    return scores
