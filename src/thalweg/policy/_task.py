"""An environment, its seeds and its score."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from thalweg._checks import check_integer, import_extra
from thalweg.errors import InputError, MissingExtraError

LOG = logging.getLogger("thalweg.policy")


def gymnasium() -> ModuleType:
    """Import Gymnasium, or say how to install it."""
    return import_extra("gymnasium", extra="policy", purpose="Searching for a policy")


@dataclass(frozen=True)
class Episode:
    """One run of a policy.

    Attributes:
        seed: What the environment was reset with.
        actions: The actions that the environment received, after clipping.
        rewards: One for each action.
        terminated: Whether the environment ended it, in success or in failure. If not, it was
            truncated at a limit of steps.
    """

    seed: int
    actions: list[Any] = field(repr=False)
    rewards: list[float] = field(repr=False)
    terminated: bool

    @property
    def total(self) -> float:
        """The return: the sum of the rewards."""
        return float(sum(self.rewards))


def mean_return(episodes: Sequence[Episode]) -> float:
    """Return the default score."""
    return sum(episode.total for episode in episodes) / len(episodes)


def check_seeds(name: str, seeds: Iterable[int]) -> tuple[int, ...]:
    """Return one or more seeds as plain integers."""
    listed = tuple(seeds) if isinstance(seeds, Iterable) else ()
    if not listed:
        raise InputError(f"{name} must hold one or more seeds, such as range(8), got {seeds!r}.")
    for seed in listed:
        check_integer(f"Each of {name}", seed, least=0)
    return tuple(map(int, listed))


class Task:
    """A control task: an environment, its training and test seeds, and its score.

    Args:
        env: A Gymnasium id, or a function that returns a new environment. The function is called
            without arguments, and for pictures with ``render_mode="rgb_array"`` if it accepts that.
        description: What the model is told: the goal, and what the numbers mean. Without one it
            gets the docstring of the environment's class.
        train_seeds: The seeds of the episodes on which programs are selected.
        test_seeds: The seeds of held-out episodes. The search does not see them, but the final
            result falls back to the start program if the best does not beat it on them.
        max_steps: The number of steps after which an episode is truncated. For an id, it replaces
            the registered limit.
        score: Maps all episodes to one number, where higher is better; by default the mean return.
        evidence: ``evidence(env, episode)`` returns a picture as PNG bytes. ``env`` is new, and
            reset with the episode's seed. By default, frames of a replay.
        name: The task's name in reports; by default the environment's id.
        start: A program that comes with the task, to begin from.

    Raises:
        ValueError: If the id is unknown, or a seed is in both sets.
        ImportError: If Gymnasium, or a package that the environment needs, is missing.

    Example:
        >>> Task("CartPole-v1", train_seeds=range(4)).action_space
        Discrete(2)
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        description: str = "",
        train_seeds: Iterable[int] = range(32),
        test_seeds: Iterable[int] = range(10000, 10100),
        max_steps: int | None = None,
        score: Callable[[Sequence[Episode]], float] | None = None,
        evidence: Callable[[Any, Episode], bytes] | None = None,
        name: str | None = None,
        start: str | None = None,
    ) -> None:
        if not isinstance(env, str) and not callable(env):
            raise InputError(f"env must be an id, or a function that makes one, got {env!r}.")
        if not isinstance(description, str):
            raise InputError(f"description must be text, got {description!r}.")
        for option, function in (("score", score), ("evidence", evidence)):
            if function is not None and not callable(function):
                raise InputError(f"{option} must be a function, got {function!r}.")
        if max_steps is not None:
            check_integer("max_steps", max_steps, least=1)
        self.train_seeds = check_seeds("train_seeds", train_seeds)
        self.test_seeds = check_seeds("test_seeds", test_seeds)
        if shared := sorted(set(self.train_seeds) & set(self.test_seeds)):
            raise InputError(
                f"train_seeds and test_seeds overlap, first at {shared[0]}, so the test score "
                "would not be held out. Give them different seeds."
            )
        self.env, self.description, self.start = env, description, start
        self.max_steps = None if max_steps is None else int(max_steps)
        self.score, self.evidence = score or mean_return, evidence
        with contextlib.closing(self.make()) as sample:
            self.observation_space = sample.observation_space
            self.action_space = sample.action_space
            self._renders = "rgb_array" in sample.metadata.get("render_modes", ())
            self._manual = inspect.cleandoc(type(sample.unwrapped).__doc__ or "")
            spec = sample.unwrapped.spec
            self.name: str = name or getattr(spec, "id", type(sample.unwrapped).__name__)

    def make(self, *, render: bool = False) -> Any:
        """Return a new environment; with ``render``, one that draws frames if it can."""
        options = {"render_mode": "rgb_array"} if render and self._renders else {}
        if isinstance(self.env, str):
            return make_registered(self.env, max_episode_steps=self.max_steps, **options)
        try:
            inspect.signature(self.env).bind(**options)
        except TypeError:
            options = {}
        return self.env(**options)


def make_registered(name: str, **options: Any) -> Any:
    """Return the environment of an id."""
    gym = gymnasium()
    try:
        return gym.make(name, disable_env_checker=True, **options)
    except gym.error.DependencyNotInstalled as error:
        raise MissingExtraError(f"{name} needs a package that is missing: {error}") from error
    except (gym.error.Error, ImportError) as error:
        raise InputError(
            f"{name}: Gymnasium cannot make it ({error}). Give an id such as CartPole-v1, or "
            "module:Name-v0 for one that a module on PYTHONPATH registers."
        ) from error
