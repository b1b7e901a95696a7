"""Reading a table of numbers, in which some columns may be text."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from thalweg._io._cells import (
    Style,
    decimal_mark,
    is_identifier,
)
from thalweg._io._column import Column
from thalweg._io._layout import COMMENT, Reading, find_form
from thalweg._io._summaries import find_summaries, is_footnote, says_summary
from thalweg._io._table import Form, body, column_name
from thalweg._io._text import Source
from thalweg.errors import InputError

_CHUNK_CELLS, _CHUNK_ROWS, _LISTED = 2**17, 16, 5
_SENTINELS = (-999, -9999, -99999, -999.9, -999.99, -9999.9)


@dataclass(frozen=True)
class Grid:
    """The columns of a table that hold numbers.

    Attributes:
        values: (rows, columns), with NaN for a gap.
        names: The columns' names; where they have none, their numbers from 1.
        places: Their places in a row, from 0.
        lines: The line on which each row starts.
        labels: The cells of the column of labels, if there is one.
        text: The names of the other columns that are not numbers.
        decimal: The decimal mark.
        styles: What stands around each column's numbers.
        form: How the rows are written.
    """

    values: np.ndarray
    names: list[str]
    places: list[int]
    lines: np.ndarray
    labels: list[str] | None
    text: list[str]
    decimal: str
    styles: list[Style]
    form: Form


def read_grid(source: Source, reading: Reading, *, needs_labels: bool = True) -> Grid:
    """Return a table's numbers. Without ``needs_labels``, the column of labels may be absent.

    Raises:
        InputError: If the table is malformed or ambiguous, or has no column of numbers.
    """
    if source.path.exists() and not source.path.is_file():
        raise source.error(None, "is not a regular file. Save the table, and name that file.")
    source = replace(source, notify=functools.cache(source.notify))
    form, spelled = find_form(source, reading)
    read = functools.partial(_Table, source, form, spelled or form.names, needs_labels=needs_labels)
    table = read(reading)
    decimal = reading.decimal or table.decimal_mark()
    other = "." if decimal == "," else ","
    if not reading.decimal and any(other in cell for cells in table.witnesses() for cell in cells):
        # Cells such as 1.050 were read before the rest of the table had settled their mark.
        source.notify(f"{source.path}: took {other!r} for a mark between thousands.")
        table = read(replace(reading, decimal=decimal))
    return table.grid(decimal)


class _Table:
    """A table's cells, read by column, and the choice of the rows and columns that are data."""

    def __init__(
        self, source: Source, form: Form, names: list[str], reading: Reading, *, needs_labels: bool
    ) -> None:
        self.source, self.form, self.names, self.reading = source, form, names, reading
        self.columns = columns = [Column(name or str(at)) for at, name in enumerate(names, 1)]
        self.label = _place(source, columns, reading.id_column, needed=needs_labels)
        texts = {_place(source, columns, n, needed=needs_labels) for n in reading.text_columns}
        self.read = [at for at in range(len(columns)) if at != self.label and at not in texts]
        self.text = {at for at in texts if at is not None and at != self.label}
        self.labels, self.lines = list[str](), list[int]()
        # The rows that are labelled as summaries, with the place and the text of the label.
        self.summaries: dict[int, tuple[int, str]] = {}
        size = max(_CHUNK_ROWS, _CHUNK_CELLS // len(columns))
        blocks, rows = [np.empty((0, len(self.read)))], _data_rows(source, form, reading)
        while chunk := list(itertools.islice(rows, size)):
            starts, cells = (
                [line for line, _ in chunk],
                list(zip(*(r for _, r in chunk), strict=False)),
            )
            self.labels += () if self.label is None else cells[self.label]
            self._take_summary_labels(cells)
            self.lines += starts
            numbers = [columns[at].read(cells[at], starts, reading) for at in self.read]
            blocks.append(np.array(numbers).reshape(len(self.read), len(chunk)).T)
        self.values = np.concatenate(blocks)

    def _take_summary_labels(self, cells: list[tuple[str, ...]]) -> None:
        """Move labels such as Total out of the cells, since they may stand in a column of years."""
        for at in sorted({*range(min(3, len(cells))), self.label or 0}):
            if says_summary("\n".join(cells[at])):
                column = list(cells[at])
                for row, cell in enumerate(column, len(self.lines)):
                    if row not in self.summaries and says_summary(cell):
                        self.summaries[row], column[row - len(self.lines)] = (at, cell), ""
                cells[at] = tuple(column)

    def witnesses(self) -> list[list[str]]:
        """Return for each column of numbers the cells that bear on the decimal mark."""
        columns = (self.columns[at] for at in self.read)
        return [one.witnesses for one in columns if one.numbers >= one.words]

    def decimal_mark(self) -> str:
        """Return the decimal mark, or refuse a table that leaves it open."""
        try:
            return decimal_mark(self.witnesses(), self.form.separator)
        except InputError as error:
            raise self.source.error(None, str(error)) from None

    def grid(self, decimal: str) -> Grid:
        """Return the numbers of the rows and columns that are data."""
        source, columns = self.source, self.columns
        rows, places = self._without_summaries(), self._places()
        if not any(columns[at].numbers for at in places):
            raise source.error(None, "has no column of numbers.")
        grid = Grid(
            values=self.values[np.ix_(rows, np.searchsorted(self.read, places))],
            names=[columns[at].name for at in places],
            places=places,
            lines=np.array(self.lines)[rows],
            labels=None if self.label is None else [self.labels[row] for row in rows],
            text=[columns[at].name for at in sorted(self.text)],
            decimal=decimal,
            styles=[columns[at].style(source) for at in places],
            form=self.form,
        )
        used = {gap for at in places for gap in columns[at].gaps}
        if unused := [gap for gap in self.reading.missing if gap not in used]:
            source.notify(f"{source.path}: no cell of numbers matches --missing {listed(unused)}.")
        _check_values(source, grid)
        return grid

    def _without_summaries(self) -> np.ndarray:
        labels = {row: self.summaries[row][1] for row in sorted(self.summaries)}
        found = find_summaries(self.values, labels) if labels else []
        _tell(
            self.source, [self.lines[row] for row in found], "sums up other rows, so it is not data"
        )
        for row in sorted(labels.keys() - found):
            at, cell = self.summaries[row]
            self.columns[at].words += 1
            self.columns[at].fault = self.columns[at].fault or (self.lines[row], cell)
            if row == len(self.lines) - 1:
                cause = f"is read as data, since the other rows do not give its {cell[:40]!r}"
                _tell(self.source, self.lines[-1:], cause)
        return np.delete(np.arange(len(self.lines)), found)

    def _places(self) -> list[int]:
        """Return the columns of numbers, and note those of text."""
        for at, values in zip(self.read, self.values.T, strict=True):
            column, name = self.columns[at], self.names[at]
            # pandas and R write the index as a first column with no name.
            index = self.form.headed and not (at or name) and (column.numbers or column.fault)
            ids = is_identifier(name) and column.numbers and not (values > np.floor(values)).any()
            if index or ids or column.is_text(self.source):
                self.text.add(at)
        places = [at for at in self.read if at not in self.text]
        # A column with neither a name nor a number is only a margin, unless no column has a name.
        used = [at for at in places if self.columns[at].numbers or self.names[at]]
        return (
            used
            if self.form.headed or not used
            else [p for p in places if used[0] <= p <= used[-1]]
        )


def listed(names: Sequence[str]) -> str:
    """Return a few names for a message, and the number of the rest."""
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(repr(name[:40]) for name in names[:_LISTED]) + more


def _place(source: Source, columns: list[Column], name: str | None, *, needed: bool) -> int | None:
    if name is None:
        return None
    # A header may begin with a comment's mark.
    for marks in ("", "# "):
        names = [column_name(column.name).lstrip(marks) for column in columns]
        if (wanted := column_name(name).lstrip(marks)) in names:
            return names.index(wanted)
    if not needed:
        return None
    known = listed([column.name for column in columns])
    raise source.error(None, f"has no column {name!r}. Its columns are {known}.")


def _data_rows(source: Source, form: Form, reading: Reading) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows at their full width, without the comments and notes among them."""
    width, notes, short = len(form.names), [], []
    above = ""
    for line, cells in body(source, form):
        signs = (len(cells) < width) + bool(COMMENT.match(cells[0]))
        # A spreadsheet pads a footnote with empty cells.
        if width > 1 and not any(map(str.strip, cells[1:])) and not signs:
            signs = is_footnote(cells[0]) or (says_summary(above) and " " in cells[0].strip())
        worded = (reading.number(cell) is None for cell in cells if cell.strip())
        if signs == 2 or (signs and all(worded)):
            notes.append(line)
            continue
        if len(cells) < width:
            if form.separator == " ":
                cause = f"has {len(cells)} cells, not {width}. Between spaces, write a gap as NA."
                raise source.error(line, cause)
            short.append(line)
        above = cells[0]
        yield line, cells + [""] * (width - len(cells))
    _tell(source, notes, "is taken for a note, and not for data")
    _tell(source, short, "ends early, so its last cells are taken for gaps")


def _tell(source: Source, lines: list[int], what: str) -> None:
    if lines:
        more = f" (and {len(lines) - 1:,} more)" if len(lines) > 1 else ""
        source.notify(f"{source.path}, line {lines[0]}{more}: {what}.")


def _check_values(source: Source, grid: Grid) -> None:
    if (infinite := np.argwhere(np.isinf(grid.values))).size:
        row, column = infinite[0]
        cause = f"column {grid.names[column]!r} is infinite. Mend the cell, or empty it."
        raise source.error(int(grid.lines[row]), cause)
    counts = (np.diff(grid.values[:, 0]) == 1).all() and len(grid.values) > 5
    if grid.labels is None and counts:
        source.notify(
            f"{source.path}: column {grid.names[0]!r} is read as data. If it labels the rows, "
            "pass it as --id-column."
        )
    lows = np.fmin.reduce(grid.values)
    for column in np.flatnonzero(np.isin(lows, _SENTINELS))[:1]:
        source.notify(
            f"{source.path}: {lows[column]:g} in column {grid.names[column]!r} is read as data. "
            "If it marks a gap, `thalweg complete` takes it as --missing."
        )
