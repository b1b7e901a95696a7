"""The form of a table of numbers, which need not have a header, nor names that we know."""

import contextlib
import csv
import functools
import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from thalweg._checks import check_choice
from thalweg._io._cells import any_number
from thalweg._io._table import (
    HEADER_WITHIN,
    NO_SEPARATOR,
    Form,
    column_name,
    is_padded,
    lift_cell_limit,
    settle,
)
from thalweg._io._text import Source

SEPARATORS = {"tab": "\t", ";": ";", ",": ",", "|": "|", "space": " "}
# But for a spreadsheet's errors, such as #N/A and #DIV/0!.
COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")
_SAMPLE, _FEWEST_LINES = 2**17, 12
_OPTIONS = "Pass --header if it names the columns, or --no-header if it is data."


@dataclass(frozen=True)
class Reading:
    """What the user says of a table. None leaves it to be found.

    Attributes:
        id_column: The column of labels, by name; without a header, by number from 1.
        text_columns: Other columns that are text, whatever they look like.
        header: Whether there is one.
        separator: A key of ``SEPARATORS``.
        decimal: The decimal mark.
        missing: Further spellings of a gap.
    """

    id_column: str | None = None
    text_columns: tuple[str, ...] = ()
    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.separator is not None:
            check_choice("--separator", self.separator, SEPARATORS)
        if self.decimal is not None:
            check_choice("--decimal", self.decimal, (".", ","))

    def number(self, cell: str) -> float | None:
        """Return a cell's number, by either mark if none is set; NaN for a gap; None for text."""
        value = any_number(cell, self.decimal)
        return math.nan if self.missing and self.gap_for(cell, value) is not None else value

    def gap_for(self, cell: str, value: float | None) -> str | None:
        """Return the spelling in ``missing`` that a cell matches, as text or as a number."""
        return self._gaps.get(cell.strip().casefold(), self._gaps.get(value))

    @functools.cached_property
    def _gaps(self) -> dict[str | float | None, str]:
        numbers: dict[str | float | None, str] = {
            any_number(gap, self.decimal): gap for gap in self.missing
        }
        numbers.pop(None, None)
        return {**numbers, **{gap.strip().casefold(): gap for gap in self.missing}}


class _Row:
    """A row of the sample, from the line of index ``start``."""

    def __init__(self, start: int, cells: list[str], reading: Reading) -> None:
        self.start, self.cells = start, cells
        self.width = max(place for place, cell in enumerate(cells, 1) if cell.strip())
        read = [None if cell.endswith(",") else reading.number(cell) for cell in cells]
        self.numbers = {at: x for at, x in enumerate(read) if x is not None and not math.isnan(x)}
        self.texts = {at for at, x in enumerate(read) if x is None}
        self.comment = bool(COMMENT.match(cells[0])) and cells[0].strip() != "#"
        # In characters, since a wrong separator may well split off a digit or two.
        self.weight = sum(len(cells[at].strip()) for at in self.numbers)
        self.names = [column_name(cell) for cell in cells[: self.width]]


def find_form(source: Source, reading: Reading) -> tuple[Form, list[str]]:
    """Return a table's form, and its columns' names as they are spelled, if it has a header."""
    lift_cell_limit()
    head, size = [], 0
    for line in itertools.islice(source.lines(), HEADER_WITHIN):
        head.append(line)
        size += len(line)
        if size > _SAMPLE and len(head) >= _FEWEST_LINES:
            break
    separator, rows = _find_separator(head, reading)
    if not any(row.numbers for row in rows):
        cause = f"has no numbers in its first {HEADER_WITHIN} lines. Is it a table?"
        raise source.error(None, cause if rows else "is empty.")
    header, first, width = _Search(source, reading, separator, rows).run()
    padded = is_padded(head[(header or first).start], separator)
    if header is None:
        form = Form(first.start - 1, [""] * width, separator, padded, headed=False)
        if reading.header is None:
            source.notify(f"{source.path}: found no header, so line {first.start + 1} is data.")
        return settle(source, form, head), []
    # R leaves the column of row names out of the header.
    spelled = [""] * (width - header.width) + [
        cell.strip() for cell in header.cells[: header.width]
    ]
    above = header.start + sum(cell.count("\n") for cell in header.cells)
    form = Form(above, [column_name(name) for name in spelled], separator, padded)
    return settle(source, form, head[: header.start]), spelled


def _find_separator(head: list[str], reading: Reading) -> tuple[str, list[_Row]]:
    """Return the separator under which rows of one width hold the most digits, and those rows.

    csv.Sniffer and CleverCSV know nothing of numbers, and split some tables at decimal commas.
    """
    if reading.separator is not None:
        return SEPARATORS[reading.separator], _parse(head, SEPARATORS[reading.separator], reading)
    most, best = 0, None
    for separator in (s for s in SEPARATORS.values() if any(s in line for line in head)):
        rows = _parse(head, separator, reading)
        width, weight = _usual_width(rows)
        full = [row for row in rows if len(row.cells) == width and row.numbers]
        # Text has spaces in it, and often numbers too.
        split_text = separator == " " and 2 * sum(
            any(re.search("[,;\t|]", row.cells[at]) for at in row.texts) for row in full
        ) > len(full)
        if width > 1 and weight > most and not (split_text and best):
            most, best = weight, (separator, rows)
    single = _parse([] if best and most > _SAMPLE / 4 else head, NO_SEPARATOR, reading)
    # "1,5" on every line is two columns, unless the comma is said to be a decimal mark.
    alone = _usual_width(single)[1] > most * (1 if reading.decimal == "," else 4)
    return (NO_SEPARATOR, single) if best is None or alone else best


def _parse(head: list[str], separator: str, reading: Reading) -> list[_Row]:
    lines = [f"{line.strip()}\n" for line in head] if separator == " " else head
    rows: list[_Row] = []
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        skip, start = separator != "\t", 0
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip, quoting=quoting)
        rows = []
        with contextlib.suppress(csv.Error):
            for cells in reader:
                rows += [_Row(start, cells, reading)] if any(map(str.strip, cells)) else []
                start = reader.line_num
        # A quotation mark that is left open, as in a title, swallows all that follows.
        if any(row.numbers for row in rows) or not any('"' in line for line in head):
            break
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    weights = Counter[int]()
    for row in rows:
        weights[len(row.cells)] += row.weight
    return weights.most_common(1)[0] if rows else (0, 0)


class _Search:
    """Finding the header among the titles above it and the data below."""

    def __init__(self, source: Source, reading: Reading, separator: str, rows: list[_Row]) -> None:
        self.source, self.reading, self.separator, self.rows = source, reading, separator, rows
        self.length = _usual_width(rows)[0]
        self.full = [row for row in rows if len(row.cells) == self.length and row.numbers]
        # Less than the length where every line ends in a separator.
        self.width = sorted(row.width for row in self.full)[len(self.full) // 2]
        numbers = Counter(at for row in self.full for at in row.numbers)
        texts = Counter(at for row in self.full for at in row.texts)
        self.numeric = {at for at, count in numbers.items() if count >= texts[at]}
        self.numeric = self.numeric or set(numbers)

    def run(self) -> tuple[_Row | None, _Row, int]:
        """Return the header, the first row of data, and the number of columns."""
        header = None if self.reading.header is False else self._named() or self._worded()
        if header is None:
            first = next(row for row in self.rows if self._may_be_data(row))
            header = self._commented(first) or (first if self._heads(first) else None)
            if header is None:
                return None, first, self.length
        below = [row for row in self.rows if row.start > header.start]
        if not below:
            raise self.source.error(header.start + 1, "is a header with no rows under it.")
        return header, below[0], max(header.width, self.width * self._lacks_row_names(header))

    def _named(self) -> _Row | None:
        """Return the row that has the name of the column of labels."""
        wanted = column_name(self.reading.id_column or "")
        named = (row for row in self.rows if wanted in row.names and self._spans(row))
        found = next((row for row in named if not row.comment), None)
        return None if not wanted or wanted.isdigit() else found

    def _worded(self) -> _Row | None:
        """Return the last row of names above the first that is plainly data."""
        usual = np.median([len(self.numeric & row.numbers.keys()) for row in self.full])
        header = None
        for row in self.rows:
            numbers, texts = self._counts(row)
            if not texts and 2 * numbers >= usual and len(row.cells) >= self.width:
                break
            # A row of question marks or dashes is one of gaps.
            worded = any(re.search(r"\w", row.cells[at]) for at in self.numeric & row.texts)
            if texts > numbers and worded and self._spans(row) and not row.comment:
                header = row
        return header

    def _commented(self, first: _Row) -> _Row | None:
        """Return the names in a comment just above the data, as NumPy and BIOM write them."""
        row, reading = self.rows[max(0, self.rows.index(first) - 1)], self.reading
        if row is first or reading.header is False or not COMMENT.match(row.cells[0]):
            return None
        spaced = self.separator == " " and row.cells[0] == "#"
        bare = [re.sub(r"^\s*#\s+", "", row.cells[0]), *row.cells[1:]][spaced:]
        if not any(map(str.strip, bare)):
            return None
        names = _Row(row.start, bare, reading)
        asked = [column_name(name) for name in (reading.id_column, *reading.text_columns) if name]
        # Any two words fit a table of two columns, so between spaces the user must say so.
        plain = self.separator not in (" ", NO_SEPARATOR) and not names.numbers and not asked
        wanted = reading.header or plain or not all(map(str.isdigit, asked))
        return names if wanted and names.width == self.width else None

    def _spans(self, row: _Row) -> bool:
        if self.separator == " " and row.width > self.length:
            return False
        return row.width >= self.width or self._lacks_row_names(row)

    def _lacks_row_names(self, row: _Row) -> bool:
        labels = {one.cells[0] for one in self.full}
        counted = self.full[0].cells[0] == "1" and len(labels) == len(self.full)
        short = 2 <= len(row.cells) == row.width == self.width - 1
        return short and (0 not in self.numeric or counted) and not row.numbers

    def _counts(self, row: _Row) -> tuple[int, int]:
        return len(self.numeric & row.numbers.keys()), len(self.numeric & row.texts)

    def _may_be_data(self, row: _Row) -> bool:
        numbers, texts = self._counts(row)
        if row is self.full[-1]:
            return True
        if len(row.cells) < self.width or len(row.cells) > self.length:
            return not row.texts
        if row.comment and (0 in self.numeric or not numbers):
            return False
        return bool(numbers) or not (texts or (row.width == 1 and row.texts))

    def _heads(self, row: _Row) -> bool:
        """Whether the first row that has numbers is a header all the same; refuse if in doubt."""
        if self.reading.header is False:
            return False
        above = [one for one in self.rows if one.start < row.start and not one.comment]
        if above and above[-1].width > 1 and self.separator != " ":
            raise self.source.error(
                above[-1].start + 1,
                f"has {above[-1].width} cells, and the rows below it {self.width}. If it is a "
                "title, pass --no-header. If it is the header, name every column, and put "
                "quotation marks around numbers that hold the separator.",
            )
        if self.reading.header or (not row.cells[0].strip() and self._counts_up(row, start=1)):
            return True
        if self._counts(row)[1]:
            raise self.source.error(row.start + 1, f"has both numbers and text. {_OPTIONS}")
        if not self._stands_out(row):
            return False
        if self._counts_up(row, start=0):
            line = row.start + 1
            self.source.notify(f"{self.source.path}: took line {line} (0, 1, ...) for the header.")
            return True
        raise self.source.error(
            row.start + 1, f"may be a header of numbers, such as years or wavelengths. {_OPTIONS}"
        )

    def _counts_up(self, row: _Row, *, start: int) -> bool:
        """Whether the cells are pandas' default names."""
        return row.width > start + 1 and row.names[start:] == list(
            map(str, range(row.width - start))
        )

    def _stands_out(self, row: _Row) -> bool:
        """Whether the row's numbers are in order or whole, as names are, and unlike the others'."""
        places = sorted(self.numeric & row.numbers.keys())
        others = [one for one in self.full if one is not row]
        if len(places) < max(2, len(self.numeric) - 1) or len(others) < 2:
            return False
        own = np.array([row.numbers[at] for at in places])
        rest = np.array([[one.numbers.get(at, np.nan) for at in places] for one in others])
        with np.errstate(invalid="ignore", over="ignore"):
            steps, their_steps = np.diff(own), np.diff(rest) * np.sign(own[-1] - own[0])
            low, high = np.fmin.reduce(rest), np.fmax.reduce(rest)
            outside = np.mean((own < 2 * low - high) | (own > 2 * high - low))
        if not ((steps > 0).all() or (steps < 0).all()):
            return False
        # A few numbers are often in order by chance, but seldom evenly spaced as well.
        ordered = len(places) >= (4 if np.allclose(steps, steps[0]) else 7)
        alone = ordered and np.mean((their_steps <= 0).any(1)) > 0.9
        whole = (
            all(row.cells[at].strip().isdigit() for at in places) and (rest % 1 > 0).mean() > 0.5
        )
        return bool(alone or whole or (outside > 0.5 and len(others) >= 5))
