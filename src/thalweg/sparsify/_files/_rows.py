"""Rows of cells, in blocks, at the speed that a hundred million of them need.

Arrow splits the cells and parses the numbers. Its CSV reader serves only the blocks that are a
regular table: graph files also have rows of any length, runs of blanks, and comments.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv

from thalweg._io import RECORD_LIMIT, Source, to_number

# As a separator, a space stands for any run of spaces and tabs.
BLANKS = " "
_BLOCK = 2**20
_BAD_QUOTES = (
    'a quoted cell is not closed where it should be. Inside one, double each quotation mark ("").'
)

Progress = Callable[[float], None]


# These three share memory with NumPy. pa.array() and to_numpy() would first import pandas.
def as_numpy(array: pa.Array) -> np.ndarray:
    """Return an Arrow array of numbers or of truth values."""
    if array.type == pa.bool_():
        return np.from_dlpack(array.cast(pa.uint8())).view(bool)
    return np.from_dlpack(array)


def _as_arrow(numbers: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(numbers, np.int64))]
    return pa.Array.from_buffers(pa.int64(), len(numbers), buffers)


def _strings(texts: list[str]) -> pa.Array:
    data = [text.encode() for text in texts]
    ends = np.cumsum([0, *map(len, data)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(data), pa.py_buffer(ends), pa.py_buffer(b"".join(data)))


@dataclass(frozen=True)
class Rows:
    """Some rows of a file, without the empty ones.

    Attributes:
        source: The file.
        cells: The text of all cells.
        first: Each row's first cell.
        widths: Each row's number of cells, up to the last that is not empty.
        lines: Each row's line in the file.
        marked: Whether each row begins with # or %, as a comment does.
    """

    source: Source
    cells: pa.Array
    first: np.ndarray
    widths: np.ndarray
    lines: np.ndarray
    marked: np.ndarray

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Rows":
        if isinstance(chosen, np.ndarray) and chosen.dtype == bool and chosen.all():
            return self
        names = ("first", "widths", "lines", "marked")
        return replace(self, **{name: getattr(self, name)[chosen] for name in names})

    def row(self, index: int) -> list[str]:
        """Return a row's cells."""
        return self.cells.slice(self.first[index], self.widths[index]).to_pylist()

    def take(self, cells: np.ndarray) -> pa.Array:
        """Return the text of some cells."""
        return self.cells.take(_as_arrow(cells))

    def refuse(self, faulty: np.ndarray, cause: str) -> None:
        """Raise an error for the first row that is faulty, if there is one."""
        for row in np.flatnonzero(faulty)[:1]:
            shown = " ".join(self.row(row)[:8])[:60]
            raise self.source.error(int(self.lines[row]), f"{shown!r} {cause}")

    def weights(self, cells: np.ndarray, decimal: str = ".") -> np.ndarray:
        """Return the weights in these cells, or name the first line that has none."""
        values = self._numbers(cells, decimal, "weight")
        for i in np.flatnonzero(~((values >= 0) & (values < np.inf)))[:1]:
            fault = (
                "missing" if np.isnan(values[i]) else "negative" if values[i] < 0 else "infinite"
            )
            fix = "Give a finite one of at least 0, or remove the line"
            raise self._error(cells[i], "weight", f"is {fault}. {fix}")
        return values

    def nodes(self, cells: np.ndarray, n_nodes: int) -> np.ndarray:
        """Return the nodes in these cells, which count from 1, as counted from 0."""
        values = self._numbers(cells, ".", "node")
        valid = (values >= 1) & (values <= n_nodes) & (values == np.floor(values))
        for i in np.flatnonzero(~valid)[:1]:
            cause = f"is not a whole number from 1 to {n_nodes}. Mend it, or the header"
            raise self._error(cells[i], "node", cause)
        return values.astype(np.int64) - 1

    def _numbers(self, cells: np.ndarray, decimal: str, what: str) -> np.ndarray:
        texts = plain = self.take(cells)
        if decimal == ",":
            # A point then stands between thousands, which must not pass here.
            plain = compute.replace_substring(compute.replace_substring(texts, ".", "_"), ",", ".")
        with contextlib.suppress(pa.ArrowInvalid):
            return as_numpy(plain.cast(pa.float64()))
        values = np.empty(len(cells))
        for i, text in enumerate(texts.to_pylist()):
            try:
                values[i] = to_number(text, decimal)
            except ValueError:
                fix = "From networkx, use write_weighted_edgelist" if "{" in text else "Mend it"
                raise self._error(cells[i], what, f"is not a number. {fix}") from None
        return values

    def _error(self, cell: int, what: str, cause: str) -> Exception:
        line = int(self.lines[np.searchsorted(self.first, cell, side="right") - 1])
        return self.source.error(line, f"the {what} {self.cells[cell].as_py()[:40]!r} {cause}.")


def _starts_with(cells: pa.Array, marks: str, text: str) -> np.ndarray:
    found = np.zeros(len(cells), bool)
    for mark in (mark for mark in marks if mark in text):
        found |= as_numpy(compute.starts_with(cells, mark))
    return found


def _regular(text: str, separator: str) -> tuple[pa.Array, np.ndarray] | None:
    """Return the cells and each row's first, if the text is strict CSV with a row on each line."""
    gap = re.escape(separator)
    cell = rf'(?:"(?:[^"\n]|"")*"|[^"#%\s{gap}](?:[^"\n\t{gap}]*[^"\s{gap}])?)'
    cell += "" if separator == BLANKS else "?"
    strict = compute.match_substring_regex(_strings([text]), rf"^(?:{cell}(?:{gap}{cell})*\n)*$")
    if not strict[0].as_py() or "\n\n" in f"\n{text}":
        return None
    data, width = text.encode(), text.count(separator, 0, text.index("\n")) + 1
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(
                use_threads=False, block_size=len(data), autogenerate_column_names=True
            ),
            csv.ParseOptions(delimiter=separator),
            csv.ConvertOptions(column_types={f"f{i}": pa.string() for i in range(width)}),
        )
    except pa.ArrowInvalid:
        return None
    by_column = pa.concat_arrays([part for column in table.columns for part in column.chunks])
    order = np.arange(len(by_column)).reshape(table.num_columns, -1).T.ravel()
    return by_column.take(_as_arrow(order)), np.arange(0, len(order) + 1, table.num_columns)


def _split_lines(text: str, separator: str) -> tuple[pa.Array, np.ndarray]:
    """Return the cells, without the blanks around them, and each row's first."""
    lines = compute.split_pattern(_strings([text[:-1]]), "\n").values
    if separator == BLANKS:
        rows = compute.ascii_split_whitespace(compute.ascii_trim_whitespace(lines))
        return rows.values, as_numpy(rows.offsets)
    rows = compute.split_pattern(lines, separator)
    padded = any(blank in text for blank in " \t" if blank != separator)
    return compute.ascii_trim(rows.values, " \t") if padded else rows.values, as_numpy(rows.offsets)


def _hide_quoted(text: str, separator: str) -> tuple[str, list[str]]:
    """Return the text with a NUL, which no text has, for each quoted cell; and those cells."""
    gap = r" \t" if separator == BLANKS else re.escape(separator)
    pad, cells = "" if separator == BLANKS else " *+" if separator == "\t" else r"[ \t]*+", []

    def hide(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        cells.append(found[1].replace('""', '"'))
        return "\0"

    quoted = rf'(?<![^\n{gap}]){pad}"((?:[^"]++|"")*+)"(?={pad}[\n{gap}])'
    return re.sub(rf"(?m)^[ \t]*+[#%][ \t].*|{quoted}", hide, text), cells


def split(source: Source, text: str, separator: str, line: int = 1) -> tuple[Rows, int, bool]:
    """Return the rows before any open quotation mark, the next line, and whether that is all."""
    # A byte-order mark turns up at the start of a line when files were joined.
    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    quoted: list[str] = []
    if '"' in text and (table := _regular(text, separator)):
        (cells, starts), text = table, ""
    else:
        text, quoted = _hide_quoted(text, separator) if '"' in text else (text, [])
        cells, starts = _split_lines(text, separator)
    first, widths, lines = starts[:-1], np.diff(starts), line + np.arange(len(starts))
    marks, strays = _starts_with(cells, "#%", text), _starts_with(cells, '"', text)
    if quoted:
        hidden = compute.starts_with(cells, "\0")
        cells, breaks = compute.replace_with_mask(cells, hidden, _strings(quoted)), 0 * marks
        breaks[as_numpy(hidden)] = [cell.count("\n") for cell in quoted]
        lines[1:] += np.cumsum(np.add.reduceat(breaks, first))
    filled = as_numpy(compute.binary_length(cells)) > 0
    count = len(first)
    if not filled.all() or marks.any() or strays.any():
        places = np.arange(len(cells)) - np.repeat(first, widths)
        # Between blanks, a comment may also follow the labels.
        ends = np.where(marks & (places > 1) & (separator == BLANKS), places, len(cells))
        filled &= places < np.repeat(np.minimum.reduceat(ends, first), widths)
        widths = np.maximum.reduceat((places + 1) * filled, first)
        broken = np.logical_or.reduceat(strays & filled, first) & ~marks[first]
        count = int(broken.argmax()) if broken.any() else count
    rows = Rows(source, cells, first, widths, lines[:-1], marks[first])[:count]
    return rows[rows.widths > 0], int(lines[count]), count == len(first)


def read_rows(
    source: Source, separator: str, progress: Progress | None = None, *, skip: int = 0
) -> Iterator[Rows]:
    """Yield a file's rows in blocks, after ``skip`` lines. Comments are among them, as marked."""
    rest, line, tried, ready = "", 1, 0, list[Rows]()
    with ThreadPoolExecutor(1) as pool:
        # A row may lie across blocks. The empty one at the end closes the last row.
        for block in itertools.chain(source.blocks(_BLOCK, progress), [""]):
            rest += block or "\n"
            if line <= skip:
                *skipped, rest = rest.split("\n", skip + 1 - line)
                line += len(skipped)
            # After an open quotation mark, the text is split again only once it has doubled.
            if (end := rest.rfind("\n") + 1) and (end > min(2 * tried, RECORD_LIMIT) or not block):
                # Arrow splits this block while the caller works on the one before.
                splitting = pool.submit(split, source, rest[:end], separator, line)
                yield from ready
                rows, after, whole = splitting.result()
                rest = rest[end:] if whole else rest.split("\n", after - line)[-1]
                ready, line, tried = [rows], after, 0 if whole else len(rest)
            if len(rest) > RECORD_LIMIT and (tried > RECORD_LIMIT or "\n" not in rest):
                hint = "Is a quotation mark left open?" if tried else "Split it."
                raise source.error(line, f"the line is over the limit of 64 MiB. {hint}")
    yield from ready
    if rest:
        raise source.error(line, _BAD_QUOTES)


def data_rows(source: Source, progress: Progress | None = None, *, skip: int = 0) -> Iterator[Rows]:
    """Yield the rows of a file of numbers between blanks, without its comments."""
    return (rows[~rows.marked] for rows in read_rows(source, BLANKS, progress, skip=skip))
