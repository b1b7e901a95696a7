"""Rows of cells, in blocks, at the speed that a hundred million of them need.

The shared table reader needs a header and makes a dictionary of each row, so it does not serve
here. The text still comes from the one decoder.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from thalweg._io import Source
from thalweg._io._text import RECORD_LIMIT
from thalweg.errors import InputError
from thalweg.sparsify._files._words import SPARE, clear_bytes, marks, put_word, word_at
from thalweg.sparsify._machine import loop, part

# As a separator, a space stands for any run of spaces and tabs.
BLANKS = " "
_BLOCK = 2**20
_NEWLINE, _SPACE, _TAB, _QUOTE, _HASH, _PERCENT = b'\n \t"#%'
_OPEN, _BROKEN = -1, -2
_BAD_QUOTES = (
    'a quoted cell is not closed where it should be. Inside one, double each quotation mark ("").'
)

Progress = Callable[[float], None]


@part
def _is_blank(byte: int, separator: int) -> bool:
    return (byte == _SPACE) | ((byte == _TAB) & (separator != _TAB))


@part
def _quoted(
    data: np.ndarray, at: int, separator: int, text: np.ndarray, size: int
) -> tuple[int, int]:
    """Copy the cell whose quotation mark is at ``at``. Return where it ends, or why it does not."""
    while True:
        at += 1
        if at == len(data):
            return _OPEN, size
        if data[at] == _QUOTE:
            at += 1
            if data[at] != _QUOTE:
                break
        text[size] = data[at]
        size += 1
    after = at
    while _is_blank(data[at], separator):
        at += 1
    ended = data[at] == _NEWLINE or (at > after if separator == _SPACE else data[at] == separator)
    return at if ended else _BROKEN, size


@part
def _cell(
    data: np.ndarray, at: int, separator: int, text: np.ndarray, size: int
) -> tuple[int, int]:
    """Copy a cell without the blanks around it. Return where it ends, and the size of the text."""
    if data[at] == _QUOTE:
        return _quoted(data, at, separator, text, size)
    first, other = size, _TAB if separator == _SPACE else separator
    count = 8
    while count == 8:
        word = word_at(data, at)
        put_word(text, size, word)
        count = clear_bytes(marks(word, separator) | marks(word, other) | marks(word, _NEWLINE))
        at, size = at + count, size + count
    while size > first and _is_blank(text[size - 1], separator):
        size -= 1
    return at, size


@loop
def _scan(data: np.ndarray, separator: int, out: tuple[np.ndarray, ...]) -> tuple[int, ...]:
    """Split whole lines. Return the rows, the comments, the bytes and lines read, and any fault."""
    text, ends, starts, lines, comments = out
    at = line = rows = n_comments = 0
    while at < len(data):
        began, cells, quoted = at, starts[rows], False
        filled, size = cells, ends[cells]
        while True:
            # A byte-order mark turns up at the start of a line when files were joined.
            if data[at] == 0xEF and data[at + 1] == 0xBB and data[at + 2] == 0xBF:
                at += 3
            while _is_blank(data[at], separator):
                at += 1
            place = cells - starts[rows]
            marked = (data[at] == _HASH) | (data[at] == _PERCENT)
            if marked and (place == 0 or (place > 1 and separator == _SPACE)):
                comments[n_comments, 0], comments[n_comments, 1] = line, data[at + 1] > _SPACE
                n_comments += place == 0
                while data[at] != _NEWLINE:
                    at += 1
                break
            quoted |= data[at] == _QUOTE
            at, size = _cell(data, at, separator, text, size)
            if at < 0:
                return rows, n_comments, began, line, at
            ends[cells + 1], cells = size, cells + 1
            # Empty cells at the end of a row are dropped, and so are empty rows.
            filled = cells if size > ends[cells - 1] else filled
            if data[at] == _NEWLINE:
                break
            at += separator != _SPACE
        if filled > starts[rows]:
            lines[rows], starts[rows + 1], rows = line, filled, rows + 1
        for i in range(began, at if quoted else began):
            line += data[np.uint64(i)] == _NEWLINE
        at, line = at + 1, line + 1
    return rows, n_comments, at, line, 0


@dataclass(frozen=True)
class Rows:
    """Some rows of a file, without the empty ones and the comments.

    Attributes:
        source: The file.
        text: The bytes of all cells. Cell i is ``text[ends[i] : ends[i + 1]]``.
        ends: See ``text``.
        first: Each row's first cell.
        widths: Each row's number of cells.
        lines: Each row's line in the file.
        comments: For each comment, its line, and whether a word follows its mark at once.
    """

    source: Source
    text: np.ndarray
    ends: np.ndarray
    first: np.ndarray
    widths: np.ndarray
    lines: np.ndarray
    comments: np.ndarray

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Rows":
        first, widths, lines = self.first[chosen], self.widths[chosen], self.lines[chosen]
        return replace(self, first=first, widths=widths, lines=lines)

    def cell(self, index: int) -> str:
        """Return a cell's text."""
        return self.text[self.ends[index] : self.ends[index + 1]].tobytes().decode()

    def row(self, index: int) -> list[str]:
        """Return a row's cells."""
        return [self.cell(self.first[index] + i) for i in range(self.widths[index])]

    def sizes(self, cells: np.ndarray) -> np.ndarray:
        """Return the number of bytes in each of these cells."""
        return self.ends[1:].take(cells) - self.ends.take(cells)

    def error_at(self, cell: int, cause: str) -> InputError:
        """Return the error for a fault in a cell."""
        row = np.searchsorted(self.first, cell, side="right") - 1
        return self.source.error(int(self.lines[row]), cause)

    def refuse(self, faulty: np.ndarray, cause: str) -> None:
        """Raise an error for the first row that is marked, if there is one."""
        for row in np.flatnonzero(faulty)[:1]:
            shown = " ".join(self.row(row)[:8])[:60]
            raise self.source.error(int(self.lines[row]), f"{shown!r} {cause}")


def split(source: Source, data: bytes, separator: str, line: int = 1) -> tuple[Rows, int, int, int]:
    """Return the rows of whole lines, the bytes and the lines that they take, and any fault."""
    array = np.frombuffer(data + bytes(SPARE), np.uint8)[: data.rfind(b"\n") + 1]
    most = np.count_nonzero(array == _NEWLINE) + 1
    text, ends = np.empty(len(array) + SPARE, np.uint8), np.empty(len(array) + 2, np.int64)
    starts, lines = np.zeros(most, np.int64), np.empty(most, np.int64)
    ends[0], comments = 0, np.empty((most, 2), np.int64)
    out = text, ends, starts, lines, comments
    count, n_comments, used, n_lines, fault = _scan(array, ord(separator), out)
    starts, comments = starts[: count + 1], comments[:n_comments] + np.array([line, 0])
    rows = Rows(source, text, ends, starts[:-1], np.diff(starts), lines[:count] + line, comments)
    return rows, used, n_lines, fault


def read_rows(
    source: Source, separator: str, progress: Progress | None = None, *, skip: int = 0
) -> Iterator[Rows]:
    """Yield a file's rows in blocks, after ``skip`` lines. A comment begins with # or %."""
    rest, line = b"", 1
    # A row may lie across blocks. The line break at the end closes the last one.
    for block in itertools.chain(source.blocks(_BLOCK, progress), ["\n"]):
        data = rest + block.encode()
        while line <= skip and b"\n" in data:
            data, line = data.partition(b"\n")[2], line + 1
        rows, used, n_lines, fault = split(source, data, separator, line)
        yield rows
        rest, line = data[used:], line + n_lines
        if fault == _BROKEN:
            raise source.error(line, _BAD_QUOTES)
        if len(rest) > RECORD_LIMIT:
            hint = "Is a quotation mark left open?" if fault else "Split it."
            raise source.error(line, f"the line is over the limit of 64 MiB. {hint}")
    if rest:
        raise source.error(line, _BAD_QUOTES)
