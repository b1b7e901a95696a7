"""The path from strong to weak decay, and where on it to stop.

A stage is named by ``t``, the least singular value of the residual that gets a new direction in.
Its decay is ``alpha = t (t / p)^(1 - 2/L)``, where p is the share of the matrix that is observed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from thalweg.completion._als import Problem, State, leading_triplets
from thalweg.completion._model import Model, Solution

_SHRINK, _STAGES = 0.7, 25
_STAGE_TOL, _STAGE_SWEEPS = 3e-3, 8
_HELD_OUT, _FEWEST_HELD_OUT, _WORSE, _PATIENCE = 0.1, 5, 1.005, 2


def fit_als(
    problem: Problem,
    *,
    alpha: float | None,
    warm: tuple[Model, float] | None,
    tol: float,
    max_iter: int,
    on_stage: Callable[[float], None],
) -> Solution:
    """Follow the path, and fit all entries at its end.

    Args:
        problem: The entries and the penalty's form.
        alpha: Where the path ends. None chooses by the error on held-out entries.
        warm: An earlier model of the same shape, and its decay.
        tol: On the objective's relative change, in the last fit.
        max_iter: The most sweeps of the last fit.
        on_stage: Called with the share of the longest path that is done.
    """
    if alpha is None:
        state, alpha = _choose(problem, warm, on_stage)
        state, steps, converged = problem.settle(state, alpha, tol, max_iter)
    else:
        for _, state in _stages(problem, warm, alpha, on_stage):  # noqa: B007
            pass
        steps, rank, converged = 0, -1, False
        # Once the fit has settled, this decay may have room for more directions.
        while state.model.rank > rank and steps < max_iter:
            rank, offered = state.model.rank, problem.grow(state, alpha)
            if steps and offered is state:
                break
            state, sweeps, converged = problem.settle(offered, alpha, tol, max_iter - steps)
            steps += sweeps
    # Ending on the step that transform takes makes it agree with the fitted matrix.
    ridges = problem.ridges(state, alpha)
    model, _ = state.model.with_rows_solved(problem.entries, *ridges)
    values = np.zeros(model.rank)
    found = model.balanced()[1]
    values[: len(found)] = found
    return Solution(model, values, *ridges, alpha, steps, converged)


def _choose(
    problem: Problem, warm: tuple[Model, float] | None, on_stage: Callable[[float], None]
) -> tuple[State, float]:
    """Return the fit and the decay of the stage that best predicts unseen entries."""
    entries = problem.entries
    cells = slice(None) if problem.cells is None else problem.cells
    total = len(entries) if problem.cells is None else int(problem.cells[-1]) + 1
    count = min(max(round(_HELD_OUT * total), _FEWEST_HELD_OUT), total // 2)
    hidden = (problem.generator.permutation(total) < count)[cells]
    # A single entry has to serve for both.
    held_out = entries.select(hidden) if count else entries
    least, worse = math.inf, 0
    rest = replace(problem, entries=entries.select(~hidden))
    for alpha, state in _stages(rest, warm, None, on_stage):
        error = math.sqrt(np.mean(state.model.residuals(held_out) ** 2))
        if error < least:
            least, best = error, (state, alpha)
        worse = worse + 1 if error > _WORSE * least else 0
        if worse == _PATIENCE or least == 0:
            break
    return best


def _stages(
    problem: Problem,
    warm: tuple[Model, float] | None,
    end: float | None,
    on_stage: Callable[[float], None],
) -> Iterator[tuple[float, State]]:
    """Yield the decay and the fit of each stage, down to ``end`` if there is one."""
    entries, power = problem.entries, 2 - 2 / problem.depth
    fill = len(entries) / math.prod(entries.shape)
    if warm is None:
        state = State(Model.of(*(np.empty((side, 0)) for side in entries.shape)), np.empty(0))
        state, floor = problem.settle(state, 0.0, _STAGE_TOL, _STAGE_SWEEPS)[0], 0.0
    else:
        # The first sweep places the appended rows and columns.
        state = problem.sweep(State(*warm[0].balanced(problem.max_rank)), warm[1])
        floor = warm[1] / _SHRINK ** (2 * power) if end is None else 0.0
    top = float(leading_triplets(problem.residual(state), 1, problem.generator)[1][0])
    alpha = max(top**power / fill ** (power - 1), floor)
    for stage in range(_STAGES):
        alpha = max(alpha, end or 0.0)
        state = problem.settle(problem.grow(state, alpha), alpha, _STAGE_TOL, _STAGE_SWEEPS)[0]
        on_stage((stage + 1) / _STAGES)
        yield alpha, state
        if alpha == end:
            return
        alpha *= _SHRINK**power
