"""A sketch of effective resistances, with twelve numbers per node.

With F the solver's random currents and ``Y = L⁺ F``, let ``Z = D⁻¹ A Y``. Then
``R(u, v) ≈ 1/d_u + 1/d_v + ‖Z_u - Z_v‖²``, whose mean is ``R + 2 w_uv / (d_u d_v)``. The local
part is exact, so a few columns do.

A sketch has a row for each node. If the graph has more scales, their rows follow.
"""

import numpy as np

from thalweg.sparsify._coins import Key, coins, make_key
from thalweg.sparsify._edges import PAIRS, Edges, span
from thalweg.sparsify._forest import scales
from thalweg.sparsify._machine import COLUMNS, loop, part, prefetch
from thalweg.sparsify._solver import Solver

# What follows Z in a row: 1/d, the component, the scale's total weight, and the node's row at the
# next scale (0 at the last).
_LOCAL, _COMPONENT, _TOTAL, ABOVE, WIDTH = range(COLUMNS, COLUMNS + 5)
NO_SKETCH = np.empty((0, WIDTH))
# Every cut, however faint, holds an energy of about 1, so this leaves none of them unsolved.
_TOLERANCE = 0.1
# Where the far part is over _THIN times the local one, the pair lies across a thin cut. Such a cut
# has a noisy score, and gains nothing from the pivotal draw or from degree matching. They are few,
# so each can have more edges.
_THIN, _SURCHARGE = 2.0, 3.0
_CLIQUE_RANK, _EXACT_RANK, _BALANCING_ROUNDS = 8, 32, 2
_AHEAD = 16
_TINY = np.finfo(float).smallest_subnormal


@part
def _pair_leverage(sketch: np.ndarray, u: np.uint32, v: np.uint32, weight: float) -> float:
    while sketch[u, _COMPONENT] != sketch[v, _COMPONENT]:
        if sketch[u, ABOVE] == 0:
            return np.inf
        u, v = np.uint32(sketch[u, ABOVE]), np.uint32(sketch[v, ABOVE])
    local, far = sketch[u, _LOCAL] + sketch[v, _LOCAL], 0.0
    for column in range(COLUMNS):
        far += (sketch[u, column] - sketch[v, column]) ** 2
    surcharge = _SURCHARGE * max(0.0, far - _THIN * local)
    return weight / sketch[u, _TOTAL] * (local + far + surcharge)


@part
def _wide_leverage(sketch: np.ndarray, nodes: np.ndarray, weight: float) -> float:
    hubs, first, second = range(len(nodes)), 0.0, 0.0
    bounded = len(nodes) > _EXACT_RANK
    if bounded:
        # Resistance is a metric, so the two greatest from one node bound every pair's. The node of
        # greatest degree adds least of its own.
        hub = 0
        for i in range(len(nodes)):
            if sketch[nodes[i], _LOCAL] < sketch[nodes[hub], _LOCAL]:
                hub = i
        hubs = range(hub, hub + 1)
    for i in hubs:
        for j in range(0 if bounded else i + 1, len(nodes)):
            if i != j:
                value = _pair_leverage(sketch, nodes[i], nodes[j], weight)
                first, second = max(first, value), max(second, min(first, value))
    return first + second if bounded else first


@part
def leverage(sketch: np.ndarray, nodes: np.ndarray, begin: int, end: int, weight: float) -> float:
    """Return a weight times the greatest resistance among ``nodes[begin:end]``."""
    if end - begin == 2:
        return _pair_leverage(sketch, nodes[begin], nodes[begin + 1], weight)
    return _wide_leverage(sketch, nodes[begin:end], weight)


@part
def look_ahead(sketch: np.ndarray, nodes: np.ndarray, place: int) -> None:
    """Start to fetch the rows of two nodes that come soon after ``nodes[place]``."""
    place = min(place + _AHEAD, len(nodes) - 2)
    for node in (nodes[place], nodes[place + 1]):
        # A row lies on two cache lines.
        prefetch(sketch, node)
        prefetch(sketch[node], WIDTH - 1)


@loop
def _score(
    sketch: np.ndarray, starts: np.ndarray, nodes: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for edge in range(len(weights)):
        if weights[edge] > 0:
            begin, end = span(starts, edge)
            look_ahead(sketch, nodes, end)
            out[edge] = leverage(sketch, nodes, begin, end, weights[edge])


def leverages(sketch: np.ndarray, edges: Edges) -> np.ndarray:
    """Return each edge's weight times its resistance, which is infinite between components."""
    if not len(sketch):
        return np.where(edges.weights > 0, np.inf, 0.0)
    out = np.zeros(len(edges))
    _score(sketch, edges.starts, edges.nodes, edges.weights, out)
    return out


def _sketch_graph(graph: Edges, n_nodes: int, key: Key) -> np.ndarray:
    blocks: list[np.ndarray] = []
    for scale in scales(graph, n_nodes):
        inside, forest, rows = scale.graph, scale.forest, np.zeros((len(scale.roots), WIDTH))
        blocks.append(rows)
        if scale.above is not None:
            rows[:, ABOVE] = scale.above + float(sum(map(len, blocks)))
            ends = scale.roots[inside.nodes]
            chosen = np.flatnonzero((ends[::2] == ends[1::2]) & (inside.weights > 0))
            inside, forest = inside.take(chosen), forest[chosen]
        solver = Solver(inside, len(rows), forest, key)
        y, residual = solver.solve(solver.currents, absolute=_TOLERANCE)
        local = solver.inverse_degrees
        # A Y = D Y - L Y, and L Y is known.
        rows[:, :COLUMNS] = y - (solver.currents - residual) * local[:, None]
        rows[:, _LOCAL], rows[:, _COMPONENT], rows[:, _TOTAL] = local, scale.roots, scale.total
    return np.concatenate(blocks)


def _pairs_within(edges: Edges, key: Key) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs that connect each hyperedge, and the hyperedge of each.

    A small one has all its pairs. A large one has a ring in random order: an even sample of them,
    no larger than the hyperedge itself.
    """
    ranks, pairs, owners = edges.ranks, [], []
    for rank in range(2, _CLIQUE_RANK + 1):
        chosen, within = np.flatnonzero(ranks == rank), np.transpose(np.triu_indices(rank, 1))
        pairs.append(edges.nodes[edges.starts[chosen, None] + within.ravel()].ravel())
        owners.append(np.repeat(chosen, len(within)))
    chosen = np.flatnonzero(ranks > _CLIQUE_RANK)
    large, owner = edges.take(chosen), np.repeat(chosen, ranks[chosen])
    ring = large.nodes[np.argsort(owner + coins(make_key(key, "rings"), len(owner)) / 2)]
    following = np.arange(1, len(ring) + 1)
    following[large.starts[1:] - 1] = large.starts[:-1]
    pairs.append(np.column_stack([ring, ring[following]]).ravel())
    return np.concatenate(pairs), np.concatenate([*owners, owner])


def _spread(edges: Edges, nodes: np.ndarray, owners: np.ndarray, parts: np.ndarray) -> Edges:
    shares = parts / np.bincount(owners, parts)[owners]
    return Edges.exact(PAIRS, nodes, np.maximum(edges.weights[owners] * shares, _TINY))


def pair_graph(edges: Edges, key: Key) -> Edges:
    """Return a graph that spreads each hyperedge's weight evenly over pairs of its nodes."""
    if edges.all_pairs:
        return Edges(PAIRS, edges.nodes, edges.weights, edges.variance)
    nodes, owners = _pairs_within(edges, key)
    return _spread(edges, nodes, owners, np.ones(len(owners)))


def make_sketch(edges: Edges, n_nodes: int, key: Key) -> np.ndarray:
    """Return the sketch of a graph, or of a hypergraph's balanced pair graph.

    Any spread of the weights has at most the hypergraph's energy, so its resistances are safe.
    Moving weight to the pairs of high resistance only makes them tighter.
    """
    if edges.all_pairs:
        return _sketch_graph(pair_graph(edges, key), n_nodes, key)
    nodes, owners = _pairs_within(edges, key)
    probes, parts = Edges.exact(PAIRS, nodes, edges.weights[owners]), np.ones(len(owners))
    for turn in range(_BALANCING_ROUNDS):
        sketch = _sketch_graph(_spread(edges, nodes, owners, parts), n_nodes, make_key(key, turn))
        parts *= np.clip(leverages(sketch, probes), 1e-30, 1e30)
    return _sketch_graph(_spread(edges, nodes, owners, parts), n_nodes, key)
