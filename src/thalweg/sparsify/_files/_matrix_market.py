"""MatrixMarket files. SciPy writes them, but can only read one whole, so we stream the entries."""

import io
from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.io import mmwrite

from thalweg._io import Source
from thalweg.sparsify._files._format import read_sizes
from thalweg.sparsify._files._rows import Progress, data_rows

BANNER = "%%matrixmarket"


class MatrixMarket:
    """A square coordinate matrix. A general one stands for ``(A + A.T) / 2``."""

    def __init__(self, source: Source) -> None:
        words = next(source.lines(), "").casefold().split()
        if (
            words[:3] != [BANNER, "matrix", "coordinate"]
            or len(words) != 5
            or words[3] not in ("real", "double", "integer", "unsigned-integer", "pattern")
            or words[4] not in ("general", "symmetric")
        ):
            raise source.error(
                1,
                "expected '%%MatrixMarket matrix coordinate', then real, integer or pattern, then "
                f"general or symmetric; found {' '.join(words)[:80]!r}.",
            )
        self.source, self._pattern, self._general = (
            source,
            words[3] == "pattern",
            words[4] == "general",
        )
        form = "the numbers of rows, columns and entries"
        self._line, sizes = read_sizes(source, range(3, 4), form)
        n_nodes, columns, self._entries = sizes
        if n_nodes != columns:
            raise source.error(self._line, f"is {n_nodes} by {columns}, but a graph's is square.")
        self.labels = range(1, n_nodes + 1)

    def batches(self, progress: Progress) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield pairs and their weights."""
        left, width, above, below = self._entries, 2 if self._pattern else 3, False, False
        for rows in data_rows(self.source, progress, skip=self._line):
            rows.refuse(rows.widths != width, f"is not an entry, which has {width} numbers here.")
            rows[left:].refuse(
                np.ones(len(rows[left:])), f"is beyond the header's {self._entries} entries."
            )
            cells = (rows.first[:, None] + np.arange(2)).ravel()
            pairs = rows.nodes(cells, len(self.labels)).reshape(-1, 2)
            weights = np.ones(len(rows)) if self._pattern else rows.weights(rows.first + 2)
            above |= bool((pairs[:, 0] < pairs[:, 1]).any())
            below |= bool((pairs[:, 0] > pairs[:, 1]).any())
            left -= len(rows)
            yield pairs, weights / 2 if self._general else weights
        if left:
            raise self.source.error(
                self._line,
                f"promises {self._entries} entries, and {left} are missing. Is it cut short?",
            )
        if self._general and above != below:
            self.source.notify(
                f"{self.source.path}: is general but fills one triangle, so each weight is halved. "
                "Write symmetric in its first line to keep them."
            )

    def lines(self, edges: np.ndarray, weights: np.ndarray) -> Iterator[str]:
        """Yield a real symmetric matrix."""
        lower = sparse.coo_array(
            (weights, (edges[:, 1], edges[:, 0])), shape=[len(self.labels)] * 2
        )
        mmwrite(text := io.BytesIO(), lower, field="real", symmetry="symmetric")
        yield text.getvalue().decode()
