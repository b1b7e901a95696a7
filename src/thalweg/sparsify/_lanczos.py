"""The least and the greatest ratio of two graphs' energies."""

from dataclasses import dataclass, replace

import numpy as np

from thalweg.sparsify._coins import Key, coins, make_key
from thalweg.sparsify._edges import Edges
from thalweg.sparsify._forest import contracted, heavy_first, renumbered, scales, spanning_forest
from thalweg.sparsify._solver import Solver, laplacian_times

# A fraction of a solve's energy. A loose solve only perturbs the subspace: the ratios in it are
# still exact.
_TOLERANCE = 1e-3
_EXHAUSTED = 1e-9


@dataclass(frozen=True)
class Ratios:
    """The range of ``Q_H(x) / Q_G(x)`` that was found, and some vectors x that reach far."""

    low: float = 1.0
    high: float = 1.0
    vectors: tuple[np.ndarray, ...] = ()

    @property
    def error(self) -> float:
        """The greatest distance from 1."""
        return max(self.high - 1, 1 - self.low)

    def including(self, low: float, high: float, *vectors: np.ndarray) -> "Ratios":
        """Return a range that also has these ratios."""
        low, high = max(0.0, min(self.low, float(low))), max(self.high, float(high))
        return Ratios(low, high, self.vectors + vectors)


def _ritz_pairs(
    graph: Edges, other: Edges, n_nodes: int, steps: int, key: Key
) -> tuple[np.ndarray, np.ndarray]:
    """Run Lanczos on ``L_G⁺ (L_H - L_G)`` in the inner product of L_G; return the extreme pairs."""
    forest, _ = spanning_forest(graph, n_nodes, heavy_first(graph.weights))
    solver, steps = Solver(graph, n_nodes, forest, key), min(steps, int(forest.sum()))
    basis, images = np.zeros((steps, n_nodes)), np.zeros((steps, n_nodes))
    projected = np.zeros((steps, steps))
    # Random signs alone could cancel on a small graph.
    residual = solver.currents @ (1 + coins(make_key(key, "start"), solver.currents.shape[1]))
    for step in range(steps):
        x, _ = solver.solve(residual, absolute=_EXHAUSTED**2, relative=_TOLERANCE)
        for _ in range(2):
            x -= (images[:step] @ x) @ basis[:step]
        image = laplacian_times(graph, x)
        length = np.sqrt(max(x @ image, 0.0))
        if length < _EXHAUSTED:
            break
        basis[step], images[step] = x / length, image / length
        residual = laplacian_times(other, basis[step]) - images[step]
        projected[step, : step + 1] = basis[: step + 1] @ residual
        residual -= projected[step] @ images
    values, vectors = np.linalg.eigh(projected)
    return 1 + values[[0, -1]], vectors[:, [0, -1]].T @ basis


def graph_ratios(graph: Edges, other: Edges, n_nodes: int, steps: int, key: Key) -> Ratios:
    """Return the range of the pencil ``(L_other, L_graph)``, from within.

    Each scale is searched in a subspace of its own: x is constant along heavier edges, and equal
    at one node of each group that only fainter edges connect.
    """
    ends = spanning_forest(graph, n_nodes)[1][other.nodes]
    if (ends[::2] != ends[1::2]).any():
        return Ratios(high=np.inf)
    found, classes = Ratios(), np.arange(n_nodes)
    for scale in scales(graph, n_nodes) if len(graph) else ():
        nodes = np.arange(len(scale.roots))
        tied, count = renumbered(np.where(scale.roots == nodes, 0, nodes))
        with np.errstate(over="ignore"):
            near = contracted(replace(other, weights=other.weights / scale.total), tied)
        if near.weights.max(initial=0) > 1e100:
            return Ratios(high=np.inf)
        own = contracted(scale.graph, tied)
        values, vectors = _ritz_pairs(
            own.take(np.flatnonzero(own.weights)), near, count, steps, key
        )
        found = found.including(*values, *vectors[:, tied[classes]] / np.sqrt(scale.total))
        if scale.above is not None:
            classes, other = scale.above[classes], contracted(other, scale.above)
    return found
