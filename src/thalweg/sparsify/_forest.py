"""Spanning forests and components, and the split of a graph whose weights span too many digits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from thalweg.sparsify._edges import NODE, PAIRS, Edges, span
from thalweg.sparsify._machine import loop, part

# Both are fractions of the total weight. Potentials grow as the root of the ratio, so float64 still
# has six digits for the heavy edges across a cut of _FAINT. Compared with such a cut, an edge of
# _SOLID acts as a short circuit.
_FAINT, _SOLID = 1e-20, 1e-14


@part
def _root(parents: np.ndarray, node: np.uint32) -> np.uint32:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@loop
def _unite(
    starts: np.ndarray, nodes: np.ndarray, order: np.ndarray, parents: np.ndarray, used: np.ndarray
) -> None:
    apart = len(parents) - 1
    for edge in order:
        begin, end = span(starts, edge)
        first = _root(parents, nodes[begin])
        for i in range(begin + 1, end):
            other = _root(parents, nodes[i])
            if other != first:
                parents[max(first, other)] = min(first, other)
                first, used[edge] = min(first, other), True
                apart -= 1
        if apart == 0:
            break
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


def spanning_forest(
    edges: Edges, n_nodes: int, order: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return which edges, taken in ``order``, joined components, and each node's smallest root."""
    roots, used = np.arange(n_nodes, dtype=NODE), np.zeros(len(edges), bool)
    _unite(
        edges.starts, edges.nodes, np.arange(len(edges)) if order is None else order, roots, used
    )
    return used, roots


def heavy_first(weights: np.ndarray) -> np.ndarray:
    """Return an order of falling weight, up to a factor of 2, in linear time."""
    exponents = np.right_shift(
        weights.view(np.int64), 52, out=np.empty(len(weights), np.uint16), casting="unsafe"
    )
    return np.argsort(~exponents, kind="stable")


def renumbered(roots: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each node's component as a number from 0, and how many there are."""
    numbers = np.cumsum(roots == np.arange(len(roots)))
    return (numbers[roots] - 1).astype(NODE), int(numbers[-1])


def contracted(graph: Edges, classes: np.ndarray) -> Edges:
    """Return the graph with each node replaced by its class, less the loops that this makes."""
    ends = classes[graph.nodes]
    between = np.flatnonzero(ends[::2] != ends[1::2])
    return Edges(PAIRS, ends, graph.weights, graph.variance).take(between)


@dataclass(frozen=True)
class Scale:
    """A graph, as far as float64 can solve it at once.

    Attributes:
        graph: Its edges, with weights that are shares of ``total``.
        total: Their weight.
        forest: Which edges make a heavy spanning forest, without those that are too faint.
        roots: The components of that forest.
        above: Each node's number at the next scale, where the solid edges are contracted. None if
            no faint edge joins two components.
    """

    graph: Edges
    total: float
    forest: np.ndarray
    roots: np.ndarray
    above: np.ndarray | None


def scales(graph: Edges, n_nodes: int) -> Iterator[Scale]:
    """Yield a graph's scales from heavy to faint. Most graphs have one."""
    while True:
        total = float(graph.weights.sum()) or 1.0
        shares = Edges(PAIRS, graph.nodes, graph.weights / total, graph.variance)
        order = heavy_first(graph.weights)
        forest, roots = spanning_forest(graph, n_nodes, order)
        if shares.weights[forest].min(initial=1.0) >= _FAINT:
            yield Scale(shares, total, forest, roots, None)
            return
        falling = shares.weights[order]
        forest, roots = spanning_forest(graph, n_nodes, order[falling >= _FAINT])
        above, n_nodes = renumbered(spanning_forest(graph, n_nodes, order[falling >= _SOLID])[1])
        yield Scale(shares, total, forest, roots, above)
        graph = contracted(graph, above)
