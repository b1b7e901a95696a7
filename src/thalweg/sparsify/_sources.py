"""Converting in-memory graphs from the types that users hold, and results back to those types."""

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from thalweg.errors import InputError
from thalweg.sparsify._input import as_array, read_matrix, read_pairs

LOG = logging.getLogger("thalweg.sparsify")
_ENDS = (("source", "target"), ("from", "to"), ("src", "dst"), ("u", "v"))


@dataclass(frozen=True)
class InMemory:
    """A graph's labels, what ``update`` takes, and a function from a result to the graph's type."""

    labels: Sequence[Any]
    batch: tuple[Any, Any]
    restore: Callable[[Any], Any]
    hyper: bool = False


def read_source(source: Any, weight: str | None) -> InMemory:
    """Return any graph in memory. ``weight`` names an attribute of networkx, or a column."""
    # Whoever has such a graph has imported networkx.
    if "networkx" in sys.modules and isinstance(source, sys.modules["networkx"].Graph):
        return _from_networkx(source, weight)
    if hasattr(source, "iloc") and source.ndim == 2:
        return _from_frame(source, weight)
    if weight != "weight":
        raise InputError("weight is for networkx graphs and data frames.")
    if isinstance(source, tuple) and len(source) == 2:
        if sparse.issparse(source[0]):
            return InMemory(range(source[0].shape[-1]), source, tuple, hyper=True)
        return _from_edge_index(*source)
    if sparse.issparse(source):
        return _from_matrix(source, type(source))
    shape = tuple(getattr(source, "shape", ()))
    if len(shape) == 2 and shape[0] == shape[1]:
        dense = as_array("source", source)
        if shape[0] == 2 and dense.dtype.kind in "iu":
            raise InputError(
                "2 x 2 integers may be an adjacency matrix or an edge_index. Pass floats for the "
                "former, and (edge_index, None) for the latter."
            )
        return _from_dense(dense, lambda result: _weights_like(source, result.toarray()))
    if len(shape) == 2 and shape[0] == 2:
        return _from_edge_index(source, None)
    raise InputError(
        "source must be a path, a square matrix, an edge_index of shape (2, m) with or without "
        "weights, a data frame of edges, (incidence, weights) or a networkx graph, got a "
        f"{type(source).__name__}{f' of shape {shape}' if shape else ''}."
    )


def _from_dense(dense: np.ndarray, restore: Callable[[Any], Any]) -> InMemory:
    if dense.dtype.kind not in "biuf":
        raise InputError(f"An adjacency matrix must hold real numbers, got {dense.dtype}.")
    return _from_matrix(sparse.csr_array(dense.astype(np.float64, copy=False)), restore)


def _from_matrix(source: Any, restore: Callable[[Any], Any]) -> InMemory:
    arrivals, matrix = read_matrix("source", source), sparse.csr_array(source).astype(float)
    if matrix.nnz and abs(matrix - matrix.T).max() > 1e-6 * matrix.max():
        LOG.warning("The matrix is not symmetric, so it stands for (A + A.T) / 2.")
    return InMemory(range(source.shape[0]), (arrivals.nodes, arrivals.weights), restore)


def _from_edge_index(edge_index: Any, weights: Any) -> InMemory:
    """Read the entries of an adjacency matrix, which has an undirected edge in both directions."""
    ends = as_array("edge_index", edge_index)
    if ends.ndim != 2 or len(ends) != 2 or not ends.size or ends.dtype.kind not in "iu":
        raise InputError(
            f"edge_index must be integers of shape (2, m), got {ends.dtype} of shape {ends.shape}."
        )
    n_nodes = int(ends.max()) + 1
    values = read_pairs(ends.T, weights, n_nodes).weights.astype(np.float64)

    def restore(result: sparse.csr_array) -> tuple[Any, Any]:
        entries = result.tocoo()
        index = np.stack([entries.row, entries.col]).astype(ends.dtype)
        if hasattr(edge_index, "new_tensor"):
            index = edge_index.new_tensor(index)
        return index, _weights_like(edge_index if weights is None else weights, entries.data)

    return _from_matrix(sparse.coo_array((values, tuple(ends)), (n_nodes, n_nodes)), restore)


def _weights_like(given: Any, values: np.ndarray) -> Any:
    """Return weights as a tensor or an array, in the given one's type if that has fractions."""
    if hasattr(given, "new_tensor"):
        return (given if given.is_floating_point() else given[:0].float()).new_tensor(values)
    return values.astype(np.float32) if getattr(given, "dtype", None) == np.float32 else values


def _from_networkx(graph: Any, weight: str | None) -> InMemory:
    numbers, edges = {label: number for number, label in enumerate(graph)}, graph.edges(data=True)
    if weight not in ("weight", None) and not any(weight in data for *_, data in edges):
        raise InputError(f"No edge has the attribute {weight!r}.")
    try:
        weights = np.array([data.get(weight, 1) for *_, data in edges], float)
    except (TypeError, ValueError) as error:
        raise InputError(f"Each edge's weight must be a number ({error}).") from error
    pairs = np.array([(numbers[u], numbers[v]) for u, v, _ in edges], int).reshape(-1, 2)
    if graph.is_directed():
        LOG.warning("The graph is directed, so it stands for (A + A.T) / 2.")
        weights /= 2
    # An empty copy, so that the result does not keep the whole graph alive.
    empty = sys.modules["networkx"].create_empty_copy(graph)
    restore = functools.partial(_to_networkx, empty, weight or "weight")
    return InMemory(list(numbers), (pairs, weights), restore)


def _to_networkx(empty: Any, weight: str, result: sparse.csr_array) -> Any:
    graph, labels = empty.copy(), list(empty)
    entries = (result if graph.is_directed() else sparse.triu(result)).tocoo()
    edges = zip(entries.row, entries.col, entries.data.tolist(), strict=True)
    graph.add_weighted_edges_from(((labels[u], labels[v], w) for u, v, w in edges), weight=weight)
    return graph


def _from_frame(frame: Any, weight: str | None) -> InMemory:
    pandas = sys.modules["pandas"]
    if frame.index.equals(frame.columns):
        nodes = frame.index
        if len(nodes) in (2, 3) and isinstance(nodes, pandas.RangeIndex):
            raise InputError(
                f"A frame of {len(nodes)} by {len(nodes)} with default labels may be an edge list "
                "or an adjacency matrix. Name its columns source and target, or pass to_numpy()."
            )
        restore = functools.partial(pandas.DataFrame, index=nodes, columns=nodes)
        read = _from_dense(frame.to_numpy(), lambda result: restore(result.toarray()))
        return InMemory(nodes.tolist(), read.batch, read.restore)
    ends, column = _edge_columns(list(frame.columns), weight)
    codes, labels = pandas.factorize(pandas.concat([frame[name] for name in ends]))
    if (codes < 0).any():
        raise InputError(f"Row {frame.index[codes.argmin() % len(frame)]!r} lacks one of its ends.")

    def to_frame(result: sparse.csr_array) -> Any:
        upper = sparse.triu(result).tocoo()
        columns = {ends[0]: labels[upper.row], ends[1]: labels[upper.col]}
        return pandas.DataFrame(columns | {"weight" if column is None else column: upper.data})

    weights = None if column is None else frame[column].to_numpy()
    return InMemory(labels.tolist(), (codes.reshape(2, -1).T, weights), to_frame)


def _edge_columns(names: list[Any], weight: str | None) -> tuple[list[Any], Any]:
    """Return the columns of an edge's two ends, and that of its weight or None."""
    by_word = {str(name).strip().lower(): name for name in names}
    column = weight if weight in names else by_word.get(str(weight).lower()) if weight else None
    rest = [name for name in names if name != column]
    known = ([by_word[word] for word in pair] for pair in _ENDS if by_word.keys() >= set(pair))
    ends = next(known, rest)
    # Another column may be the weight, or a time or an id, so it is neither taken nor dropped.
    if len(ends) != 2 or (column is None and weight and (len(rest) > 2 or weight != "weight")):
        raise InputError(
            f"Cannot tell the edges from the columns {names!r:.200}. Name the ends source and "
            "target, and pass weight= the column of the weights, or None. An adjacency matrix "
            "needs the same labels on its rows and columns."
        )
    return ends, column
