"""Laplacian systems by conjugate gradients, for one column or for ``COLUMNS`` at once.

A small residual says nothing of a faint cut between dense groups. So a solve ends only when the
energy of its error is small, as measured through a graph that has every cut in it.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from thalweg.sparsify._cholesky import Cholesky
from thalweg.sparsify._coins import Key, bits, coin, make_key
from thalweg.sparsify._edges import PAIRS, Edges
from thalweg.sparsify._machine import (
    COLUMNS,
    add_difference,
    add_row,
    aligned_zeros,
    loop,
    prefetch,
)
from thalweg.sparsify._tiles import tiled

# The preconditioner is factored from a sample: a spanning forest, about _PER_NODE more edges at
# each node, and at least _LEAST_CHANCE of all. That floor bounds how much too heavy a cut can look.
_PER_NODE, _LEAST_CHANCE = 2.0, 1 / 10
# The steps that each preconditioner gets before the next, which costs more, takes over.
_DEGREE_STEPS, _SAMPLE_STEPS, _WHOLE_STEPS = 20, 50, 2000
# The degrees are given up sooner if a step leaves more than this much of the energy, on average.
_SLOW = 0.4
_AHEAD = 12
_SIGNS = np.array(list(itertools.product((-1.0, 1.0), repeat=COLUMNS))) / np.sqrt(COLUMNS)


@loop
def _add_flows(nodes: np.ndarray, weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    for edge in range(len(weights)):
        u, v, weight = nodes[2 * edge], nodes[2 * edge + 1], weights[edge]
        ahead = min(2 * (edge + _AHEAD), len(nodes) - 2)
        for end in (nodes[np.uint64(ahead)], nodes[np.uint64(ahead + 1)]):
            prefetch(x, end)
            prefetch(y, end)
        add_difference(y, u, weight, x, u, v)
        add_difference(y, v, weight, x, v, u)


def laplacian_times(graph: Edges, x: np.ndarray) -> np.ndarray:
    """Return ``L x`` from the edges' differences, which stay exact beside a large offset."""
    y = aligned_zeros(x.shape)
    _add_flows(graph.nodes, graph.weights, x, y)
    return y


@loop
def _add_currents(
    nodes: np.ndarray, weights: np.ndarray, signs: np.ndarray, key: Key, out: tuple[np.ndarray, ...]
) -> None:
    currents, degrees = out
    for edge in range(len(weights)):
        u, v, weight = nodes[2 * edge], nodes[2 * edge + 1], weights[edge]
        pattern = bits(key, edge) >> np.uint64(64 - COLUMNS)
        add_row(currents, u, np.sqrt(weight), signs, pattern)
        add_row(currents, v, -np.sqrt(weight), signs, pattern)
        degrees[u] += weight
        degrees[v] += weight


def random_currents(graph: Edges, n_nodes: int, key: Key) -> tuple[np.ndarray, np.ndarray]:
    """Return right-hand sides F with ``E[F Fᵀ] = L``, and the degrees, from one pass."""
    out = aligned_zeros((n_nodes, COLUMNS)), np.zeros(n_nodes)
    _add_currents(graph.nodes, graph.weights, _SIGNS, key, out)
    return out


@loop
def _thin(
    nodes: np.ndarray, weights: np.ndarray, degrees: np.ndarray, forest: np.ndarray, key: Key,
    out: tuple[np.ndarray, ...],
) -> int:  # fmt: skip
    chosen, chances = out
    count = 0
    for edge in range(len(weights)):
        least = min(degrees[nodes[2 * edge]], degrees[nodes[2 * edge + 1]])
        chance = max(2 * _PER_NODE * weights[edge] / least, _LEAST_CHANCE)
        chosen[count], chances[count] = edge, 1.0 if forest[edge] else min(chance, 1.0)
        count += coin(key, edge) < chances[count]
    return count


@loop
def _peel(nodes: np.ndarray, counts: np.ndarray, links: np.ndarray, out: np.ndarray) -> None:
    """List a forest's edges from the leaves inward, as rows of (edge, leaf, other end).

    A node's link is the exclusive or of its edges, and so names the last one.
    """
    for i in range(len(nodes)):
        counts[nodes[i]] += 1
        links[nodes[i]] ^= i >> 1
    done = 0
    for leaf in range(len(counts)):
        while counts[leaf] == 1:
            edge = links[leaf]
            other = (nodes[2 * edge] ^ nodes[2 * edge + 1]) ^ leaf
            out[done, 0], out[done, 1], out[done, 2] = edge, leaf, other
            counts[leaf], counts[other], links[other] = 0, counts[other] - 1, links[other] ^ edge
            leaf, done = other, done + 1


@loop
def _route(peeled: np.ndarray, currents: np.ndarray) -> None:
    for i in range(len(peeled)):
        add_row(currents, peeled[i, 2], 1.0, currents, peeled[i, 1])


class _Forest:
    """A spanning forest. Routing currents through it takes at least the graph's own energy."""

    def __init__(self, forest: Edges, n_nodes: int) -> None:
        self._peeled = np.empty((len(forest), 3), np.int64)
        _peel(forest.nodes, np.zeros(n_nodes, np.int64), np.zeros(n_nodes, np.int64), self._peeled)
        self._resistances = np.zeros(n_nodes)
        self._resistances[self._peeled[:, 1]] = 1 / forest.weights[self._peeled[:, 0]]

    def energy(self, currents: np.ndarray) -> float:
        _route(self._peeled, flows := currents.copy())
        return float(np.sum(self._resistances @ flows**2))


def _inverse(degrees: np.ndarray) -> np.ndarray:
    return np.divide(1, degrees, out=np.zeros(len(degrees)), where=degrees > 0)


def _scaled(x: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return np.multiply(x, factors.reshape(-1, *[1] * (x.ndim - 1)), out=aligned_zeros(x.shape))


class Solver:
    """Solves ``L x = b`` for a graph whose weights are of one scale.

    It tries three preconditioners, from cheap to sure: the degrees, which do for a well-mixed
    graph; the factor of a sample of the edges; and the factor of all of them.

    Attributes:
        currents: What :func:`random_currents` gives.
        inverse_degrees: 1 over the weight at each node, or 0.
    """

    def __init__(self, graph: Edges, n_nodes: int, forest: np.ndarray, key: Key) -> None:
        self._graph, self._in_forest, self._key = graph, forest, key
        self._tiled = tiled(graph, n_nodes)
        self.currents, self._degrees = random_currents(graph, n_nodes, make_key(key, "signs"))
        self.inverse_degrees = _inverse(self._degrees)
        self._forest = _Forest(graph.take(np.flatnonzero(forest)), n_nodes)
        self._factored: Callable[[np.ndarray], np.ndarray] | None = None

    def _sample_preconditioner(self) -> Callable[[np.ndarray], np.ndarray]:
        graph, key, n_nodes = self._graph, make_key(self._key, "thin"), len(self._degrees)
        chosen, chances = out = np.empty(len(graph), np.int64), np.empty(len(graph))
        count = _thin(graph.nodes, graph.weights, self._degrees, self._in_forest, key, out)
        if 2 * count > len(graph):
            return Cholesky(graph, n_nodes, key).solve
        sample = graph.take(chosen[:count])
        sample = Edges.exact(PAIRS, sample.nodes, sample.weights / chances[:count])
        factor, inverse = Cholesky(sample, n_nodes, key), _inverse(sample.degrees(n_nodes))
        # The closure must not hold the solver, or both would stay until Python looks for cycles.
        true_inverse = self.inverse_degrees

        def precondition(b: np.ndarray) -> np.ndarray:
            # The sample is right at long range, and noisy at each node. So that part of its answer
            # is averaged away, on both sides to keep the symmetry, and the true degrees supply it.
            x = factor.solve(b - laplacian_times(sample, _scaled(b, inverse)))
            x -= _scaled(laplacian_times(sample, x), inverse)
            x += _scaled(b, true_inverse)
            return x

        return precondition

    def _descend(
        self, x: np.ndarray, residual: np.ndarray, precondition: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[float]:
        """Yield the preconditioner's view of the error's energy, then take a step, and so on."""
        direction, previous = aligned_zeros(x.shape), np.inf
        while True:
            guess = precondition(residual)
            energy = float(np.vdot(residual, guess))
            yield energy
            direction *= energy / previous
            direction += guess
            flows, previous = laplacian_times(self._tiled, direction), energy
            curvature = float(np.vdot(direction, flows))
            if not curvature > 0:
                return
            x += np.multiply(direction, energy / curvature, out=guess)
            residual -= np.multiply(flows, energy / curvature, out=flows)

    def solve(
        self, b: np.ndarray, *, absolute: float, relative: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return x and ``b - L x``, once the energy of the error is within the tolerance.

        ``relative`` is a share of the energy of x. The columns share their step lengths.
        """
        x, residual = np.zeros(b.shape), b.copy()

        def tolerance() -> float:
            return absolute + (relative and relative * float(np.vdot(x, b)))

        if self._factored is None:
            energies = self._descend(x, residual, lambda r: _scaled(r, self.inverse_degrees))
            first = 0.0
            for step, energy in enumerate(itertools.islice(energies, _DEGREE_STEPS)):
                if energy <= tolerance() and self._forest.energy(residual) <= tolerance():
                    return x, residual
                first = first or energy
                if energy > first * _SLOW**step:
                    break
            self._factored = self._sample_preconditioner()
        for steps in (_SAMPLE_STEPS, _WHOLE_STEPS):
            for energy in itertools.islice(self._descend(x, residual, self._factored), steps):
                if energy <= tolerance():
                    return x, residual
            self._factored = Cholesky(self._graph, len(b), self._key).solve
        raise ArithmeticError(f"The Laplacian solver did not converge in {_WHOLE_STEPS} steps.")
