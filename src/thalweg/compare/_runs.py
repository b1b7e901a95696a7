"""The arms of a comparison, their runs, and the validation of what a run returns."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thalweg.compare._space import check_space
from thalweg.errors import InputError, ThalwegError

Train = Callable[[dict[str, Any], int], Mapping[str, Any]]
_NEEDED, _LISTS = ("validation", "test"), ("curve", "per_example")


@dataclass(frozen=True)
class Arm:
    """One method in a comparison.

    Attributes:
        run: ``run(settings, seed)`` trains once. It returns a mapping with the floats
            ``"validation"`` and ``"test"``, any other floats, and optionally ``"curve"``, a list of
            ``(x, y)``. With ``"per_example"``, the score of each test example, the intervals also
            cover the sampling noise of the test set. All runs must then score the same examples in
            the same order, and ``"test"`` is their mean. It should draw all its randomness from
            ``seed``.
        space: The search space: for each hyperparameter, a list of choices or a ``scipy.stats``
            distribution. An arm without a space is not tuned, and gets empty settings.

    Raises:
        ValueError: If ``run`` is not callable, or the space cannot be searched.
    """

    run: Train
    space: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.run):
            raise InputError(f"run must be a function of settings and a seed, got {self.run!r}.")
        check_space(self.space)


@dataclass(frozen=True)
class Run:
    """One finished run.

    Attributes:
        settings: The hyperparameters that it ran with.
        seed: The seed that it ran with.
        values: Each float that it returned; None for one that was not finite. Empty if it failed.
        curve: The finite points of its curve.
        error: Why it failed, or None.
        seconds: How long it took.
        per_example: The score of each test example, if it returned them.
    """

    settings: dict[str, Any]
    seed: int
    values: dict[str, Any] = field(default_factory=dict)
    curve: list[tuple[float, float]] = field(default_factory=list)
    error: str | None = None
    seconds: float = 0.0
    per_example: list[float] = field(default_factory=list, repr=False)


def attempt(train: Train, settings: dict[str, Any], seed: int) -> dict[str, Any]:
    """Train once in this process, and return the outcome fields of a :class:`Run` in plain types.

    An error is returned as text, since an exception from a worker may not be picklable.
    """
    started = time.perf_counter()
    try:
        outcome = _read(train(dict(settings), seed))
    except Exception as error:
        ours = isinstance(error, ThalwegError)
        outcome = {"error": str(error) if ours else f"{type(error).__name__}: {error}"}
    return outcome | {"seconds": time.perf_counter() - started}


def _read(returned: Any) -> dict[str, Any]:
    if not isinstance(returned, Mapping) or any(name not in returned for name in _NEEDED):
        got = list(returned) if isinstance(returned, Mapping) else type(returned).__name__
        raise InputError(f"run must return a mapping with 'validation' and 'test', got {got}.")
    values = {str(k): _number(k, value) for k, value in returned.items() if k not in _LISTS}
    for name in _NEEDED:
        if not math.isfinite(values[name]):
            raise InputError(f"{name} is {values[name]}, which is not finite.")
    try:
        points = returned.get("curve")
        curve = [(float(x), float(y)) for x, y in (() if points is None else points)]
    except (TypeError, ValueError, RuntimeError):
        raise InputError("run must return 'curve' as a list of (x, y) numbers.") from None
    outcome: dict[str, Any] = {
        "values": {name: v if math.isfinite(v) else None for name, v in values.items()},
        "curve": [point for point in curve if all(map(math.isfinite, point))],
    }
    if (scores := returned.get("per_example")) is not None:
        outcome["per_example"] = _examples(scores, values["test"])
    return outcome


def _examples(given: Any, test: float) -> list[float]:
    try:
        scores = np.array(given.tolist() if hasattr(given, "tolist") else given, np.float64)
    except (TypeError, ValueError, RuntimeError):
        scores = np.empty(0)
    if scores.ndim != 1 or len(scores) < 2 or not np.isfinite(scores).all():
        raise InputError("run must return 'per_example' as a list of two or more finite numbers.")
    # The tolerance allows for a mean that was computed in bf16.
    if abs(scores.mean() - test) > 0.01 * np.abs(scores).mean():
        raise InputError(f"test is {test:g}, but the mean of 'per_example' is {scores.mean():g}.")
    return scores.tolist()


def _number(name: Any, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"run must return {name!r} as one number, got {type(value).__name__}.")
