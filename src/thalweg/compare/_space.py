"""Search spaces: the settings to try, and descriptions of them that can be saved to disk."""

import functools
import inspect
import itertools
import json
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import qmc

from thalweg.errors import InputError

_SOBOL_BITS = 30
_QUANTILES = (0.001, 0.1, 0.3, 0.5, 0.7, 0.9, 0.999)
# Choices and discrete distributions repeat themselves, so more points are drawn than are used.
_DRAWS_A_TRIAL = 64
_ANONYMOUS = re.compile(r" at 0x[0-9a-fA-F]+|<lambda>")


def check_space(space: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a space whose entries are all non-empty lists or working distributions."""
    if space is None:
        return {}
    if not isinstance(space, Mapping) or not all(isinstance(name, str) for name in space):
        raise InputError(f"space must map names to choices or distributions, got {space!r}.")
    return {name: _check_entry(name, entry) for name, entry in space.items()}


def _check_entry(name: str, entry: Any) -> Any:
    if hasattr(entry, "ppf"):
        try:
            usable = all(math.isfinite(_pick(entry, share)) for share in _QUANTILES)
        except (TypeError, ValueError, OverflowError):
            usable = False
        if not usable:
            raise InputError(
                f"The distribution of {name!r} has no finite quantiles. Give it valid "
                "parameters, as in loguniform(1e-4, 1e-1)."
            )
        return entry
    choices = entry.tolist() if isinstance(entry, np.ndarray) else entry
    if not isinstance(choices, Sequence) or isinstance(choices, str | bytes) or not choices:
        raise InputError(
            f"The space of {name!r} must be a non-empty list of choices, or a scipy.stats "
            f"distribution with a ppf, got {entry!r}."
        )
    # Runs are identified by their keys, so of two choices with the same key one would never be
    # tried.
    seen: dict[str, Any] = {}
    for choice in choices:
        first = seen.setdefault(key(choice), choice)
        if first is not choice and not np.array_equal(first == choice, True):
            raise InputError(
                f"Two choices of {name!r} both read {first!r} when printed. Use strings as the "
                "choices, and look the objects up in run."
            )
    return list(choices)


def trial_settings(space: dict[str, Any], trials: int, seed: int) -> list[dict[str, Any]]:
    """Return the whole grid if it has at most ``trials`` points, and else that many Sobol points.

    The points are distinct, and more trials only add to them. A discrete distribution with fewer
    values than that gives each once.

    Example:
        >>> trial_settings({"lr": [0.1, 0.2], "nesterov": [True]}, 8, 0)
        [{'lr': 0.1, 'nesterov': True}, {'lr': 0.2, 'nesterov': True}]
    """
    # By name, so that the order in which a space is written makes no difference.
    names = sorted(space)
    entries = [space[name] for name in names]
    if all(isinstance(e, list) for e in entries) and math.prod(map(len, entries)) <= trials:
        points: Any = itertools.product(*entries)
    else:
        sobol = qmc.Sobol(len(names), bits=_SOBOL_BITS, rng=np.random.default_rng(seed))
        shares = sobol.random_base2(math.ceil(math.log2(trials * _DRAWS_A_TRIAL)))
        # Shift by half a cell, since a probability of exactly 0 has no finite quantile.
        points = (map(_pick, entries, row) for row in shares + 0.5 ** (_SOBOL_BITS + 1))
    found: dict[str, dict[str, Any]] = {}
    for point in points:
        chosen = dict(zip(names, point, strict=True))
        found.setdefault(key(chosen), {name: chosen[name] for name in space})
        if len(found) == trials:
            break
    return list(found.values())


def _pick(entry: Any, share: float) -> Any:
    if isinstance(entry, list):
        return entry[int(share * len(entry))]
    value = float(entry.ppf(share))
    return int(value) if hasattr(entry, "pmf") and value.is_integer() else value


def is_number(value: Any) -> bool:
    """Return whether a setting is a real number that can be ordered and plotted."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and not math.isnan(value)


def at_edge(winner: dict[str, Any], tried: list[dict[str, Any]]) -> list[str]:
    """Return the settings whose best value is at an end of three or more numbers tried."""
    values = {name: {s[name] for s in tried if is_number(s[name])} for name in winner}
    return [
        name
        for name, seen in values.items()
        if len(seen) >= 3 and is_number(winner[name]) and winner[name] in (min(seen), max(seen))
    ]


def describe(value: Any, digits: int = 17) -> Any:
    """Return a setting in JSON's types: a class or function by name, another object by its repr."""
    inner = functools.partial(describe, digits=digits)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else repr(value)
    if isinstance(value, Mapping):
        return {str(name): inner(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    if inspect.isclass(value) or inspect.isfunction(value):
        # Two lambdas, or two closures of one function, have one name.
        if "<" not in value.__qualname__:
            return f"{value.__module__}.{value.__qualname__}"
        return f"{value.__qualname__} at {id(value):#x}"
    return repr(value)


def key(value: Any) -> str:
    """Return a string that identifies a value.

    Floats keep 12 digits, since the last ones differ between machines.
    """
    return json.dumps(describe(value, 12), sort_keys=True)


def describe_space(space: dict[str, Any], arm: str) -> dict[str, Any]:
    """Return what a journal keeps of a space; a distribution is known by its quantiles."""
    described: dict[str, Any] = {}
    for name, entry in space.items():
        if not isinstance(entry, list):
            described[name] = {"quantiles": [_pick(entry, share) for share in _QUANTILES]}
        elif _ANONYMOUS.search(key(entry)):
            raise InputError(
                f"A choice of {name!r} in arm {arm!r} has no name that is the same in another "
                "process, so run_dir cannot save it. Use strings as the choices, and look the "
                "objects up in run."
            )
        else:
            described[name] = describe(entry)
    return described
