"""CarRacing as the paper's authors run, score and draw it."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from thalweg.policy._pictures import captioned, facts
from thalweg.policy._replay import retrace
from thalweg.policy._task import Episode, Task, make_registered

NAME, STEPS = "CarRacing-v3", 1200
# Run folders identify their task by its description and start program, so neither may change.
_DESCRIPTION = f"""\
Drive one lap, over as many of the track's tiles as you can within {STEPS} steps (50 a second).
obs["image"] is a 96 x 96 x 3 uint8 view from above that turns with the car. The car is red, \
points up, and sits at column 48, rows 67 to 77. The road is grey (about 102, 102, 102), the grass \
green, and sharp bends have red and white kerbs. Rows from 84 on are a dashboard. The view zooms \
in during the first 50 steps. obs["speed"] is the car's true speed, up to about 100.
Return [steer, gas, brake]: steer from -1 (left) to 1 (right), gas and brake from 0 to 1. The car \
has rear-wheel drive, and spins if it gets much gas in a bend."""
_START = """\
import numpy as np


def act(obs, memory):
    ahead = obs["image"][52:66].astype(int)
    road = (abs(ahead[..., 0] - ahead[..., 1]) < 15) & (ahead[..., 1] < 130)
    columns = np.nonzero(road)[1]
    # Out of sight of the road, keep turning towards where it was.
    if columns.size:
        memory["offset"] = (columns.mean() - 47) / 48
    steer = 1.5 * memory.get("offset", 0)
    wanted = 35.0 * (1 - 0.5 * min(abs(steer), 1))
    gas = 0.3 if obs["speed"] < wanted else 0
    brake = 0.3 if obs["speed"] > wanted + 10.0 else 0
    return [steer, gas, brake]
"""
_SIDE, _MARGIN, _EVERY, _SHARPER = 640, 25.0, 40, 2
# What the camera shows above its dashboard, in the car's own axes: x to its right, y ahead.
_VIEW = np.array([(-30.9, -6.2), (30.9, -6.2), (30.9, 37.0), (-30.9, 37.0)])
_ARROW = np.array([(0.0, 5.0), (-2.2, -2.0), (2.2, -2.0)])


def car_racing(
    *, train_seeds: Iterable[int] = range(4), test_seeds: Iterable[int] = range(10, 20)
) -> Task:
    """Return the paper's CarRacing-v3: at most 1,200 steps, with the true speed beside the pixels.

    ``obs`` is ``{"image": ..., "speed": ...}``. An episode's return is the percentage of the
    track's tiles that it visited, and the score is their mean. The picture is a map with the path,
    the headings and the camera's view. The task's ``start`` is a simple follower of the road.
    """
    return Task(
        _make, description=_DESCRIPTION, train_seeds=train_seeds, test_seeds=test_seeds,
        max_steps=STEPS, evidence=track_map, start=_START,
    )  # fmt: skip


def _make(render_mode: str | None = None) -> Any:
    env = make_registered(NAME, render_mode=render_mode, max_episode_steps=STEPS)
    from thalweg.policy._wrappers import SpeedAndCoverage

    return SpeedAndCoverage(env)


def track_map(env: Any, episode: Episode) -> bytes:
    """Return the track from above, with the path, and the heading and view every 40 steps."""
    race = env.unwrapped
    # The map needs no pixels, and they take nearly all of a step's time.
    race._render = lambda mode: None
    poses = np.array(
        [(*race.car.hull.position, race.car.hull.angle) for _ in retrace(env, episode)]
    )
    points = np.vstack([poses[:, :2], *(corners for corners, _ in race.road_poly)])
    low, high = points.min(axis=0) - _MARGIN, points.max(axis=0) + _MARGIN
    scale = _SHARPER * _SIDE / (high - low).max()
    image = Image.new("RGB", tuple(np.ceil((high - low) * scale).astype(int)), (200, 230, 200))
    draw = ImageDraw.Draw(image, "RGBA")

    def pixels(places: Any) -> list[float]:
        return ((np.asarray(places) - (low[0], high[1])) * (scale, -scale)).ravel().tolist()

    def placed(shape: np.ndarray, pose: np.ndarray) -> list[float]:
        cos, sin = math.cos(pose[2]), math.sin(pose[2])
        return pixels(shape @ np.array([(cos, sin), (-sin, cos)]) + pose[:2])

    for corners, colour in race.road_poly:
        draw.polygon(pixels(corners), tuple(map(int, colour)))
    marked = [*poses[:-1:_EVERY], poses[-1]]
    for pose in marked:
        draw.polygon(placed(_VIEW, pose), (110, 0, 220, 22))
    draw.line(pixels(poses[:, :2]), (255, 215, 0), 2 * _SHARPER)
    for number, pose in enumerate(marked, 1):
        colour = "blue" if number == 1 else "black" if number == len(marked) else (235, 95, 0)
        draw.polygon(placed(_ARROW, pose), colour, "white")
    key = (
        f"Grey: track. Yellow: path. Arrows: heading every {_EVERY} steps (blue first, black "
        "last). Violet: what the camera saw there."
    )
    return captioned(image.reduce(_SHARPER), facts(episode, "{:.1f}% of the track"), key)
