"""``policy.py``: a program, and a few lines that play it with Gymnasium alone."""

from typing import Any

from thalweg._plaintext import printable
from thalweg.policy import _car, _lander
from thalweg.policy._source import without_main
from thalweg.policy._task import Task, gymnasium

_MARK = "# thalweg: "
# In a function, so that its names cannot replace the program's own.
_PLAY = """

if __name__ == "__main__":

    def _play():
        import sys

        import gymnasium
        import numpy as np

        mode = "human" if "--watch" in sys.argv else None
        env = gymnasium.make({name!r}, max_episode_steps={steps}, render_mode=mode)
        obs, _ = env.reset(seed={seed})
{prelude}        space, memory, total, done = env.action_space, {{}}, 0, False
        while not done:
{observe}            action = act(obs, memory)
            action = {convert}
            obs, reward, terminated, truncated, _ = env.step(action)
            total, done = total + reward, terminated or truncated
        env.close()
        print("Return:", total)

    _play()
"""
_WITH_SPEED = (
    "            speed = float(np.hypot(*env.unwrapped.car.hull.linearVelocity))\n"
    '            obs = {"image": obs, "speed": speed}\n'
)


def standalone(code: str, task: Task, remarks: list[str]) -> bytes:
    """Return a runnable file of a program, for a Gymnasium id or a built-in task.

    ``remarks`` become comments at its top.
    """
    ready = not isinstance(task.env, str)
    idles = ready and task.name == _lander.NAME
    play = _PLAY.format(
        name=task.name if ready else task.env,
        steps=_lander.STEPS + 1 if idles else task.max_steps,
        seed=task.test_seeds[0],
        prelude="        obs, *_ = env.step(0)  # The task's unscored first step.\n"
        if idles
        else "",
        observe=_WITH_SPEED if ready and task.name == _car.NAME else "",
        convert=_conversion(task.action_space, "action", "space"),
    )
    remarks = [*remarks, "Read it before you run it. To see it play: python policy.py --watch"]
    head = "".join(f"{_MARK}{printable(' '.join(line.split()))}\n" for line in remarks)
    return f"{head}\n{bare(code)}{play}".encode()


def bare(code: str) -> str:
    """Return a program without what :func:`standalone` adds, and without test code of its own."""
    lines = without_main(code).split("\n")
    while lines[0].startswith(_MARK):
        del lines[0]
    return "\n".join(lines).lstrip("\n")


def _conversion(space: Any, value: str, name: str) -> str:
    """Return an expression that does to an action what an evaluation does."""
    spaces = gymnasium().spaces
    if isinstance(space, spaces.Discrete):
        return f"int({value})"
    if isinstance(space, spaces.Box):
        return f"np.clip({value}, {name}.low, {name}.high).astype({name}.dtype)"
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return f"np.asarray({value}, {name}.dtype)"
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keyed = isinstance(space, spaces.Dict)
        parts = "".join(
            (f"{key!r}: " if keyed else "")
            + _conversion(part, f"{value}[{key!r}]", f"{name}[{key!r}]")
            + ", "
            for key, part in (space.items() if keyed else enumerate(space))
        )
        return f"{{{parts}}}" if keyed else f"({parts})"
    return value
