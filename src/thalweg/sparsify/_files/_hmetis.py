"""hMETIS files: a header, a line of nodes for each hyperedge, and perhaps node weights."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from thalweg._io import Source
from thalweg.sparsify._edges import offsets
from thalweg.sparsify._files._format import ROWS_A_WRITE, incidence_of, read_sizes, spelled
from thalweg.sparsify._files._rows import Progress, Rows, data_rows


class HMetis:
    """A hypergraph. Its node weights are passed through as they were written."""

    def __init__(self, source: Source) -> None:
        form = "the numbers of hyperedges and of nodes, and perhaps a code"
        self._line, sizes = read_sizes(source, range(2, 4), form)
        self._n_edges, n_nodes, code = [*sizes, 0][:3]
        if code not in (0, 1, 10, 11):
            raise source.error(self._line, f"the code must be 1, 10 or 11, and is {code}.")
        self.source, self.labels = source, range(1, n_nodes + 1)
        self._weighted, self._n_node_weights = code % 10, n_nodes if code >= 10 else 0
        self._node_weights: list[str] = []

    def batches(self, progress: Progress) -> Iterator[tuple[sparse.csr_array, np.ndarray | None]]:
        """Yield incidence matrices and their weights."""
        left, self._node_weights = self._n_edges, []
        for block in data_rows(self.source, progress, skip=self._line):
            rows, ranks = block[:left], block.widths[:left] - self._weighted
            rows.refuse(ranks == 0, "has a weight and no nodes. Does the header count too many?")
            starts = offsets(ranks)
            cells = np.arange(starts[-1]) + np.repeat(
                rows.first + self._weighted - starts[:-1], ranks
            )
            nodes = rows.nodes(cells, len(self.labels))
            weights = rows.weights(rows.first) if self._weighted else None
            self._take_node_weights(block[left:])
            left -= len(rows)
            yield incidence_of(ranks, nodes, len(self.labels)), weights
        if missing := left + self._n_node_weights - len(self._node_weights):
            cause = f"promises more lines than there are: {missing} are missing. Is it cut short?"
            raise self.source.error(self._line, cause)

    def _take_node_weights(self, rows: Rows) -> None:
        room = self._n_node_weights - len(self._node_weights)
        rows.refuse(np.arange(len(rows)) >= room, "is beyond the lines that the header counts.")
        rows.refuse(rows.widths != 1, "is not one node's weight. Does the header count too few?")
        rows.weights(rows.first)
        self._node_weights += rows.take(rows.first).to_pylist()

    def lines(self, edges: sparse.csr_array, weights: np.ndarray) -> Iterator[str]:
        """Yield the hyperedges with their weights, and the node weights that were read."""
        if (weights != np.floor(weights)).any():
            self.source.notify(
                "Some weights are fractions. If a tool needs whole ones, pass --round-weights."
            )
        yield f"{len(weights)} {len(self.labels)} {11 if self._node_weights else 1}\n"
        for begin in range(0, len(weights), ROWS_A_WRITE):
            some, numbers = (
                edges[begin : begin + ROWS_A_WRITE],
                spelled(weights[begin : begin + ROWS_A_WRITE]),
            )
            nodes, spans = (
                list(map(str, (some.indices + 1).tolist())),
                itertools.pairwise(some.indptr.tolist()),
            )
            yield "".join(
                f"{w} {' '.join(nodes[a:b])}\n" for w, (a, b) in zip(numbers, spans, strict=True)
            )
        yield "".join(f"{weight}\n" for weight in self._node_weights)
