"""CMA-ES on a program's constants. It needs no model, and it is not the paper's method."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from thalweg._checks import check_integer, import_extra
from thalweg.errors import InputError
from thalweg.policy._evaluate import Evaluation, Player, check_program
from thalweg.policy._sandbox import Limits, check_limits
from thalweg.policy._source import Constants
from thalweg.policy._task import Task
from thalweg.policy._template import template_scales

NOT_THE_PAPER = (
    "No model is used: this tunes the constants of one program with CMA-ES. "
    "It is not the paper's method (MLES)."
)
SIGMA, SEEDS_A_ROUND, ROUNDS_A_CHECK = 0.3, 4, 5
# CMA-ES restarts after this many consecutive checks without a new best since its last start.
PATIENCE = 8
# On a plateau each new attempt doubles the step size, up to this.
_WIDEST_SIGMA = 8 * SIGMA
# Above this many constants, a full covariance costs more than the episodes.
_MOST_FOR_FULL = 200

Scorer = Callable[[Sequence[str], Sequence[int]], list[float | None]]


class Standing(NamedTuple):
    """The best program so far, its score on all training seeds, and the episodes used."""

    code: str
    score: float
    episodes: int


def _round_size(constants: int, seeds: int) -> tuple[int, int, int]:
    """Return a round's samples, its seeds, and its episodes with the check that may follow it."""
    samples, drawn = 4 + int(3 * math.log(constants)), min(SEEDS_A_ROUND, seeds)
    return samples, drawn, samples * drawn + seeds


def obstacle(code: str, task: Task, episodes: int) -> str | None:
    """Return why a program cannot be tuned, if that is so."""
    if not (constants := len(Constants(code).values)):
        return "The program has no float literals to tune. Write 2.0 for a 2 that may change."
    seeds = len(task.train_seeds)
    if episodes < (least := seeds + _round_size(constants, seeds)[2]):
        return f"episodes must be at least {least} for one round of tuning, got {episodes}."
    return None


class Tuner:
    """The rounds of one tuning. ``scorer`` gives programs' scores, and None for one that fails."""

    def __init__(self, start: Standing, task: Task, scorer: Scorer, seed: int) -> None:
        self.best, self.used = start, start.episodes
        self._constants, self._seeds, self._scorer = Constants(start.code), task.train_seeds, scorer
        self._centre = np.array(self._constants.values)
        self._scale = np.where(self._centre == 0, 1.0, np.abs(self._centre))
        if (scales := template_scales(start.code, task)) is not None:
            self._scale = scales
        self._sigma = SIGMA
        self._random = np.random.default_rng(seed)
        self._samples, self._drawn, self._cost = _round_size(len(self._centre), len(self._seeds))

    def rounds(self, episodes: int, target: float | None) -> Iterator[None]:
        """Yield after each round, until the episodes are used or the target is reached."""
        goal = math.inf if target is None else target

        def goes_on() -> bool:
            return self.best.score < goal and self.used + self._cost <= episodes

        while goes_on():
            strategy, record, stalled = self._strategy(), -math.inf, 0
            while goes_on() and stalled < PATIENCE:
                leader, score, tied = self._round(strategy)
                if tied and strategy.countiter == 1:
                    # Ties give CMA-ES no direction, so fresh samples find more than its drift.
                    if score > self.best.score:
                        self._check(leader)
                    self._sigma = min(2 * self._sigma, _WIDEST_SIGMA)
                    yield
                    break
                if score >= goal:
                    self._check(leader)
                due = strategy.countiter % ROUNDS_A_CHECK == 0 or not goes_on()
                if due and self.best.score < goal and self.used + len(self._seeds) <= episodes:
                    score = self._check(self._write(strategy.mean))
                    record, stalled = (score, 0) if score > record else (record, stalled + 1)
                yield

    def _strategy(self) -> Any:
        cma = import_extra("cma", extra="policy", purpose="Tuning a policy")
        # Our own generator keeps cma off numpy's global one, and it reads and writes no files.
        options = {"randn": lambda *shape: self._random.standard_normal(shape), "seed": math.nan}
        options |= {"verbose": -10, "verb_log": 0, "signals_filename": "", "popsize": self._samples}
        if len(self._centre) > _MOST_FOR_FULL:
            options |= {"CMA_diagonal": True, "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA}
        # cma does not support one dimension, so a lone constant gets an idle partner.
        return cma.CMAEvolutionStrategy(np.zeros(max(2, len(self._centre))), self._sigma, options)

    def _write(self, point: np.ndarray) -> str:
        return self._constants.write(self._centre + self._scale * point[: len(self._centre)])

    def _score(self, programs: Sequence[str], seeds: Sequence[int]) -> np.ndarray:
        scores = self._scorer(programs, seeds)
        self.used += len(programs) * len(seeds)
        return np.array([-math.inf if score is None else score for score in scores])

    def _round(self, strategy: Any) -> tuple[str, float, bool]:
        """Return the round's best sample, its score on the round's seeds, and whether all tied."""
        points = strategy.ask()
        programs = [self._write(point) for point in points]
        drawn = self._random.choice(len(self._seeds), self._drawn, replace=False)
        scores = self._score(programs, [self._seeds[place] for place in drawn])
        # CMA-ES goes by ranks alone, and these stay finite where a sample failed.
        order = np.argsort(-scores, kind="stable")
        strategy.tell(points, np.argsort(order).astype(float).tolist())
        top = float(scores[order[0]])
        return programs[order[0]], top, math.isfinite(top) and top == scores[order[-1]]

    def _check(self, code: str) -> float:
        score = float(self._score([code], self._seeds)[0])
        if score > self.best.score:
            self.best = Standing(code, score, self.used)
        return score


def first_score(code: str, player: Player, task: Task) -> tuple[float, Evaluation]:
    """Return the score and the evaluation of the program to tune, which must work."""
    (first,) = player.score([code], task.train_seeds)
    if first.score is None:
        raise InputError(f"The program to tune fails ({first.status}): {first.error}.")
    return first.score, first


def check_budget(episodes: int, seed: int, target: float | None) -> None:
    """Raise ``InputError`` if an option of :func:`tune` is out of range."""
    check_integer("episodes", episodes, least=1)
    check_integer("seed", seed, least=0)
    if target is not None and not (isinstance(target, int | float) and math.isfinite(target)):
        raise InputError(f"target must be a finite number, got {target!r}.")


def tune(
    code: str,
    task: Task,
    *,
    episodes: int = 2000,
    limits: Limits | None = None,
    seed: int = 0,
    target: float | None = None,
) -> str:
    """Return a program with better constants. No model is used: this is not the paper's method.

    CMA-ES moves the ``n`` float literals ``c`` to ``c + s z``, with ``s = |c|`` (1 where ``c`` is
    0) and a first step size of 0.3. A round runs ``4 + floor(3 ln n)`` samples on the same 4 newly
    drawn training seeds. After every 5th round and the last, the mean is scored on all training
    seeds. After 8 such checks without a gain, it starts afresh. If all samples of a first round
    tie, it does so at once, with twice the step size (2.4 at most). Integers and comments stay.

    For :func:`template`, four short episodes of random actions measure the inputs first. A weight
    whose input is below 1/32 or above 32 in size gets the inverse of that size as its ``s``.

    Args:
        code: Source text that defines ``act(obs, memory)``.
        task: The environment and the score. Its test seeds are not used.
        episodes: The most episodes to run, the checks included.
        limits: The resource limits of one evaluation. All variants share one process.
        seed: The random seed for the samples and for each round's training seeds.
        target: Stop at this score on all training seeds. A sample that reaches it in its round is
            checked at once.

    Returns:
        The best program that was checked, which may be ``code`` itself. With no float literal, or
        too few episodes for a round, that comes with a warning.

    Raises:
        ValueError: If ``code`` itself fails, or the sandbox cannot start.

    Example:
        >>> task = Task("CartPole-v1", train_seeds=range(4), max_steps=60)
        >>> code = "def act(obs, memory): return int(0.0 * obs[2] + 0.0 * obs[3] > 0)"
        >>> tune(code, task, target=60, limits=Limits(isolation="process")) == code
        False
    """
    check_program(code, task)
    check_budget(episodes, seed, target)
    with contextlib.closing(Player(task, check_limits(limits))) as player:
        score, _ = first_score(code, player, task)
        if cause := obstacle(code, task, episodes):
            warnings.warn(f"{cause} The program is returned unchanged.", stacklevel=2)
            return code
        start = Standing(code, score, len(task.train_seeds))
        tuner = Tuner(start, task, lambda *job: [one.score for one in player.score(*job)], seed)
        for _ in tuner.rounds(episodes, target):
            pass
    return tuner.best.code
