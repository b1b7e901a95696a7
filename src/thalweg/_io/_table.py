"""The one table reader: CSV and TSV, as spreadsheets save them and people type them."""

import collections
import contextlib
import csv
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from thalweg._io._text import RECORD_LIMIT, Source
from thalweg.errors import InputError

HEADER_WITHIN = 100
_LONGEST_NAME = 3  # words
SEPARATORS = (",", ";", "\t", "|")
# A table of one column has no separator, so its commas are text.
NO_SEPARATOR = "\x1f"


class NoHeaderError(InputError):
    """No row near the top of a table names the wanted columns."""

    def __init__(self, source: Source, first_row: str) -> None:
        super().__init__(f"{source.path}: no header found; the first row is {first_row!r}.")
        self.first_row = first_row


def column_name(cell: str) -> str:
    """Return a column's name without the case and the stray spaces that people vary."""
    return " ".join(cell.replace("\ufeff", "").split()).casefold()


@dataclass(frozen=True)
class Form:
    """Where a table's header is, and how its rows are written.

    The rows begin after the line of index ``above``, which is the header if there is one.
    """

    above: int
    names: list[str]
    separator: str
    padded: bool
    quoted: bool = True
    headed: bool = True

    def reader(self, lines: Iterable[str]) -> Any:
        """Return a csv reader of the lines."""
        return csv.reader(
            lines,
            delimiter=self.separator,
            skipinitialspace=self.padded,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
        )


def find_table(source: Source, is_header: Callable[[list[str]], bool]) -> Form | None:
    """Return a table's form, or None if it is empty.

    The header is the first row, under any separator, whose names satisfy ``is_header``.
    """
    head = [line[: 2**16] for line in itertools.islice(source.lines(), HEADER_WITHIN)]
    if not any(line.strip() for line in head):
        return None
    lift_cell_limit()
    return settle(source, _find_header(source, head, is_header), head)


def read_table(
    source: Source, header: Form | Callable[[list[str]], bool]
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Yield each row with the line on which it starts. Cells stay text; an empty one is None.

    ``header`` is what :func:`find_table` takes, or what it returned.
    """
    if (form := header if isinstance(header, Form) else find_table(source, header)) is None:
        return
    for line, cells in body(source, form):
        pairs = itertools.zip_longest(form.names, cells)
        yield line, {name: cell or None for name, cell in pairs if name}


def lift_cell_limit() -> None:
    """Let the csv module read a cell of any length up to our own limit."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))


def settle(source: Source, form: Form, head: list[str]) -> Form:
    """Report a title, refuse a name that is used twice, and return the form with its quoting."""
    title = form.above + (not form.headed)
    if any(line.strip("".join(SEPARATORS) + " \n") for line in head[:title]):
        source.notify(f"{source.path}: took what is above line {title + 1} for a title.")
    counts = collections.Counter(filter(None, form.names))
    if twice := [name for name, count in counts.items() if count > 1]:
        raise source.error(form.above + 1, f"two columns are named {twice[0]!r}. Rename one.")
    if form.separator == "\t" and not _reads(source, form):
        # Plain TSV has no quoting, so a cell may well begin with a quotation mark.
        plain = replace(form, quoted=False)
        if _reads(source, plain, least=len(form.names)):
            source.notify(f"{source.path}: its quotation marks do not pair up, so they are text.")
            return plain
    return form


def body(source: Source, form: Form) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are neither empty nor a repeat of the header, each with its line."""
    repeat, names = None, [name for name in form.names if name] if form.headed else None
    for line, cells in _rows(source, form):
        # Most rows differ in the first name, and a wide one is costly to compare in full.
        if names and column_name(next(filter(str.strip, cells))) == names[0]:
            found = [column_name(cell) for cell in cells[: len(form.names)]]
            if found == form.names:
                repeat = repeat or line
                source.notify(
                    f"{source.path}, line {repeat}: repeats the header; no repeat is read."
                )
                continue
        yield line, cells


def is_padded(line: str, separator: str) -> bool:
    """Whether a space follows every separator, so that it is no part of the next cell."""
    gaps = line.rstrip().count(separator)
    return separator == " " or (separator != "\t" and 0 < gaps == line.count(separator + " "))


def _find_header(source: Source, head: list[str], is_header: Callable[[list[str]], bool]) -> Form:
    def candidates(
        separators: tuple[str, ...], lines: Iterable[tuple[int, str]]
    ) -> Iterator[tuple[Form, list[list[str]]]]:
        for (above, line), separator in itertools.product(lines, separators):
            form = _as_header(above, line, separator)
            if form is not None and is_header(form.names):
                below = _sample(form, head[above + 1 :])
                if not _is_data(form, _sample(form, head[:above]), below):
                    yield form, below

    if found := list(candidates(SEPARATORS, enumerate(head))):
        return next((form for form, below in found if _fits(form, below[:1])), found[0][0])
    # Any sentence with the word "text" in it passes for a header here, so all rows must fit.
    # So must they under the last comment at the top, which is where numpy.savetxt puts the names.
    top = next((at for at, line in enumerate(head) if not line.startswith("#")), 0) - 1
    commented = candidates((*SEPARATORS, " "), [(top, head[top].lstrip("# "))] if top >= 0 else [])
    for form, below in itertools.chain(candidates((" ",), enumerate(head)), commented):
        if _fits(form, below) and all(re.fullmatch(r"[\w./-]+", name) for name in form.names):
            return form
    raise NoHeaderError(source, next(line.strip()[:200] for line in head if line.strip()))


def _as_header(above: int, line: str, separator: str) -> Form | None:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"), [])
    names = [column_name(cell) for cell in cells]
    if not any(names) or (names[0].startswith("#") and names[0] != "#"):
        return None
    while not names[-1]:
        names.pop()
    padded = is_padded(line, separator)
    return Form(above, names, separator if len(cells) > 1 else NO_SEPARATOR, padded)


def _sample(form: Form, lines: list[str]) -> list[list[str]]:
    """Return the rows that are not empty, up to any that is malformed or cut off."""
    rows = []
    with contextlib.suppress(csv.Error):
        for cells in form.reader(lines):
            rows += [cells] if any(cell.strip() for cell in cells) else []
    return rows


def _fits(form: Form, rows: list[list[str]]) -> bool:
    width = len(form.names)
    return bool(rows) and all(len(cells) >= width and not any(cells[width:]) for cells in rows)


def _is_data(form: Form, above: list[list[str]], below: list[list[str]]) -> bool:
    """Whether a row that has a wanted name in it is rather one of a table's that began higher."""
    full = [cells for cells in above if all(cells) and not cells[0].startswith("#")]
    if not _fits(form, full[-1:]):
        return False
    others = [[column_name(cell) for cell in cells] for cells in full + below]
    shared = (any(map(operator.eq, form.names, row)) for row in others if row != form.names)
    return any(shared) or any(len(name.split()) > _LONGEST_NAME for name in form.names)


def _rows(source: Source, form: Form) -> Iterator[tuple[int, list[str]]]:
    reader = form.reader(itertools.islice(source.lines(), form.above + 1, None))
    width = len(form.names)
    while True:
        line = form.above + reader.line_num + 2
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = (
                "a cell is over the limit of 64 MiB. Is a quotation mark left open?"
                if "limit" in str(error)
                else "a quoted cell is not closed where it should be. Inside one, double each "
                'quotation mark ("").'
            )
            raise source.error(line, cause) from error
        if cells is None:
            return
        if any(cell.strip() for cell in cells[width:]):
            raise source.error(
                line,
                f"has {len(cells)} cells, but the {'header' if form.headed else 'table'} has "
                f"{width}. Put quotation marks around a cell that holds {form.separator!r}.",
            )
        # A fence is left over when a table was pasted from Markdown.
        if any(cell.strip() for cell in cells) and (width == 1 or cells != ["```"]):
            yield line, cells


def _reads(source: Source, form: Form, *, least: int = 0) -> bool:
    """Whether the whole table reads in this form, with at least ``least`` cells in each row."""
    try:
        return all(len(cells) >= least for _, cells in _rows(source, form))
    except InputError:
        return False
