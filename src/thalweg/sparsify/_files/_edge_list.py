"""SNAP and CSV files: two labels and perhaps a weight on each line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from thalweg._io import Source, column_name, decimal_mark, defuse
from thalweg.errors import InputError
from thalweg.sparsify._files._format import ROWS_A_WRITE, Options, spelled
from thalweg.sparsify._files._labels import Labels
from thalweg.sparsify._files._layout import find_layout
from thalweg.sparsify._files._numbers import mark_witnesses, read_weights
from thalweg.sparsify._files._rows import BLANKS, Progress, Rows, read_rows


@dataclass
class _Survey:
    """What the first pass finds, besides the labels. A line of 0 means that there is none."""

    edges: int = 0
    weighted: int = 0
    first_line: int = 0
    bare_line: int = 0
    comment_line: int = 0
    tight_comment_line: int = 0
    first_labels_recur: bool = False
    marks: dict[int, tuple[str, int]] = field(default_factory=dict)

    def note(self, rows: Rows, nodes: np.ndarray, weighted: np.ndarray) -> None:
        def first(lines: np.ndarray) -> int:
            return int(lines[0]) if len(lines) else 0

        self.first_labels_recur |= bool((nodes[0 if self.edges else 1 :] < 2).any())
        self.edges, self.weighted = self.edges + len(rows), self.weighted + int(weighted.sum())
        self.first_line = self.first_line or first(rows.lines)
        self.bare_line = self.bare_line or first(rows.lines[~weighted])
        lines, tight = rows.comments.T
        below = lines > (self.first_line or np.inf)
        self.comment_line = self.comment_line or first(lines[below])
        self.tight_comment_line = self.tight_comment_line or first(lines[tight > 0])


class EdgeList:
    """An edge list. Opening it takes a pass, which settles the labels and the decimal mark."""

    def __init__(self, source: Source, options: Options, progress: Progress, *, csv: bool) -> None:
        self.source, self._layout, self._numbers = source, find_layout(source, options), Labels()
        self._spreadsheet = csv or self._layout.separator in ",;"
        # Only a bare `u v [w]` may leave a weight out. Elsewhere that is an empty cell.
        plain = self._layout.header is None and options.columns is None
        self._optional_weights, survey = plain and not self._spreadsheet, _Survey()
        for rows, nodes, weighted in self._blocks(progress):
            survey.note(rows, nodes, weighted)
            survey.marks |= mark_witnesses(rows, rows.first[weighted] + self._layout.columns[-1])
        self.labels, self._n_edges = self._numbers.names(), survey.edges
        self._decimal = options.decimal or self._decimal_mark(survey)
        self._check_weights(survey, plain=plain)
        self._check_rows(survey, options)

    def _blocks(self, progress: Progress) -> Iterator[tuple[Rows, np.ndarray, np.ndarray]]:
        """Yield rows of edges, their nodes, and which have a cell for the weight."""
        layout = self._layout
        ends = np.array(layout.columns[:2])
        for rows in read_rows(self.source, layout.separator, progress, skip=layout.skip):
            rows.refuse(rows.widths <= ends.max(), "is not an edge, which needs two labels.")
            rows.refuse(
                rows.widths > layout.width,
                f"has more than {layout.width} cells. Put quotation marks around a cell that holds "
                "the separator, or pass --separator.",
            )
            rows = self._without_headers(rows)
            cells = np.column_stack([rows.first + column for column in ends])
            sizes = rows.sizes(cells)
            rows.refuse((sizes[:, 0] == 0) | (sizes[:, 1] == 0), "has an empty label. Mend it.")
            nodes = self._numbers.number(rows, cells.ravel()).reshape(-1, 2)
            yield rows, nodes, (rows.widths > layout.columns[-1]) & (len(layout.columns) > 2)

    def _without_headers(self, rows: Rows) -> Rows:
        """Drop the repeats of the header that joining files leaves."""
        header, ends = self._layout.header, self._layout.columns[:2]
        if header is None or max(ends) >= len(header):
            return rows
        alike = np.arange(len(rows))
        for column in ends:
            name = header[column].encode()
            alike = alike[rows.sizes(rows.first[alike] + column) == len(name)]
            for place, byte in enumerate(name):
                if not len(alike):
                    return rows
                alike = alike[rows.text[rows.ends[rows.first[alike] + column] + place] == byte]
        names = list(map(column_name, header))
        repeats = [i for i in alike.tolist() if list(map(column_name, rows.row(i))) == names]
        if not repeats:
            return rows
        self.source.notify(f"{self.source.path}: repeats its header; no repeat is read as an edge.")
        return rows[np.delete(np.arange(len(rows)), repeats)]

    def _decimal_mark(self, survey: _Survey) -> str:
        try:
            return decimal_mark(cell for cell, _ in survey.marks.values())
        except InputError as error:
            raise self.source.error(survey.marks[max(survey.marks)][1], str(error)) from None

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
        if open_question and dense and not survey.first_labels_recur:
            source.notify(
                f"{source.path}, line {survey.first_line}: read as an edge, though its labels "
                "never come again. Pass --header if it is one."
            )

    def batches(self, progress: Progress) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield pairs and their weights."""
        count = 0
        for rows, nodes, weighted in self._blocks(progress):
            count, weights = count + len(rows), np.ones(len(rows))
            if self._numbers.count > len(self.labels):
                break
            cells = rows.first[weighted] + self._layout.columns[-1]
            weights[weighted] = read_weights(rows, cells, self._decimal)
            yield nodes, weights
        if (count, self._numbers.count) != (self._n_edges, len(self.labels)):
            raise self.source.error(None, "changed while it was being read. Run again.")

    def _cells(self, texts: list[str]) -> list[str]:
        separator = self._layout.separator
        if self._spreadsheet and (safe := list(map(defuse, texts))) != texts:
            self.source.notify("Labels that a spreadsheet would run as formulas got a ' in front.")
            texts = safe
        inner = r" \t" if separator == BLANKS else re.escape(separator) + '"' * self._spreadsheet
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
