"""An order of a large graph's edges in which products with its Laplacian stay in the cache."""

import numpy as np

from thalweg.sparsify._edges import PAIRS, Edges
from thalweg.sparsify._machine import loop

# Up to this many nodes, their rows are near enough in any order.
_FEW = 2**14
# Nodes fall into at most 2**_BITS ranges. With more, the sort itself would miss the cache.
_BITS = 5


@loop
def _sort(
    nodes: np.ndarray, weights: np.ndarray, shift: int, places: np.ndarray,
    out: tuple[np.ndarray, ...],
) -> None:  # fmt: skip
    """Sort by counting. ``places`` starts at zero, with one more entry than there are tiles."""
    new_nodes, new_weights = out
    for edge in range(len(weights)):
        places[((nodes[2 * edge] >> shift) << _BITS | nodes[2 * edge + 1] >> shift) + 1] += 1
    for tile in range(1, len(places)):
        places[tile] += places[tile - 1]
    for edge in range(len(weights)):
        u, v = nodes[2 * edge], nodes[2 * edge + 1]
        tile = (u >> shift) << _BITS | v >> shift
        at, places[tile] = places[tile], places[tile] + 1
        new_nodes[2 * at], new_nodes[2 * at + 1], new_weights[at] = u, v, weights[edge]


def tiled(graph: Edges, n_nodes: int) -> Edges:
    """Return the graph, without variances, with edges between the same two ranges side by side."""
    if n_nodes <= _FEW:
        return graph
    out = np.empty_like(graph.nodes), np.empty_like(graph.weights)
    shift = (n_nodes - 1).bit_length() - _BITS
    _sort(graph.nodes, graph.weights, shift, np.zeros(4**_BITS + 1, np.int64), out)
    return Edges.exact(PAIRS, *out)
