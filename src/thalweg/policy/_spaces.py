"""Converting observations to plain types for a policy, and validating the actions it returns."""

import contextlib
import functools
import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from thalweg.errors import InputError
from thalweg.policy._task import gymnasium

Reader = Callable[[Any], Any]
_SCALARS: tuple[type, ...] = (bool, int, float, str, bytes)


class InvalidActionError(Exception):
    """A policy returned a value that is not in the action space."""

    def __init__(self, value: Any, wanted: str) -> None:
        super().__init__(f"act returned {reprlib.repr(value):.200} in place of {wanted:.300}")


def to_json(actions: Any) -> str:
    """Return actions as text that their reader takes back exactly."""
    return json.dumps(actions, default=lambda value: value.tolist())


def pack(observations: list[Any]) -> Any:
    """Return observations in types that a process with numpy alone can unpickle, and quickly."""
    first = observations[0]
    if type(first) is np.ndarray and first.ndim:
        with contextlib.suppress(ValueError):
            return np.array(observations)
    return plain(observations)


def plain(value: Any) -> Any:
    """Return a value without classes of other packages. A graph becomes a dict of its parts."""
    if type(value).__module__ == "numpy" or value is None:
        return value
    if hasattr(value, "_asdict"):
        value = {key: part for key, part in value._asdict().items() if part is not None}
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    for kind in (tuple, list):
        if isinstance(value, kind):
            return kind(map(plain, value))
    for scalar in _SCALARS:
        if isinstance(value, scalar):
            return scalar(value)
    if hasattr(value, "__array__"):
        return np.asarray(value)
    raise InputError(
        f"The environment uses a {type(value).__name__}, which a policy cannot import. Wrap it so "
        "that observations and actions are numbers, text, arrays, tuples and dicts."
    )


def action_reader(space: Any) -> Reader:
    """Return the function from JSON's values to an action; it raises ``InvalidActionError``."""
    spaces = gymnasium().spaces
    if isinstance(space, spaces.Discrete):
        return _discrete(int(space.start), int(space.start + space.n))
    if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        return functools.partial(_array, space, isinstance(space, spaces.Box))
    if isinstance(space, spaces.Dict):
        return functools.partial(_keyed, {key: action_reader(part) for key, part in space.items()})
    if isinstance(space, spaces.Tuple):
        return functools.partial(_ordered, [action_reader(part) for part in space])
    if isinstance(space, spaces.OneOf):
        return functools.partial(_one_of, [action_reader(part) for part in space.spaces])
    if isinstance(space, spaces.Sequence):
        return functools.partial(_repeated, action_reader(space.feature_space), space.stack)
    return functools.partial(_other, space)


def _discrete(low: int, high: int) -> Reader:
    def read(value: Any) -> int:
        if type(value) is int and low <= value < high:
            return value
        if type(value) in (bool, float) and low <= value < high and value == int(value):
            return int(value)
        raise InvalidActionError(value, f"a whole number from {low} to {high - 1}")

    return read


def _array(space: Any, clipped: bool, value: Any) -> np.ndarray:
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind in "biuf" and array.shape == space.shape and np.isfinite(array).all():
        if clipped:
            array = np.minimum(np.maximum(array, space.low), space.high)
        with np.errstate(over="ignore", invalid="ignore"):
            action = np.array(array, space.dtype)
        exact = np.isfinite(action) if action.dtype.kind == "f" else action == array
        if exact.all() and (clipped or space.contains(action)):
            return action
    raise InvalidActionError(value, f"finite numbers of shape {space.shape} in {space}")


def _keyed(readers: dict[Any, Reader], value: Any) -> dict[Any, Any]:
    if not isinstance(value, dict) or value.keys() != set(map(str, readers)):
        raise InvalidActionError(value, f"a dict with the keys {list(readers)}")
    return {key: read(value[str(key)]) for key, read in readers.items()}


def _ordered(readers: list[Reader], value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list) or len(value) != len(readers):
        raise InvalidActionError(value, f"a tuple of {len(readers)} parts")
    return tuple(read(part) for read, part in zip(readers, value, strict=True))


def _one_of(readers: list[Reader], value: Any) -> tuple[int, Any]:
    index, part = _ordered([_discrete(0, len(readers)), lambda part: part], value)
    return index, readers[index](part)


def _repeated(read: Reader, stacked: bool, value: Any) -> Any:
    if not isinstance(value, list):
        raise InvalidActionError(value, "a sequence")
    parts = tuple(map(read, value))
    return np.array(parts) if stacked else parts


def _graph(space: Any, value: dict[str, Any]) -> Any:
    nodes = _repeated(action_reader(space.node_space), True, value["nodes"])
    if "edges" not in value:
        return gymnasium().spaces.GraphInstance(nodes, None, None)
    edges = _repeated(action_reader(space.edge_space), True, value["edges"])
    return gymnasium().spaces.GraphInstance(nodes, edges, np.array(value["edge_links"]))


def _other(space: Any, value: Any) -> Any:
    # A space's own methods were not written for wrong input, and may raise anything.
    with contextlib.suppress(Exception):
        graph = isinstance(space, gymnasium().spaces.Graph)
        action = _graph(space, value) if graph else space.from_jsonable([value])[0]
        if space.contains(action):
            return action
    raise InvalidActionError(value, f"a member of {space}")
