"""What every format offers, and the options of reading."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from thalweg._io import Source
from thalweg.sparsify._edges import offsets
from thalweg.sparsify._files._rows import Progress, data_rows

ROWS_A_WRITE = 2**15


@dataclass(frozen=True)
class Options:
    """What a user may settle about an edge list. None leaves it to the reader."""

    separator: str | None = None
    header: bool | None = None
    columns: list[str] | None = None
    decimal: str | None = None


class GraphFile(Protocol):
    """A file whose nodes are known, ready to be streamed, and to be written again."""

    source: Source

    @property
    def labels(self) -> Sequence[Any]:
        """What the file calls each node."""

    def batches(self, progress: Progress) -> Iterator[tuple[Any, np.ndarray | None]]:
        """Yield the arguments for a sparsifier's ``update``."""

    def lines(self, edges: Any, weights: np.ndarray) -> Iterator[str]:
        """Yield the text of a file like this one, for pairs or for an incidence matrix."""


def spelled(weights: np.ndarray) -> list[str]:
    """Return the shortest text that reads back as each weight.

    Example:
        >>> spelled(np.array([3.0, 0.1, 1e-30]))
        ['3', '0.1', '1e-30']
    """
    return [repr(weight).removesuffix(".0") for weight in weights.tolist()]


def incidence_of(ranks: np.ndarray, nodes: np.ndarray, n_nodes: int) -> sparse.csr_array:
    """Return the matrix of hyperedges whose nodes are listed in turn."""
    entries = np.ones(len(nodes), bool), nodes, offsets(ranks)
    return sparse.csr_array(entries, shape=(len(ranks), n_nodes))


def read_sizes(source: Source, counts: range, form: str) -> tuple[int, list[int]]:
    """Return the line and the whole numbers of the first row, which says how large a file is."""
    rows = next((rows for rows in data_rows(source) if len(rows)), None)
    if rows is None:
        raise source.error(None, f"has no header. It must begin with {form}.")
    cells, line = rows.row(0), int(rows.lines[0])
    if len(cells) not in counts or not all(cell.isdecimal() and len(cell) < 19 for cell in cells):
        raise source.error(line, f"expected {form}, found {' '.join(cells)[:60]!r}.")
    return line, [int(cell) for cell in cells]
