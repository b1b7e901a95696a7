"""Validating a caller's edges and splitting them into batches.

All are checked before any is used.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from thalweg.errors import InputError
from thalweg.sparsify._edges import NODE, PAIRS, Edges, offsets
from thalweg.sparsify._machine import loop

# Small enough for a batch to stay in the processor's cache.
_BATCH = 2**14
_NO_VARIANCE = np.zeros(_BATCH)


@dataclass(frozen=True)
class Arrivals:
    """Checked items, and their total weight."""

    starts: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray
    total: float

    def __iter__(self) -> Iterator[Edges]:
        """Yield batches in which each item's nodes ascend, and an item to ignore weighs 0."""
        for begin in range(0, len(self.weights), _BATCH):
            weights = self.weights[begin : begin + _BATCH].astype(np.float64)
            if len(self.starts):
                starts = self.starts[begin : begin + _BATCH + 1]
                weights[np.diff(starts) < 2] = 0
                nodes = self.nodes[starts[0] : starts[-1]].astype(NODE)
                yield Edges.exact(starts - starts[0], nodes, weights)
            else:
                given = np.require(
                    self.nodes[begin : begin + _BATCH], np.int64, ("C", "A", "W", "E")
                ).reshape(-1)
                _order_pairs(given, nodes := np.empty(len(given), NODE), weights)
                yield Edges(PAIRS, nodes, weights, _NO_VARIANCE[: len(weights)])

    def whole(self) -> Edges:
        """Return all but the items to ignore."""
        edges = Edges.joined([Edges.empty(hyper=len(self.starts) > 0), *self])
        return edges.take(np.flatnonzero(edges.weights))


@loop
def _order_pairs(given: np.ndarray, nodes: np.ndarray, weights: np.ndarray) -> None:
    for edge in range(len(weights)):
        u, v = given[2 * edge], given[2 * edge + 1]
        nodes[2 * edge], nodes[2 * edge + 1] = min(u, v), max(u, v)
        if u == v:
            weights[edge] = 0.0


def as_array(name: str, value: Any) -> np.ndarray:
    """Return an array for a list or a tensor too, without importing torch."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
        return value.numpy()
    try:
        return np.asarray(list(value) if isinstance(value, Iterator) else value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a regular array of numbers ({error}).") from error


def _check_nodes(nodes: np.ndarray, n_nodes: int) -> None:
    if not nodes.size:
        return
    if nodes.dtype.kind not in "iu":
        raise InputError(
            f"Node ids must be integers, got {nodes.dtype}. Number the nodes from 0, or let "
            "sparsify() read a file or a networkx graph with labels."
        )
    # Read as unsigned, a negative id is huge, so one pass does for the usual type.
    if nodes.dtype == np.int64 and nodes.view(np.uint64).max() < n_nodes:
        return
    for node in (nodes.min(), nodes.max()):
        if not 0 <= node < n_nodes:
            raise InputError(f"Node ids must be from 0 to {n_nodes - 1}, got {node}.")


def _with_weights(starts: np.ndarray, nodes: np.ndarray, count: int, weights: Any) -> Arrivals:
    if weights is None:
        return Arrivals(starts, nodes, np.broadcast_to(1.0, count), float(count))
    values = as_array("weights", weights)
    if values.shape != (count,) or values.dtype.kind not in "biuf":
        raise InputError(
            f"weights must be {count} real numbers, one for each edge, got shape {values.shape} "
            f"of {values.dtype}."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        total = float(values.sum(dtype=np.float64))
    if count and not (np.isfinite(total) and values.min() >= 0):
        for index in np.flatnonzero(~np.isfinite(values) | (values < 0))[:1]:
            raise InputError(
                f"Weights must be finite and at least 0, got {values[index]} at index {index}. "
                "Edges cannot be deleted."
            )
    return Arrivals(starts, nodes, values, total)


def read_pairs(edges: Any, weights: Any, n_nodes: int) -> Arrivals:
    """Check a graph's edges."""
    if sparse.issparse(edges):
        raise InputError("edges must have shape (m, 2). Give a sparse matrix to sparsify().")
    nodes = as_array("edges", edges)
    if nodes.shape != (0,) and (nodes.ndim != 2 or nodes.shape[1] != 2):
        hint = " Transpose it." if nodes.ndim == 2 and len(nodes) == 2 else ""
        raise InputError(f"edges must have shape (m, 2), got {nodes.shape}.{hint}")
    _check_nodes(nodes, n_nodes)
    return _with_weights(PAIRS, nodes, len(nodes), weights)


def _flatten(hyperedges: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and the nodes of an array's rows, or of collections of nodes."""
    if getattr(hyperedges, "ndim", None) == 2:
        rows = as_array("hyperedges", hyperedges)
        return offsets(np.full(len(rows), rows.shape[1])), rows.reshape(-1)
    try:
        lists = [row.tolist() if hasattr(row, "tolist") else row for row in hyperedges]
        ranks = np.fromiter(map(len, lists), np.int64, len(lists))
    except TypeError as error:
        raise InputError(
            f"hyperedges must be lists of node ids, or a sparse incidence matrix ({error})."
        ) from error
    nodes = as_array("Each hyperedge", itertools.chain.from_iterable(lists))
    if nodes.ndim != 1:
        raise InputError("Each hyperedge must be a flat list of node ids.")
    return offsets(ranks), nodes


def read_hyperedges(hyperedges: Any, weights: Any, n_nodes: int) -> Arrivals:
    """Check a hypergraph's edges. A node that is repeated in one counts once."""
    if sparse.issparse(hyperedges):
        if hyperedges.ndim != 2 or hyperedges.shape[1] != n_nodes:
            raise InputError(
                f"An incidence matrix must have shape (m, {n_nodes}), got {hyperedges.shape}."
            )
        matrix = sparse.csr_array(hyperedges.astype(bool))
        matrix.eliminate_zeros()
        _check_nodes(matrix.indices, n_nodes)
    else:
        starts, nodes = _flatten(hyperedges)
        _check_nodes(nodes, n_nodes)
        entries = np.ones(len(nodes), bool), nodes.astype(np.int64), starts
        matrix = sparse.csr_array(entries, shape=(len(starts) - 1, n_nodes))
    matrix.sum_duplicates()
    return _with_weights(matrix.indptr.astype(np.int64), matrix.indices, matrix.shape[0], weights)


def read_matrix(name: str, matrix: Any) -> Arrivals:
    """Check an adjacency matrix A, and return the edges of ``(A + A.T) / 2``."""
    if not sparse.issparse(matrix) or matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        got = f"{type(matrix).__name__} of shape {getattr(matrix, 'shape', 'none')}"
        raise InputError(
            f"{name} must be a square scipy.sparse matrix, or a hypergraph's (incidence, weights), "
            f"got a {got}."
        )
    matrix = sparse.csr_array(matrix)
    _with_weights(PAIRS, matrix.indices, len(matrix.data), matrix.data)
    matrix = matrix.astype(np.float64)
    upper = sparse.triu(matrix + matrix.T, 1, format="coo")
    return read_pairs(np.column_stack([upper.row, upper.col]), upper.data / 2, matrix.shape[0])


def add_weight(total: float, arrivals: Arrivals) -> float:
    """Return a stream's new total weight, unless its sums would come near to overflowing."""
    if not total + arrivals.total < 1e306:
        raise InputError("The weights add up to more than 1e306. Scale them down.")
    return total + arrivals.total
