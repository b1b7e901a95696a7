"""Replaying an episode's actions to render it. Nothing is rendered while a program is scored."""

import contextlib
import math
import os
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from thalweg.policy._task import Episode, Task


class NoReplayError(Exception):
    """The environment gives no frames of an episode. The message says why."""


def retrace(env: Any, episode: Episode) -> Iterator[int]:
    """Reset, and yield the number of steps done: 0, and then after each action."""
    env.reset(seed=episode.seed)
    yield 0
    for done, (action, reward) in enumerate(zip(episode.actions, episode.rewards, strict=True), 1):
        _, again, terminated, _, _ = env.step(action)
        ends = episode.terminated and done == len(episode.actions)
        if terminated != ends or not math.isclose(again, reward, rel_tol=1e-6, abs_tol=1e-9):
            raise NoReplayError("the environment does not repeat an episode from its seed")
        yield done


def frames(env: Any, episode: Episode, steps: Collection[int]) -> Iterator[np.ndarray]:
    """Yield the frames after some numbers of steps."""
    if env.render_mode != "rgb_array":
        raise NoReplayError("the environment does not render")
    for done in retrace(env, episode):
        if done in steps:
            try:
                frame = np.array(env.render())
            # A missing display or library has no common kind of error.
            except Exception as error:
                raise NoReplayError(f"rendering failed with {type(error).__name__}") from error
            if frame.ndim != 3 or frame.shape[2] not in (3, 4):
                raise NoReplayError("the environment renders no image")
            yield frame[..., :3].astype(np.uint8, copy=False)


def rendering(task: Task) -> "contextlib.closing[Any]":
    """Return a new environment that draws if it can, to be closed by a ``with`` block."""
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        # Else pygame looks for a screen that is not there, and complains on stderr.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    return contextlib.closing(task.make(render=True))


def evenly(episode: Episode, count: int) -> list[int]:
    """Return up to ``count`` evenly spaced step numbers, from 0 to the episode's length."""
    return sorted(set(np.linspace(0, len(episode.actions), count).round().astype(int).tolist()))
