"""SNAP and CSV files: two labels and perhaps a weight on each line."""

import re
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

from thalweg._io import (
    Source,
    any_number,
    column_name,
    decimal_mark,
    escape_formula,
    proven_mark,
    storage_errors,
    witnesses,
)
from thalweg.errors import InputError
from thalweg.sparsify._files._format import ROWS_A_WRITE, Options, spelled
from thalweg.sparsify._files._layout import find_layout, names_ends
from thalweg.sparsify._files._rows import BLANKS, Progress, Rows, as_numpy, read_rows

_EDGES_A_BATCH = 2**17


@dataclass
class _Survey:
    """What reading finds, besides the edges. A line of 0 means that there is none."""

    edges: int = 0
    weighted: int = 0
    first_line: int = 0
    bare_line: int = 0
    comment_line: int = 0
    tight_comment_line: int = 0
    # Of the two labels of the first edge.
    first_uses: int = 0
    # A few weights that tell the decimal mark, each with its line.
    marks: dict[str, int] = field(default_factory=dict)

    def note_marks(self, rows: Rows, places: np.ndarray, separator: str) -> None:
        """Keep the weights that say something new about the decimal mark."""
        try:
            mark = decimal_mark([list(self.marks)], separator)
            settled = {mark} & set("".join(self.marks))
        except InputError:
            settled = set()

        def has_other_mark(texts: pa.Array) -> bool:
            text = texts.buffers()[2].to_pybytes()
            return any(mark.encode() in text for mark in {".", ","} - settled)

        # Searching all cells is faster than picking out the weights, and usually finds nothing.
        if not self.weighted or (has_other_mark(rows.cells) and has_other_mark(rows.take(places))):
            cells = rows.take(places).to_pylist()
            for cell in [cell for cell in witnesses(cells) if cell in cells]:
                self.marks.setdefault(cell, int(rows.lines[cells.index(cell)]))
            self.marks = {cell: self.marks[cell] for cell in witnesses(self.marks)}


def _first(lines: np.ndarray) -> int:
    return int(lines[0]) if len(lines) else 0


class EdgeList:
    """An edge list, which is read when it is opened.

    No sparsifier can start before the nodes are counted, so the edges wait in temporary files with
    no name: 8 bytes for a pair of numbered labels, and 8 for a weight.
    """

    def __init__(self, source: Source, options: Options, progress: Progress, *, csv: bool) -> None:
        self.source, self._layout = source, find_layout(source, options)
        self._spreadsheet = csv or self._layout.separator in ",;"
        # Only a bare `u v [w]` may leave a weight out. Elsewhere that is an empty cell.
        plain = self._layout.header is None and options.columns is None
        self._optional_weights = plain and not self._spreadsheet
        self._decimal = options.decimal or "."
        with storage_errors(Path(tempfile.gettempdir())):
            self._pairs, self._weights = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
            for file in (self._pairs, self._weights):
                # batches() closes them, but an error may come first.
                weakref.finalize(self, file.close)
            survey = self._read(options, progress)
        self._check_weights(survey, plain=plain)
        self._check_rows(survey, options)
        self._n_edges = survey.edges

    def _read(self, options: Options, progress: Progress) -> _Survey:
        layout, survey = self._layout, _Survey()
        known, waiting = pa.nulls(0, pa.large_string()), list[pa.Array]()
        for file in (self._pairs, self._weights):
            file.truncate(file.seek(0))
        for block in read_rows(self.source, layout.separator, progress, skip=layout.skip):
            rows = self._edges(block, survey)
            ends = rows.take(np.stack([rows.first + at for at in layout.columns[:2]], 1).ravel())
            if not (filled := as_numpy(compute.binary_length(ends)) > 0).all():
                rows.refuse(~(filled[::2] & filled[1::2]), "has an empty label. Mend it.")
            waiting.append(ends.cast(pa.large_string()))
            # The known labels are hashed anew each time, so many new cells share that cost.
            if sum(map(len, waiting)) >= 8 * len(known):
                known, waiting = self._number(known, waiting, survey), []
            weighted = (rows.widths > layout.columns[-1]) & (len(layout.columns) > 2)
            heavy, weights = rows[weighted], np.ones(len(rows))
            cells = heavy.first + layout.columns[-1]
            if options.decimal is None and len(cells):
                survey.note_marks(heavy, cells, layout.separator)
                if self._decimal == "." and "," in map(proven_mark, survey.marks):
                    self._decimal = self._decimal_mark(survey)
                    return self._read(options, progress)
            weights[weighted] = heavy.weights(cells, self._decimal)
            self._weights.write(weights.data)
            survey.edges, survey.weighted = survey.edges + len(rows), survey.weighted + len(heavy)
            survey.bare_line = survey.bare_line or _first(rows.lines[~weighted])
        self.labels: list[str] = self._number(known, waiting, survey).to_pylist()
        self._decimal = options.decimal or self._decimal_mark(survey)
        if other := set("".join(survey.marks)) & {".", ","} - {self._decimal}:
            mark = other.pop()
            self.source.notify(f"{self.source.path}: took {mark!r} for a mark between thousands.")
        return survey

    def _number(self, known: pa.Array, cells: list[pa.Array], survey: _Survey) -> pa.Array:
        """Store the cells' numbers, which go by first use, and return all labels so far."""
        encoded = compute.dictionary_encode(pa.concat_arrays([known, *cells]))
        numbers = as_numpy(encoded.indices)[len(known) :]
        survey.first_uses += int(np.count_nonzero(numbers < 2))
        self._pairs.write(numbers.data)
        return encoded.dictionary

    def _edges(self, block: Rows, survey: _Survey) -> Rows:
        """Return the rows that are edges, without comments and repeats of the header."""
        layout, comments = self._layout, block.marked.copy()
        for i in np.flatnonzero(comments).tolist():
            cells, line = block.row(i), int(block.lines[i])
            tight = bool(cells[0][1:2].strip())
            comments[i] = not (tight and self._is_edge(cells, line))
            if tight and comments[i] and layout.header is None:
                survey.tight_comment_line = survey.tight_comment_line or line
        # A fence is left over when the list was pasted from Markdown.
        for i in np.flatnonzero(block.widths == 1).tolist():
            comments[i] |= block.row(i)[0].startswith("```")
        rows = block[~comments]
        survey.first_line = survey.first_line or _first(rows.lines)
        late = block.lines[comments & (block.lines > (layout.skip or survey.first_line or np.inf))]
        survey.comment_line = survey.comment_line or _first(late)
        rows.refuse(
            rows.widths <= max(layout.columns[:2]), "is not an edge, which needs two labels."
        )
        rows.refuse(
            rows.widths > layout.width,
            f"has more than {layout.width} cells. Put quotation marks around a cell that holds "
            "the separator, or pass --separator.",
        )
        return self._without_headers(rows)

    def _is_edge(self, cells: list[str], line: int) -> bool:
        """Whether a row that begins like a comment, as a hashtag does, is an edge all the same."""
        layout = self._layout
        if not max(layout.columns[:2]) < len(cells) <= layout.width:
            return False
        weights = [
            cells[at] if at < len(cells) else "?"
            for at in layout.columns[2:]
            if at < layout.usual_width
        ]
        if any(any_number(weight) is None for weight in weights):
            return False
        hashtag = re.fullmatch(r"#[^\W\d]\w*", cells[0]) and not names_ends(cells)
        if layout.header is None and layout.separator in ",;" and hashtag:
            raise self.source.error(
                line,
                "may be a comment or an edge. Put a header such as source,target above the edges, "
                "or a space after the mark of a comment.",
            )
        return layout.header is not None

    def _without_headers(self, rows: Rows) -> Rows:
        """Drop the repeats of the header that joining files leaves."""
        header, column = self._layout.header, self._layout.columns[0]
        if header is None or column >= len(header):
            return rows
        alike = as_numpy(compute.starts_with(rows.take(rows.first + column), header[column]))
        names, rows_alike = list(map(column_name, header)), np.flatnonzero(alike)
        sizes = as_numpy(compute.utf8_length(rows.take(rows.first[rows_alike] + column)))
        rows_alike = rows_alike[sizes == len(header[column])]
        repeats = [i for i in rows_alike if list(map(column_name, rows.row(i))) == names]
        if not repeats:
            return rows
        self.source.notify(f"{self.source.path}: repeats its header; no repeat is read as an edge.")
        return rows[np.delete(np.arange(len(rows)), repeats)]

    def _decimal_mark(self, survey: _Survey) -> str:
        try:
            return decimal_mark([list(survey.marks)], self._layout.separator)
        except InputError as error:
            line = max(line for cell, line in survey.marks.items() if cell in str(error))
            raise self.source.error(line, str(error)) from None

    def _check_weights(self, survey: _Survey, *, plain: bool) -> None:
        expected = survey.weighted or (not plain and len(self._layout.columns) > 2)
        if not expected or not survey.bare_line:
            return
        if not self._optional_weights:
            raise self.source.error(
                survey.bare_line, "the weight is missing. Give one, or remove the line."
            )
        self.source.notify(
            f"{self.source.path}, line {survey.bare_line}: has no weight, though other lines have. "
            f"Each such line ({survey.edges - survey.weighted:,} in all) weighs 1."
        )

    def _check_rows(self, survey: _Survey, options: Options) -> None:
        """Speak up where a line may have been meant otherwise than it was read."""
        source = self.source
        if not survey.edges:
            raise source.error(None, "has no edges.")
        marked = next((label for label in self.labels if label[0] in "#%"), None)
        if marked and survey.tight_comment_line:
            raise source.error(
                survey.tight_comment_line,
                f"may be a comment or an edge, since the file has labels such as {marked[:40]!r}. "
                "Put quotation marks around a label that begins a line with # or %, and a space "
                "after the mark of a comment.",
            )
        decimals = {label[:-2] for label in self.labels if label.endswith(".0")}
        if twins := sorted(decimals.intersection(self.labels)):
            source.notify(
                f"{source.path}: labels are text, so {twins[0]!r} and {twins[0] + '.0'!r} differ."
            )
        if survey.comment_line:
            source.notify(
                f"{source.path}: left out line {survey.comment_line} and any other comments."
            )
        open_question = (
            options.header is None and self._layout.header is None and not survey.weighted
        )
        dense = survey.edges > 2 * len(self.labels)
        if open_question and dense and survey.first_uses <= 2:
            source.notify(
                f"{source.path}, line {survey.first_line}: read as an edge, though its labels "
                "never come again. Pass --header if it is one."
            )

    def batches(self, progress: Progress) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield pairs and their weights, once."""
        with self._pairs as pairs, self._weights as weights:
            pairs.seek(weights.seek(0))
            for done in range(0, self._n_edges, _EDGES_A_BATCH):
                progress(done / self._n_edges)
                yield (
                    np.fromfile(pairs, np.int32, 2 * _EDGES_A_BATCH).reshape(-1, 2),
                    np.fromfile(weights, np.float64, _EDGES_A_BATCH),
                )

    def _cells(self, texts: list[str]) -> list[str]:
        separator = self._layout.separator
        if self._spreadsheet and (safe := list(map(escape_formula, texts))) != texts:
            self.source.notify("Labels that a spreadsheet would run as formulas got a ' in front.")
            texts = safe
        inner = (
            r" \t"
            if separator == BLANKS
            else re.escape(separator) + ('"' if self._spreadsheet else "")
        )
        risky = re.compile(rf'^["#%\s\ufeff]|\s$|[\n{inner}]')
        return [
            '"' + text.replace('"', '""') + '"' if risky.search(text) else text for text in texts
        ]

    def lines(self, edges: np.ndarray, weights: np.ndarray) -> Iterator[str]:
        """Yield the two labels and the weight of each edge, under the header if there was one."""
        layout, labels = self._layout, self._cells(self.labels)
        if layout.header is not None:
            names = [layout.header[i] if i < len(layout.header) else "" for i in layout.columns]
            yield layout.separator.join(self._cells([*names, "weight"][:3])) + "\n"
        decimal = "." if layout.separator == "," else self._decimal
        for begin in range(0, len(weights), ROWS_A_WRITE):
            # Two lists, since one for each edge would keep the garbage collector busy.
            ends, gap = edges[begin : begin + ROWS_A_WRITE].T.tolist(), layout.separator
            numbers = spelled(weights[begin : begin + ROWS_A_WRITE])
            yield "".join(
                f"{labels[u]}{gap}{labels[v]}{gap}{number.replace('.', decimal)}\n"
                for u, v, number in zip(*ends, numbers, strict=True)
            )
