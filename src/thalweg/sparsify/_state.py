"""Saved states: flat dictionaries of numbers, strings and arrays, which ``numpy.savez`` can write.

The kernels check no bounds, so everything that is loaded is checked here.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from thalweg._checks import check_version
from thalweg.errors import InputError
from thalweg.sparsify._edges import NODE, Edges
from thalweg.sparsify._input import as_array
from thalweg.sparsify._sketch import ABOVE, WIDTH

VERSION = 1


def save_edges(name: str, edges: Edges) -> dict[str, Any]:
    """Return copies of the edges' arrays under a name."""
    return {f"{name}_{field}": array.copy() for field, array in vars(edges).items()}


class SavedState:
    """Reads a state, once it is known to come from an object with the same ``settings``."""

    def __init__(self, state: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise InputError(f"state must be a dictionary, got {type(state).__name__}.")
        self._state, self._n_nodes = state, settings["n_nodes"]
        version = self._value("version").item() if "version" in state else None
        check_version(version, VERSION)
        for name, own in settings.items():
            if (saved := self._value(name).tolist()) != own:
                raise InputError(
                    f"The state has {name}={saved!r}, and this object has {own!r}. "
                    "Load it into one that was made with the same settings."
                )

    def check(self, name: str, sound: object) -> None:
        """Raise ``InputError`` for a damaged entry, unless ``sound`` is true."""
        if not sound:
            raise InputError(f"The state is damaged: {name!r} is missing or is not what was saved.")

    def _value(self, name: str) -> np.ndarray:
        self.check(name, name in self._state)
        return as_array(name, self._state[name])

    def array(self, name: str, kind: type, shape: tuple[int | None, ...], least: float = 0) -> Any:
        """Return a copy of a finite array. None in ``shape`` stands for any length."""
        value = self._value(name)
        self.check(name, value.dtype.kind in ("iuf" if kind is float else "iu"))
        self.check(name, value.ndim == len(shape))
        self.check(
            name, all(want in (None, got) for want, got in zip(shape, value.shape, strict=True))
        )
        self.check(name, np.isfinite(value).all() and (value >= least).all())
        return value.astype(kind, order="C")

    def count(self, name: str) -> int:
        """Return a whole number."""
        return int(self.array(name, np.int64, ()))

    def edges(self, name: str, *, hyper: bool) -> Edges:
        """Return what :func:`save_edges` saved."""
        weights = self.array(f"{name}_weights", float, (None,))
        starts = self.array(f"{name}_starts", np.int64, (len(weights) + 1 if hyper else 0,))
        self.check(f"{name}_weights", weights.all())
        self.check(f"{name}_starts", not hyper or (starts[0] == 0 and (np.diff(starts) > 1).all()))
        nodes = self.array(f"{name}_nodes", np.int64, (starts[-1] if hyper else 2 * len(weights),))
        self.check(f"{name}_nodes", (nodes < self._n_nodes).all())
        variance = self.array(f"{name}_variance", float, weights.shape)
        return Edges(starts, nodes.astype(NODE), weights, variance)

    def sketch(self, name: str) -> np.ndarray:
        """Return a sketch, or no rows."""
        rows = self.array(name, float, (None, WIDTH), -np.inf)
        above = rows[:, ABOVE]
        onward = (above > np.arange(len(rows))) & (above < len(rows))
        self.check(name, not 0 < len(rows) < self._n_nodes and (onward | (above == 0)).all())
        return rows
