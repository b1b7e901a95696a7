"""A file's columns as numbers, for the readers of plans and of curves."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from thalweg._checks import check_choice
from thalweg._io import (
    NoHeaderError,
    Source,
    any_number,
    column_name,
    decimal_mark,
    find_table,
    kind_of,
    proven_mark,
    read_records,
    read_table,
    to_number,
    witnesses,
)
from thalweg.errors import InputError

_IN_WORDS = ("batch size", "lr factor", "learning rate", "global step")


def usual_name(name: str) -> str:
    """Return a column name typed as words, such as "batch size", in its snake_case form."""
    return name.replace(" ", "_") if name in _IN_WORDS else name


def log_source(path: str | os.PathLike[str], encoding: str | None) -> Source:
    """Return a file whose reader's guesses become warnings."""
    return Source(Path(path).expanduser(), encoding, lambda text: warnings.warn(text, stacklevel=2))


@dataclass(frozen=True)
class Columns:
    """Rows by column name, each with its line. ``decimal`` is None to detect the mark."""

    source: Source
    rows: Sequence[tuple[int, dict[str, Any]]]
    decimal: str | None
    separator: str

    @classmethod
    def read(
        cls, source: Source, is_header: Callable[[list[str]], bool], needs: str, decimal: str | None
    ) -> "Columns":
        """Read a table, JSON or Parquet. ``needs`` describes the header for the error message."""
        if decimal is not None:
            check_choice("decimal", decimal, (".", ","))

        def heads(names: list[str]) -> bool:
            return is_header(list(map(usual_name, names)))

        rows: list[tuple[int, dict[str, Any]]] = []
        separator = ","
        try:
            if kind_of(source.path) in ("json", "parquet"):
                rows = [(line, fields) for line, fields in read_records(source, is_header)]
            elif form := find_table(source, heads):
                rows, separator = list(read_table(source, form)), form.separator
        except NoHeaderError as error:
            raise InputError(f"{error} It needs {needs}.") from None
        # transformers' trainer_state.json holds its log as one list.
        if len(rows) == 1 and isinstance(history := rows[0][1].get("log_history"), list):
            entries = (entry for entry in history if isinstance(entry, dict))
            rows = [(1, {column_name(k): v for k, v in entry.items()}) for entry in entries]
        if not rows:
            raise source.error(None, "has no rows.")
        rows = [(line, {usual_name(k): v for k, v in fields.items()}) for line, fields in rows]
        return cls(source, rows, decimal, separator)

    @property
    def names(self) -> list[str]:
        """The columns, in the file's order."""
        return list({name: None for _, fields in self.rows for name in fields})

    def numbers(self, name: str) -> np.ndarray:
        """Return a column, with NaN where a number is missing."""
        cells = [fields.get(name) for _, fields in self.rows]
        mark = self.decimal or self._decimal_mark(name)
        values = np.empty(len(cells))
        for at, cell in enumerate(cells):
            try:
                text = cell is None or isinstance(cell, str)
                values[at] = to_number(cell, mark) if text else to_number(str(cell))
            except ValueError as error:
                raise self.source.error(self.rows[at][0], f"in {name!r}, {error}.") from None
        return values

    def _decimal_mark(self, name: str) -> str:
        """Return a column's decimal mark. If its own cells are ambiguous, other columns decide."""
        columns = [self._witnesses(name)]
        if any(set(cell) & set(".,") for cell in columns[0]) and not any(
            map(proven_mark, columns[0])
        ):
            others = (self._witnesses(other) for other in self.names)
            columns += [[cell for cell in cells if proven_mark(cell)] for cells in others]
        try:
            return decimal_mark(columns, self.separator)
        except InputError as error:
            raise self.source.error(None, f"column {name!r}: {error}") from None

    def _witnesses(self, name: str) -> list[str]:
        cells = {
            fields[name].strip(): None for _, fields in self.rows if type(fields.get(name)) is str
        }
        numbers = [cell for cell in cells if any_number(cell) is not None]
        return witnesses(numbers) if 2 * len(numbers) > len(cells) else []

    def require(self, good: np.ndarray, name: str, wanted: str) -> None:
        """Raise an error that names the first line where ``good`` is false."""
        if not good.all():
            line, fields = self.rows[int(good.argmin())]
            found = "nothing" if fields.get(name) is None else f"{fields[name]!r:.40}"
            raise self.source.error(line, f"{name!r} must be {wanted}, got {found}.")
