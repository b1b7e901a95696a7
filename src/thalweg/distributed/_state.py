"""Validation of a saved state, before any of it is loaded."""

import reprlib
from collections.abc import Mapping
from typing import Any

from thalweg._checks import check_version
from thalweg.errors import InputError


def check_state(state: Mapping[str, Any], kind: str, newest: int, built: Mapping[str, Any]) -> None:
    """Raise if a state is of another ``kind`` or a newer version, or differs from ``built``."""
    if state.get("kind") != kind:
        raise InputError(f"This is not the state of {kind}.")
    check_version(state["version"], newest)
    for name, value in built.items():
        if state[name] != value:
            fix = "Each rank saves and loads its own." if name == "rank" else "Build it as it was."
            raise InputError(
                f"The state was saved with other {name}: {reprlib.repr(state[name])}, where this "
                f"{kind} has {reprlib.repr(value)}. {fix}"
            )
