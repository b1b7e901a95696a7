"""LunarLander as the paper's authors run, score and draw it."""

from collections.abc import Iterable, Sequence
from typing import Any

from thalweg.policy._pictures import captioned, facts, overlay
from thalweg.policy._replay import frames
from thalweg.policy._task import Episode, Task, make_registered

NAME, STEPS = "LunarLander-v3", 201
TRAIN_SEEDS = (
    6, 9, 17, 29, 57, 44, 18, 69, 26, 68, 65, 23, 51, 93, 16, 87, 92, 90, 22, 73, 60, 10, 19, 97,
    11, 14, 99, 98, 8, 28, 43, 56, 89, 15, 74,
)  # fmt: skip
# Run folders identify their task by its description and start program, so neither may change.
_DESCRIPTION = f"""\
Land on the pad between the two flags, at (0, 0), upright and gently, and come to rest within \
{STEPS} steps. Fire the engines in as few steps as you can.
obs = x, y, vx, vy, angle, angular velocity, and for each of the two legs 1 if it touches the \
ground, else 0. x grows to the right, y upwards, and the angle anticlockwise.
Actions: 0 does nothing; 1 pushes left and turns anticlockwise; 2 fires the main engine; 3 pushes \
right and turns clockwise.
A crash costs 100 and coming to rest earns 100. A return of 200 counts as a success."""
# The control law and the constants of Gymnasium's own heuristic, from which the paper starts.
_START = """\
def act(obs, memory):
    x, y, vx, vy, angle, spin, one_leg, other_leg = obs
    # Lean towards the pad, and stay higher the further away it is.
    lean = min(max(0.5 * x + 1.0 * vx, -0.4), 0.4)
    turn = 0.5 * (lean - angle) - 1.0 * spin
    lift = 0.5 * (0.55 * abs(x) - y) - 0.5 * vy
    if one_leg or other_leg:
        turn, lift = 0, -0.5 * vy
    if lift > max(abs(turn), 0.05):
        return 2
    if turn < -0.05:
        return 3
    return 1 if turn > 0.05 else 0
"""


def lunar_lander(
    *, train_seeds: Iterable[int] = TRAIN_SEEDS, test_seeds: Iterable[int] = range(100, 150)
) -> Task:
    """Return the paper's LunarLander-v3: one unscored idle step, then at most 201.

    The score is ``NWS = 0.6 mean(R) / 200 + 0.2 (1 - min(mean(F) / 100, 1)) + 0.2 share(R >= 200)``
    for the returns ``R`` and the steps ``F`` with an engine on. The picture overlays every 10th
    frame. The seeds are the authors', and the task's ``start`` is Gymnasium's heuristic.

    Example:
        >>> len(lunar_lander().train_seeds)
        35
    """
    return Task(
        _make, description=_DESCRIPTION, train_seeds=train_seeds, test_seeds=test_seeds,
        max_steps=STEPS, score=weighted_score, evidence=trajectory, start=_START,
    )  # fmt: skip


def _make(render_mode: str | None = None) -> Any:
    env = make_registered(NAME, render_mode=render_mode)
    from thalweg.policy._wrappers import IdleFirst

    return IdleFirst(env)


def weighted_score(episodes: Sequence[Episode]) -> float:
    """Return the paper's normalised weighted score (NWS)."""
    returns = [episode.total for episode in episodes]
    fuel = sum(action != 0 for episode in episodes for action in episode.actions) / len(episodes)
    successes = sum(total >= 200 for total in returns) / len(episodes)
    return 0.6 * sum(returns) / len(returns) / 200 + 0.2 * (1 - min(fuel / 100, 1) + successes)


def trajectory(env: Any, episode: Episode) -> bytes:
    """Return every 10th frame and the last on one canvas."""
    length = len(episode.actions)
    shots = list(frames(env, episode, {*range(0, length, 10), length}))
    key = "Every 10th frame overlaid; later ones are more opaque."
    return captioned(overlay(shots), facts(episode), key)
