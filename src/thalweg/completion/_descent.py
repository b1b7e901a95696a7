"""The paper's dynamics: full-batch gradient descent on all factors, with no decay."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from thalweg._io.arrays import check_memory
from thalweg.completion._entries import Entries
from thalweg.completion._model import NEGLIGIBLE, Model, Solution
from thalweg.errors import InputError

_GROWTH, _HALVINGS = 1.05, 60


def check_factors(name: str, given: Any, shape: tuple[int, int]) -> list[np.ndarray]:
    """Return float64 copies of two or more factors whose product has this shape."""
    try:
        factors = [np.array(factor, np.float64) for factor in given]
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a list of matrices ({error}).") from error
    shapes = [factor.shape for factor in factors]
    matrices = len(shapes) >= 2 and all(len(one) == 2 and all(one) for one in shapes)
    chained = matrices and all(a[1] == b[0] for a, b in itertools.pairwise(shapes))
    if not chained or (shapes[0][0], shapes[-1][1]) != tuple(shape):
        raise InputError(
            f"{name} must be two or more matrices, from left to right, whose product is "
            f"{shape[0]} x {shape[1]}; got the shapes {shapes}."
        )
    if not all(np.isfinite(factor).all() for factor in factors):
        raise InputError(f"{name} has NaN or infinity in it.")
    return factors


def draw_factors(
    shape: tuple[int, int], depth: int, width: int, size: float, generator: np.random.Generator
) -> list[np.ndarray]:
    """Return random factors whose entries have the deviation ``size^(1/L) / sqrt(width)``."""
    sides = list(itertools.pairwise([shape[0], *[width] * (depth - 1), shape[1]]))
    cells = math.prod(shape) + sum(map(math.prod, sides))
    check_memory(5 * 8 * cells, 'solver="gd"', 'It works on the dense matrix; use solver="als".')
    return [generator.normal(0, size ** (1 / depth) / math.sqrt(width), side) for side in sides]


def extended(old: Sequence[np.ndarray], fresh: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the old factors, with fresh entries for appended rows and columns."""
    for kept, factor in zip(old, fresh, strict=True):
        factor[: kept.shape[0], : kept.shape[1]] = kept
    return list(fresh)


def descend(
    entries: Entries, factors: list[np.ndarray], *, step: float, tol: float, max_iter: int
) -> tuple[list[np.ndarray], Solution]:
    """Descend until ``|residual| <= tol |x|``, and return the factors and their product.

    The rate is ``min(1.05 * last, step * |factors| / |gradient|)``, halved until the loss does not
    rise. Tying it to the factors' size is what crosses the plateaus of a small start.
    """
    target, mask = np.zeros(entries.shape), np.zeros(entries.shape)
    target[entries.rows, entries.columns], mask[entries.rows, entries.columns] = entries.values, 1

    def evaluate(factors: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray, float]:
        prefixes = list(itertools.accumulate(factors, np.matmul))
        residual = prefixes[-1] * mask - target
        return prefixes, residual, _square([residual])

    prefixes, residual, loss = evaluate(factors)
    goal, rate, steps = tol**2 * _square([target]), math.inf, 0
    while loss > goal and steps < max_iter:
        gradients, back = [], residual
        for place in range(len(factors) - 1, 0, -1):
            gradients.append(prefixes[place - 1].T @ back)
            back = back @ factors[place].T
        gradients = [back, *reversed(gradients)]
        if (slope := _square(gradients)) == 0:
            break
        rate = min(_GROWTH * rate, step * math.sqrt(_square(factors) / slope))
        for _ in range(_HALVINGS):
            moved = [factor - rate * g for factor, g in zip(factors, gradients, strict=True)]
            if (trial := evaluate(moved))[2] <= loss:
                break
            rate /= 2
        else:
            break
        factors, (prefixes, residual, loss), steps = moved, trial, steps + 1
    return factors, _solution(factors, loss / len(entries), steps, loss <= goal)


def _square(arrays: list[np.ndarray]) -> float:
    return float(sum(np.vdot(array, array) for array in arrays))


def _solution(factors: list[np.ndarray], error: float, steps: int, converged: bool) -> Solution:
    u, values, vt = np.linalg.svd(functools.reduce(np.matmul, factors), full_matrices=False)
    kept = values > NEGLIGIBLE**3 * values[0]
    roots = np.sqrt(values[kept])
    # A new row is the posterior mean, were it drawn like the fitted ones and seen with their error.
    ridge = error * len(u) / values[kept]
    model = Model.of(u[:, kept] * roots, vt[kept].T * roots)
    return Solution(model, values, ridge, None, 0.0, steps, converged)
