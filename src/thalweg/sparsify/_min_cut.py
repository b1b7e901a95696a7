"""The minimum cut of a stream in space ``n / epsilon``, where a sparsifier takes its square."""

import math
from typing import Any, Self

import numpy as np

from thalweg.errors import InputError
from thalweg.sparsify._cut import minimum_cut
from thalweg.sparsify._input import add_weight, read_pairs
from thalweg.sparsify._reduce import match_degrees
from thalweg.sparsify._settings import check_nodes, check_options
from thalweg.sparsify._store import Store

_CALIBRATION = 2


class MinCutSketch:
    """Finds a nearly minimum cut of a stream of edges, and stores ``8 n / epsilon`` of them.

    It need not keep all cuts, only the few light ones. A single node's is known exactly, by its
    degree. Any other light cut parts two groups, so its edges have a resistance that the degrees do
    not explain. That part of the resistance counts ``1 / epsilon`` times in the sampling, which
    keeps about ``1 / epsilon**2`` edges of each such cut.

    Args:
        n_nodes: Node ids are below this.
        epsilon: The relative error to aim for, at most 1. It is a calibration, and no guarantee.
        seed: The source of all coins.

    Raises:
        ValueError: If an option is out of range, or there are fewer than 2 nodes.

    Example:
        >>> pairs = np.transpose(np.triu_indices(300, 1))
        >>> sketch = MinCutSketch(600, epsilon=0.1).update(pairs).update(pairs + 300)
        >>> value, side = sketch.update([[0, 300], [1, 301]]).min_cut()
        >>> value, int(side.sum()), sketch.n_stored <= 8 * 600 / 0.1
        (2.0, 300, True)
    """

    def __init__(self, n_nodes: int, *, epsilon: float, seed: int = 0) -> None:
        check_options(None, epsilon, None, seed)
        check_nodes(n_nodes)
        if n_nodes < 2:
            raise InputError("A cut needs at least 2 nodes, and the graph has 1.")
        self._n_nodes, self._total = int(n_nodes), 0.0
        budget = math.ceil(_CALIBRATION * n_nodes / epsilon)
        self._store = Store(self._n_nodes, budget, int(seed), hyper=False, focus=1 / epsilon)

    @property
    def n_stored(self) -> int:
        """The edges in memory."""
        return len(self._store)

    def update(self, edges: Any, weights: Any = None) -> Self:
        """Take the stream's next edges, as :meth:`GraphSparsifier.update` does."""
        arrivals = read_pairs(edges, weights, self._n_nodes)
        self._total = add_weight(self._total, arrivals)
        for batch in arrivals:
            self._store.add(batch)
        return self

    def min_cut(self) -> tuple[float, np.ndarray]:
        """Return the cut's weight, and a mask of its smaller side. The stream goes on."""
        edges, degrees = self._store.contents()
        value, side = minimum_cut(match_degrees(edges, degrees), self._n_nodes)
        if side.sum() == 1 or degrees.min() < value:
            return float(degrees.min()), np.arange(self._n_nodes) == degrees.argmin()
        return value, side
