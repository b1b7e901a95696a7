"""Scoring programs: the environments step here in lockstep, and the policy runs in a subprocess."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thalweg.errors import InputError
from thalweg.policy._sandbox import Limits, check_limits
from thalweg.policy._spaces import InvalidActionError, action_reader, pack
from thalweg.policy._task import Episode, Task, check_seeds
from thalweg.policy._worker import LostError, Worker

# The maximum number of environments that are open at once.
_WIDTH = 128


@dataclass(frozen=True)
class Evaluation:
    """The result of running a program on some seeds.

    Attributes:
        status: ``"ok"``, ``"error"``, ``"timeout"``, ``"memory"`` or ``"invalid_action"``.
        score: The task's score; None unless the status is ``"ok"``.
        error: What went wrong; None if nothing did.
        episodes: One for each seed, in their order; none unless the status is ``"ok"``.
    """

    status: str
    score: float | None = None
    error: str | None = None
    episodes: tuple[Episode, ...] = field(default=(), repr=False)


@dataclass(slots=True)
class _Run:
    """An episode under way."""

    program: int
    seed: int
    slot: int = 0
    env: Any = None
    observation: Any = None
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False

    def fault(self, status: str, message: object) -> Evaluation:
        where = f"at step {len(self.actions) + 1} of seed {self.seed}"
        return Evaluation(status, error=f"{message}, {where}")


class Player:
    """Scores programs in one child process, which is replaced when a program crashes it."""

    def __init__(self, task: Task, limits: Limits) -> None:
        self._task, self._limits = task, limits
        self._read = action_reader(task.action_space)
        self._worker: Worker | None = None
        self._together = True

    def close(self) -> None:
        """Terminate the child process."""
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def score(self, programs: Sequence[str], seeds: Sequence[int]) -> list[Evaluation]:
        """Run every program on every seed."""
        if self._together or len(programs) == 1:
            try:
                return self._play(programs, seeds)
            except LostError as lost:
                self.close()
                if len(programs) == 1:
                    return [Evaluation(lost.status, error=str(lost))]
        alone = [self.score([program], seeds)[0] for program in programs]
        # If none fails alone, they exceeded the limits together, so run programs singly from now
        # on.
        self._together &= any(one.status != "ok" for one in alone)
        return alone

    def _play(self, programs: Sequence[str], seeds: Sequence[int]) -> list[Evaluation]:
        worker = self._worker = self._worker or Worker(self._limits)
        worker.left = self._limits.seconds
        runs = [[_Run(program, seed) for seed in seeds] for program in range(len(programs))]
        waiting = [run for own in runs for run in own]
        failed: dict[int, Evaluation] = {}
        for first in range(0, len(waiting), _WIDTH):
            batch = [run for run in waiting[first : first + _WIDTH] if run.program not in failed]
            with contextlib.ExitStack() as stack:
                self._open(batch, stack)
                self._step_all(worker, [programs[run.program] for run in batch], batch, failed)
        return [failed.get(program) or self._judge(own) for program, own in enumerate(runs)]

    def _open(self, batch: list[_Run], stack: contextlib.ExitStack) -> None:
        # Always make new environments, since some carry state over a reset.
        for slot, run in enumerate(batch):
            run.slot, run.env = slot, self._task.make()
            stack.callback(run.env.close)
            if slot and run.env.unwrapped is batch[0].env.unwrapped:
                raise InputError("env must make a new environment at each call, not return one.")
            run.observation, _ = run.env.reset(seed=run.seed)

    def _step_all(
        self, worker: Worker, sources: list[str], live: list[_Run], failed: dict[int, Evaluation]
    ) -> None:
        read, steps = self._read, 0
        while live and steps != self._task.max_steps:
            slots, observations = [run.slot for run in live], [run.observation for run in live]
            try:
                values, errors = worker.exchange(
                    None if steps else sources, slots, pack(observations)
                )
            except LostError as lost:
                raise LostError(lost.status, f"{lost}, at step {steps + 1}") from None
            for position, message in errors.items():
                failed.setdefault(live[position].program, live[position].fault("error", message))
            going = []
            for run, value in zip(live, values, strict=True):
                if run.program in failed:
                    continue
                try:
                    action = read(value)
                except InvalidActionError as error:
                    failed[run.program] = run.fault("invalid_action", error)
                    continue
                # A copy, since an environment may change its argument.
                run.actions.append(action.copy() if type(action) is np.ndarray else action)
                run.observation, reward, run.terminated, truncated, _ = run.env.step(action)
                run.rewards.append(float(reward))
                if not (run.terminated or truncated):
                    going.append(run)
            live = [run for run in going if run.program not in failed] if failed else going
            steps += 1

    def _judge(self, runs: list[_Run]) -> Evaluation:
        episodes = tuple(Episode(r.seed, r.actions, r.rewards, bool(r.terminated)) for r in runs)
        for episode in episodes:
            if not math.isfinite(episode.total):
                message = f"the return of seed {episode.seed} is {episode.total}"
                return Evaluation("error", error=message)
        if not math.isfinite(score := float(self._task.score(episodes))):
            return Evaluation("error", error=f"the score is {score}")
        return Evaluation("ok", score, episodes=episodes)


def check_program(code: object, task: object) -> None:
    """Raise ``InputError`` unless ``code`` is a string and ``task`` is a :class:`Task`."""
    if not isinstance(code, str):
        raise InputError(f"A program is source text that defines act(obs, memory), got {code!r}.")
    check_task(task)


def check_task(task: object) -> None:
    """Raise ``InputError`` unless ``task`` is a :class:`Task`."""
    if not isinstance(task, Task):
        raise InputError(f"task must be a Task, such as Task('CartPole-v1'), got {task!r}.")


def evaluate(
    code: str, task: Task, *, seeds: Iterable[int] | None = None, limits: Limits | None = None
) -> Evaluation:
    """Run a program in a separate process, for one episode per seed.

    The program gets observations and returns numbers, and never holds the environment or the
    reward. Each episode has its own globals and ``memory``. A Box action is clipped. The global
    generators of ``random`` and ``numpy.random`` are seeded, and the episodes share them.

    Args:
        code: Source text that defines ``act(obs, memory)``.
        task: The environment and the score.
        seeds: By default the task's training seeds.
        limits: By default 30 seconds and 1,024 MB, in the sandbox.

    Raises:
        ValueError: If the sandbox cannot start. An exception of the environment or of the score
            function is raised as it is; the program's own are in the result.

    Example:
        >>> code = "def act(obs, memory): return int(obs[2] + obs[3] > 0)"
        >>> task = Task("CartPole-v1", train_seeds=[0, 1], max_steps=50)
        >>> evaluate(code, task, limits=Limits(isolation="process"))
        Evaluation(status='ok', score=50.0, error=None)
    """
    check_program(code, task)
    chosen = task.train_seeds if seeds is None else check_seeds("seeds", seeds)
    with contextlib.closing(Player(task, check_limits(limits))) as player:
        return player.score([code], chosen)[0]


def check_start(limits: Limits) -> None:
    """Raise if no child process can start, before money is spent or a file is written."""
    with contextlib.closing(Worker(limits)) as worker:
        worker.await_start()
