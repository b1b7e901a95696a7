"""A program to start from when there is none: linear, with all weights zero."""

import contextlib
import copy
import math
from typing import Any

import numpy as np

from thalweg.errors import InputError
from thalweg.policy._evaluate import check_task
from thalweg.policy._task import Task, gymnasium

_MOST_WEIGHTS = 4096
_PROBE_EPISODES, _PROBE_STEPS = 4, 200
# CMA-ES soon learns for itself the scale of an input whose size is within this factor of 1.
_ORDINARY = 32


def template(task: Task) -> str:
    """Return a linear policy whose weights are all zero, for :func:`tune`.

    A Discrete action is the output with the greatest value, and a Box action is the outputs
    themselves. A Discrete observation is one-hot, and the parts of a Tuple or Dict are joined.

    Raises:
        ValueError: For other spaces, and above 4,096 weights, as for an image.

    Example:
        >>> print(template(Task("CartPole-v1")), end="")
        import numpy as np
        <BLANKLINE>
        WEIGHTS = np.array([
            [0.0, 0.0, 0.0, 0.0],
            [0.0, 0.0, 0.0, 0.0],
        ])
        BIAS = np.array([0.0, 0.0])
        <BLANKLINE>
        <BLANKLINE>
        def act(obs, memory):
            outputs = WEIGHTS.dot(obs) + BIAS
            return int(outputs.argmax())
    """
    check_task(task)
    parts = _features(task.observation_space, "obs")
    outputs, action = _action(task.action_space)
    inputs = sum(size for size, _ in parts)
    if inputs * outputs > _MOST_WEIGHTS:
        raise _refusal(f"{task.name} would need {inputs * outputs:,} weights")
    joined = ", ".join(expression for _, expression in parts)
    features = joined if len(parts) == 1 else f"np.concatenate([{joined}])"
    rows = f"    {[0.0] * inputs},\n" * outputs
    return (
        f"import numpy as np\n\nWEIGHTS = np.array([\n{rows}])\n"
        f"BIAS = np.array({[0.0] * outputs})\n\n\n"
        f"def act(obs, memory):\n    outputs = WEIGHTS.dot({features}) + BIAS\n"
        f"    return {action}\n"
    )


def template_scales(code: str, task: Task) -> np.ndarray | None:
    """Return a natural size for each constant of :func:`template`, or None for another program.

    A weight's is 1, unless its input is very small or very large under random actions. Then it is
    the power of two nearest to the inverse of that input's root mean square.
    """
    try:
        if code != template(task):
            return None
    except InputError:
        return None
    space, rows = copy.deepcopy(task.action_space), []
    space.seed(0)
    for seed in task.train_seeds[:_PROBE_EPISODES]:
        with contextlib.closing(task.make()) as env:
            rows.append(_magnitudes(task.observation_space, env.reset(seed=seed)[0]))
            for _ in range(min(task.max_steps or _PROBE_STEPS, _PROBE_STEPS)):
                observation, _, terminated, truncated, _ = env.step(space.sample())
                rows.append(_magnitudes(task.observation_space, observation))
                if terminated or truncated:
                    break
    sizes = np.sqrt(np.mean(np.square(rows), axis=0))
    powers = np.log2(np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1.0))
    scales = np.where(np.abs(powers) > math.log2(_ORDINARY), 2.0 ** -powers.round(), 1.0)
    outputs, _ = _action(task.action_space)
    return np.concatenate([np.tile(scales, outputs), np.ones(outputs)])


def _magnitudes(space: Any, value: Any) -> np.ndarray:
    """Return an observation in the order of :func:`_features`, with ones for a one-hot part."""
    spaces = gymnasium().spaces
    if isinstance(space, spaces.Discrete):
        return np.ones(space.n)
    if isinstance(space, spaces.Tuple | spaces.Dict):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return np.concatenate([_magnitudes(part, value[key]) for key, part in parts])
    return np.array(value, float).ravel()


def _features(space: Any, name: str) -> list[tuple[int, str]]:
    """Return the length and the expression of each part of the observation."""
    spaces = gymnasium().spaces
    if isinstance(space, spaces.Discrete):
        return [(int(space.n), f"np.arange({space.start}, {space.start + space.n}) == {name}")]
    if isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        return [(math.prod(space.shape), name if len(space.shape) == 1 else f"np.ravel({name})")]
    if isinstance(space, spaces.Tuple | spaces.Dict):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [found for key, part in parts for found in _features(part, f"{name}[{key!r}]")]
    raise _refusal(f"it cannot take a {type(space).__name__} observation")


def _action(space: Any) -> tuple[int, str]:
    spaces = gymnasium().spaces
    if isinstance(space, spaces.Discrete):
        return int(space.n), "int(outputs.argmax())" + (f" + {space.start}" if space.start else "")
    shaped = "outputs" if len(space.shape or ()) == 1 else f"outputs.reshape({space.shape})"
    if isinstance(space, spaces.Box):
        return math.prod(space.shape), shaped if space.dtype.kind == "f" else f"{shaped}.round()"
    if isinstance(space, spaces.MultiBinary):
        return math.prod(space.shape), f"{shaped} > 0"
    if isinstance(space, spaces.MultiDiscrete) and len(space.shape) == 1:
        cuts, starts = space.nvec.cumsum()[:-1].tolist(), space.start.tolist()
        chosen = f"np.array([part.argmax() for part in np.split(outputs, {cuts})])"
        return int(space.nvec.sum()), f"{chosen} + {starts}" if any(starts) else chosen
    raise _refusal(f"it cannot return a {type(space).__name__} action")


def _refusal(cause: str) -> InputError:
    return InputError(
        f"A linear policy does not fit: {cause}. Write a program to start from (--start FILE), or "
        "let a model write one (--provider)."
    )
