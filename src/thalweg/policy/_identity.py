"""Fingerprints of a task, to detect that a run folder belongs to another task."""

import contextlib
import copy
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from thalweg.policy._spaces import InvalidActionError, action_reader, plain, to_json
from thalweg.policy._task import Episode, Task

_STEPS = 8


def describe(task: Task) -> dict[str, Any]:
    """Return what can be said of a task without running it."""
    return {
        "environment": task.name,
        "description": task.description,
        "train_seeds": list(task.train_seeds),
        "test_seeds": list(task.test_seeds),
        "max_steps": task.max_steps,
        "score": getattr(task.score, "__name__", ""),
    }


def take_probe(task: Task) -> dict[str, Any] | None:
    """Return a few random actions and the task's response to them; None if that is random.

    A function's name says nothing of its body, so only this shows a changed environment or score.
    """
    space = copy.deepcopy(task.action_space)
    space.seed(0)
    actions = json.loads(to_json([plain(space.sample()) for _ in range(_STEPS)]))
    once, again = _response(task, actions), _response(task, actions)
    # Require exact equality, or slight noise could pass now and prevent resuming later.
    return {"actions": actions, "response": once} if once and once == again else None


def passes_probe(task: Task, probe: dict[str, Any] | None) -> bool:
    """Whether a task answers as the one that was probed, up to rounding."""
    if probe is None:
        return True
    then, now = probe["response"], _response(task, probe["actions"])
    return len(then) == len(now) and np.allclose(then, now, rtol=1e-3, atol=1e-6)


def _response(task: Task, values: list[Any]) -> list[float]:
    try:
        actions = list(map(action_reader(task.action_space), values))
    except InvalidActionError:
        return []
    episodes, seen = [], 0.0
    for seed in task.train_seeds:
        with contextlib.closing(task.make()) as env:
            (observation, _), terminated, rewards = env.reset(seed=seed), False, []
            for action in actions[: task.max_steps]:
                observation, reward, terminated, truncated, _ = env.step(action)
                rewards.append(float(reward))
                if terminated or truncated:
                    break
            seen += sum(_sizes(plain(observation)))
        episodes.append(Episode(seed, actions[: len(rewards)], rewards, bool(terminated)))
    found = [seen, sum(episode.total for episode in episodes)]
    # A score need not be defined for episodes this short.
    with contextlib.suppress(Exception):
        found.append(float(task.score(episodes)))
    return [number for number in found if math.isfinite(number)]


def _sizes(observation: Any) -> Iterator[float]:
    if isinstance(observation, dict | tuple | list):
        for part in observation.values() if isinstance(observation, dict) else observation:
            yield from _sizes(part)
    elif (array := np.asarray(observation)).dtype.kind in "biuf":
        yield float(np.abs(array.astype(float)).sum())
