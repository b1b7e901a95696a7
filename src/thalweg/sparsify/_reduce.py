"""Cutting a set of edges down to a budget, and matching the degrees of what is left."""

from dataclasses import replace
from typing import Any

import numpy as np

from thalweg.sparsify._coins import Key, coin, make_key
from thalweg.sparsify._edges import Edges, span
from thalweg.sparsify._forest import spanning_forest
from thalweg.sparsify._machine import COLUMNS, loop, part
from thalweg.sparsify._sketch import leverages, make_sketch

# A bridge scores 1, up to the sketch's noise. Below this sampling rate it might be dropped.
_SAFE_RATE = 4.0
_NEWTON_STEPS = 4
# The relative error allowed in a degree, the factor by which a weight may change, and the
# over-relaxation factor.
_SLACK, _REACH, _RELAXATION = 0.02, 3.0, 1.5


def solve_rate(scores: np.ndarray, count: int) -> float:
    """Return the rate at which ``min(1, rate * scores)`` sums to a count below their number.

    Example:
        >>> solve_rate(np.array([1.0, 0.125, 0.125]), 2)
        4.0
    """
    # Holding the k greatest at 1 gives a lower bound on the rate, and the right k attains it.
    # Newton's steps usually find that k at once. Scores of many magnitudes need a sort.
    held, rate = 0, count / scores.sum()
    for _ in range(_NEWTON_STEPS):
        free = scores < 1 / rate
        held, before = len(scores) - int(np.count_nonzero(free)), held
        if held == before:
            return float(rate)
        if held >= count:
            break
        rate = (count - held) / (scores @ free)
    sums = np.cumsum(np.sort(scores))[-count:]
    return float((np.arange(1, count + 1) / sums).max())


@part
def _duel(
    carried: np.ndarray, mass: np.ndarray, group: Any, edge: int, chance: float, toss: float
) -> int:
    """Let an edge meet the one that its group carries; return the one that is kept now, or -1."""
    # The code has no branches, since random ones cannot be predicted. A high random number favours
    # the new edge on both sides of a total of 1, so that rounding there changes nothing.
    total, old = mass[group] + chance, carried[group]
    full = total >= 1
    swap = (full & (toss * (2 - total) < 1 - chance)) | ((not full) & (toss * total >= mass[group]))
    mass[group], carried[group] = total - full, old + swap * (edge - old)
    return full * (edge + swap * (old - edge) + 1) - 1


@loop
def _pivot(
    starts: np.ndarray, nodes: np.ndarray, chances: np.ndarray, degrees: np.ndarray, key: Key,
    out: tuple[np.ndarray, ...],
) -> None:  # fmt: skip
    carried, mass, kept = out
    for edge in range(len(chances)):
        if chances[edge] >= 1:
            kept[edge] = True
            continue
        begin, end = span(starts, edge)
        group = np.int64(nodes[begin])
        for i in range(begin + 1, end):
            group += (degrees[nodes[i]] < degrees[group]) * (nodes[i] - group)
        kept[_duel(carried, mass, group, edge, chances[edge], coin(key, edge))] = True
    last = len(degrees)
    for node in range(last):
        if mass[node] > 0:
            toss = coin(key, len(chances) + node)
            kept[_duel(carried, mass, last, carried[node], mass[node], toss)] = True
    # The chances sum to a whole number, so what is left is 0 or 1 but for rounding.
    if mass[last] > 0.5:
        kept[carried[last]] = True


def pivotal_draw(edges: Edges, chances: np.ndarray, degrees: np.ndarray, key: Key) -> np.ndarray:
    """Return a sample with the given chances, by the pivotal method (Deville and Tillé, 1998).

    An edge belongs to its node of least degree, and each node gets its expected number of edges to
    within one.
    """
    groups = len(degrees) + 1
    # The spare place at the end takes the -1 of a duel that keeps nothing.
    kept = np.zeros(len(edges) + 1, bool)
    out = np.full(groups, -1), np.zeros(groups), kept
    _pivot(edges.starts, edges.nodes, chances, degrees, key, out)
    return np.flatnonzero(kept[:-1])


def reduce_to(
    edges: Edges, n_nodes: int, count: int, key: Key, focus: float = 1.0
) -> tuple[Edges, np.ndarray, float]:
    """Return an unbiased sample of ``count`` edges, the sketch of all, and the rate of the draw.

    ``focus`` multiplies the part of each resistance that the degrees do not explain.
    """
    sketch = make_sketch(edges, n_nodes, key)
    sketch[:, :COLUMNS] *= focus**0.5
    scores, degrees = leverages(sketch, edges).clip(1e-200, 1), edges.degrees(n_nodes)
    rate = solve_rate(scores, count)
    if rate >= _SAFE_RATE:
        chances = np.minimum(rate * scores, 1)
        kept = edges.survivors(pivotal_draw(edges, chances, degrees, make_key(key, 1)), chances)
        if np.array_equal(spanning_forest(edges, n_nodes)[1], spanning_forest(kept, n_nodes)[1]):
            return kept, sketch, rate
    forest, _ = spanning_forest(edges, n_nodes, np.argsort(-scores, kind="stable"))
    rate = solve_rate(scores[~forest], count - int(forest.sum()))
    chances = np.where(forest, 1, np.minimum(rate * scores, 1))
    chosen = pivotal_draw(edges, chances, degrees, make_key(key, 2))
    return edges.survivors(chosen, chances), sketch, rate


@part
def _reweigh_each(starts: np.ndarray, rest: tuple[np.ndarray, ...]) -> None:
    nodes, variance, shares, pulls, factors, reached = rest
    for edge in range(len(variance)):
        begin, end = span(starts, edge)
        pull = 0.0
        for i in range(begin, end):
            pull += shares[i] * pulls[nodes[i]]
        factors[edge] = factor = min(max(1 + variance[edge] * pull, 1 / _REACH), _REACH)
        for i in range(begin, end):
            reached[nodes[i]] += factor * shares[i]


@loop
def _reweigh(starts: np.ndarray, rest: tuple[np.ndarray, ...]) -> None:
    # A graph gets a copy of the loop in which the compiler knows that edges have two nodes.
    if len(starts):
        _reweigh_each(starts, rest)
    else:
        _reweigh_each(starts[:0], rest)


def match_degrees(edges: Edges, degrees: np.ndarray) -> Edges:
    """Move each weight, as far as it is uncertain, so that the nodes get their true degrees.

    This is ridge regression: ``w + s Σ a_v`` over an edge's nodes, where s is its variance. All is
    done in shares of a degree, so the scale of the weights does not matter.
    """
    if not edges.variance.any():
        return edges
    ranks, n_nodes = edges.ranks, len(degrees)
    shares = np.repeat(edges.weights, ranks) / degrees[edges.nodes]
    give = np.repeat(ranks * edges.variance, ranks) * shares**2
    steps = _RELAXATION / (_SLACK**2 + np.bincount(edges.nodes, give, n_nodes))
    pulls, factors = np.zeros(n_nodes), np.empty(len(edges))
    for _ in range(1 + (20 if edges.all_pairs else 40)):
        reached = np.zeros(n_nodes)
        _reweigh(edges.starts, (edges.nodes, edges.variance, shares, pulls, factors, reached))
        pulls += steps * (1 - _SLACK**2 * pulls - reached)
    return replace(edges, weights=edges.weights * factors)
