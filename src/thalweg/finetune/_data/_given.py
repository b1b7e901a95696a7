"""The data that Python callers may pass: paths, hub names, or the rows themselves."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from thalweg.errors import InputError


class InMemory(str):
    """Rows that were passed as an object. Its string value is their description in run.json."""

    rows: Any

    @classmethod
    def of(cls, rows: Any) -> "InMemory":
        """Wrap a data set, a data frame or a list of dicts."""
        unit = "splits" if isinstance(rows, Mapping) else "rows"
        wrapped = cls(f"<{type(rows).__name__} of {len(rows):,} {unit}>")
        wrapped.rows = rows
        return wrapped

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy, as for run.json or for another process, is the description alone.
        return str, (str(self),)


def as_source(value: Any) -> str:
    """Return one source of rows as a run's options hold it."""
    if isinstance(value, InMemory):
        return value
    if isinstance(value, str | os.PathLike):
        return os.path.expanduser(value)  # noqa: PTH111 (hub names too)
    library = type(value).__module__.partition(".")[0]
    table = library in ("datasets", "pandas", "polars", "pyarrow") and hasattr(value, "__len__")
    if table or (isinstance(value, list | tuple) and _are_rows(value)):
        return InMemory.of(value)
    raise InputError(
        "Data must be a path, a hub name, a Dataset, a data frame or a list of dicts, got "
        f"{type(value).__name__}. For a stream, pass a list of its rows."
    )


def as_sources(value: Any) -> str | list[str]:
    """Return DATA as a run's options hold it: one source, or a list of several."""
    if not isinstance(value, list | tuple) or _are_rows(value):
        return as_source(value)
    sources = [as_source(one) for one in value]
    return sources[0] if len(sources) == 1 else sources


def _are_rows(values: Iterable[Any]) -> bool:
    return all(isinstance(row, Mapping) and not _is_splits(row) for row in values)


def _is_splits(value: Any) -> bool:
    return type(value).__module__.startswith("datasets.")
