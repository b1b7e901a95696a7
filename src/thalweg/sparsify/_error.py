"""The measured error of a sparsifier: by Lanczos for a graph, and by ascent for a hypergraph."""

from typing import Any

import numpy as np

from thalweg._checks import check_integer
from thalweg.errors import InputError
from thalweg.sparsify._coins import Key, coins, make_key
from thalweg.sparsify._edges import Edges
from thalweg.sparsify._index import summed
from thalweg.sparsify._input import Arrivals, read_hyperedges, read_matrix
from thalweg.sparsify._lanczos import Ratios, graph_ratios
from thalweg.sparsify._machine import loop
from thalweg.sparsify._sketch import pair_graph

STEPS = 40


@loop
def _add_energy(
    starts: np.ndarray, nodes: np.ndarray, weights: np.ndarray, x: np.ndarray, slope: np.ndarray
) -> float:
    energy = 0.0
    for edge in range(len(weights)):
        top = bottom = nodes[starts[edge]]
        high = low = x[top]
        for i in range(starts[edge] + 1, starts[edge + 1]):
            node, value = nodes[i], x[nodes[i]]
            top, bottom = node if value > high else top, node if value < low else bottom
            high, low = max(high, value), min(low, value)
        flow = weights[edge] * (high - low)
        energy += flow * (high - low)
        slope[top] += 2 * flow
        slope[bottom] -= 2 * flow
    return energy


def _energy(edges: Edges, x: np.ndarray) -> tuple[float, np.ndarray]:
    slope = np.zeros(len(x))
    return _add_energy(edges.starts, edges.nodes, edges.weights, x, slope), slope


def _optimise_ratio(
    graph: Edges, other: Edges, start: np.ndarray, units: np.ndarray, sign: int, steps: int
) -> list[float]:
    """Return the ratios that L-BFGS meets on its way up (``sign`` 1) or down from a start."""
    from scipy.optimize import minimize

    met: list[float] = []

    def objective(y: np.ndarray) -> tuple[float, np.ndarray]:
        (own, own_slope), (near, near_slope) = (_energy(e, y * units) for e in (graph, other))
        if not 0 < own < np.inf:
            return 0.0, np.zeros(len(y))
        met.append(near / own)
        return -sign * met[-1], -sign * (near_slope - met[-1] * own_slope) / own * units

    if (energy := _energy(graph, start)[0]) > 0:
        limits = {"maxiter": steps, "maxfun": 2 * steps}
        y = start / units / np.sqrt(energy)
        minimize(objective, y, jac=True, method="L-BFGS-B", options=limits)
    return met


def energy_ratios(graph: Edges, other: Edges, n_nodes: int, key: Key, steps: int = STEPS) -> Ratios:
    """Return the range of ``Q_other / Q_graph`` that a search finds, from within."""
    pairs = graph_ratios(pair_graph(graph, key), pair_graph(other, key), n_nodes, steps, key)
    if (graph.all_pairs and other.all_pairs) or pairs.high == np.inf:
        return pairs
    degrees = graph.degrees(n_nodes)
    used = degrees > 0
    units = 1 / np.sqrt(np.where(used, degrees, degrees.max()))
    alone = np.divide(other.degrees(n_nodes), degrees, out=np.ones(n_nodes), where=used)
    found, noise = Ratios().including(alone.min(), alone.max()), coins(key, n_nodes) - 0.5
    # The ratio has many local extremes. Start from the pair graphs' extreme vectors, from the node
    # whose degree is furthest off, and from noise.
    for side, sign in enumerate((-1, 1)):
        spike = np.arange(n_nodes) == np.argmax(sign * alone)
        for start in (*pairs.vectors[side::2], (spike + noise / n_nodes) * units, noise * units):
            met = [1.0, *_optimise_ratio(graph, other, start, units, sign, steps)]
            found = found.including(min(met), max(met))
    return found


def read_graph(name: str, graph: Any) -> tuple[Arrivals, int]:
    """Check an adjacency matrix, or an incidence matrix with weights; also return the nodes."""
    if isinstance(graph, tuple) and len(graph) == 2 and hasattr(graph[0], "tocsr"):
        n_nodes = graph[0].shape[-1]
        return read_hyperedges(*graph, n_nodes), n_nodes
    return read_matrix(name, graph), graph.shape[0]


def spectral_error(graph: Any, sparsifier: Any, *, steps: int = STEPS, seed: int = 0) -> float:
    """Return ``max |Q_H(x) / Q_G(x) - 1|``, approached from below.

    The energy Q(x) sums each edge's weight times the greatest ``(x_u - x_v)²`` in it. For graphs,
    Lanczos steps on the pencil of the Laplacians give two or three digits. For hypergraphs the
    maximum is hard to find, and this is the worst that L-BFGS reaches from several starts.

    Args:
        graph: G, a sparse adjacency matrix, or a hypergraph's ``(incidence, weights)``. A matrix
            that is not symmetric stands for ``(A + A.T) / 2``.
        sparsifier: H, in the same form. The error is infinite if it joins components of G.
        steps: The number of Lanczos steps, and of iterations of each L-BFGS ascent.
        seed: The random seed of the starting vectors.

    Raises:
        ValueError: If the two differ in form or in nodes, or a weight is negative or not finite.

    Example:
        >>> from scipy.sparse import csr_array
        >>> triangle = csr_array(1 - np.eye(3))
        >>> path = csr_array([[0, 1.5, 0], [1.5, 0, 1.5], [0, 1.5, 0]])
        >>> round(spectral_error(triangle, path), 6)
        0.5
    """
    check_integer("steps", steps, least=1)
    check_integer("seed", seed, least=0)
    (own, n_nodes), (near, n_near) = (
        read_graph("graph", graph),
        read_graph("sparsifier", sparsifier),
    )
    if n_nodes != n_near or isinstance(graph, tuple) != isinstance(sparsifier, tuple):
        raise InputError(
            "graph and sparsifier must both be graphs or both be hypergraphs, on the same nodes; "
            f"they have {n_nodes} and {n_near}."
        )
    if not np.isfinite(own.total + near.total):
        raise InputError("The weights add up to more than float64 holds. Scale them down.")
    first, second = (summed(e) if e.hyper else e for e in (own.whole(), near.whole()))
    return energy_ratios(first, second, max(n_nodes, 1), make_key(seed, "error"), int(steps)).error
