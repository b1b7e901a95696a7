"""Distinct edges under a hash index, and the loop that every arriving edge goes through."""

from typing import Any

import numpy as np

from thalweg.sparsify._coins import Key, bits, coin
from thalweg.sparsify._edges import NODE, PAIRS, Edges, span
from thalweg.sparsify._machine import loop, part, prefetch
from thalweg.sparsify._sketch import NO_SKETCH, leverage, look_ahead

MOST_EDGES = 2**31
_AHEAD = 16
_NO_DEGREES = np.empty(0)


@loop
def _fill_hashes(starts: np.ndarray, nodes: np.ndarray, out: np.ndarray) -> None:
    for edge in range(len(out) - _AHEAD):
        begin, end = span(starts, edge)
        value = np.uint64(nodes[begin]) << np.uint64(32) if end > begin else np.uint64(0)
        for i in range(begin + 1, end):
            value = bits(value, np.int64(nodes[i]))
        out[edge] = np.int64(value >> np.uint64(1))


def _hashes(edges: Edges) -> np.ndarray:
    """Return a hash of each edge's nodes, and some zeros after them to look ahead into."""
    out = np.zeros(len(edges) + _AHEAD, np.int64)
    _fill_hashes(edges.starts, edges.nodes, out)
    return out


@part
def _find(
    table: np.ndarray, starts: np.ndarray, nodes: np.ndarray, wanted: tuple[Any, ...]
) -> tuple[int, int]:
    """Return an edge's index or -1, and its slot or the free one where it belongs.

    A slot has an edge's index plus 1 in its low bits, and more of its hash above them, which
    spares most visits to the edge itself.
    """
    new, begin, end, hashed = wanted
    mask = len(table) - 1
    slot = hashed & mask
    while table[np.uint64(slot)] != 0:
        entry = table[np.uint64(slot)]
        if (entry ^ (hashed >> 31)) & ~mask == 0:
            first, last = span(starts, (entry & mask) - 1)
            same = last - first == end - begin
            for i in range(end - begin if same else 0):
                same &= nodes[np.uint64(first + i)] == new[np.uint64(begin + i)]
            if same:
                return (entry & mask) - 1, slot
        slot = (slot + 1) & mask
    return -1, slot


@part
def _take(starts: np.ndarray, new_starts: np.ndarray, rest: tuple[Any, ...]) -> tuple[int, int]:
    """Take edges until the arrays are full; return how many were taken, and how many are held."""
    nodes, weights, variance, table, count, new_nodes, new_weights, new_variance = rest[:8]
    hashes, degrees, sketch, rate, key, position, uncertain = rest[8:]
    mask = len(table) - 1
    for edge in range(len(new_weights)):
        prefetch(table, hashes[np.uint64(edge + _AHEAD)] & mask)
        # By now a nearer edge's slot has come, so what it points to can be fetched in turn.
        likely = max(0, (table[np.uint64(hashes[np.uint64(edge + _AHEAD // 2)] & mask)] & mask) - 1)
        prefetch(nodes, 2 * likely)
        prefetch(weights, likely)
        weight = new_weights[np.uint64(edge)]
        if weight == 0:
            continue
        begin, end = span(new_starts, edge)
        if len(degrees):
            for i in range(begin, end):
                degrees[new_nodes[np.uint64(i)]] += weight
        found, slot = _find(table, starts, nodes, (new_nodes, begin, end, hashes[edge]))
        if found >= 0:
            total = weights[found] + weight
            if uncertain:
                variance[found] *= (weights[found] / total) ** 2
                variance[found] += new_variance[edge] * (weight / total) ** 2
            weights[found] = total
            continue
        chance = 1.0
        if len(sketch):
            look_ahead(sketch, new_nodes, end)
            chance = min(1.0, rate * leverage(sketch, new_nodes, begin, end, weight))
            if coin(key, position + edge) >= chance:
                continue
        first = starts[count] if len(starts) else 2 * count
        for i in range(end - begin):
            nodes[first + i] = new_nodes[begin + i]
        if len(starts):
            starts[count + 1] = first + end - begin
        weights[count], variance[count] = (
            weight / chance,
            new_variance[edge] * chance + (1 - chance),
        )
        count += 1
        table[slot] = (hashes[edge] >> 31) & ~mask | count
        if count == len(weights):
            return edge + 1, count
    return len(new_weights), count


@loop
def _absorb(starts: np.ndarray, new_starts: np.ndarray, rest: tuple[Any, ...]) -> tuple[int, int]:
    # A graph gets a copy of the loop in which the compiler knows that edges have two nodes.
    if len(starts):
        return _take(starts, new_starts, rest)
    return _take(starts[:0], new_starts[:0], rest)


class Index:
    """A fixed-capacity hash set of distinct edges. A repeated edge adds its weight."""

    def __init__(self, edges: Edges, room: int) -> None:
        starts = np.zeros(room + 1, np.int64) if edges.hyper else PAIRS
        self._arrays = Edges(starts, np.empty(2 * room, NODE), np.empty(room), np.empty(room))
        self._table = np.zeros(min(1 << (3 * room).bit_length(), 2**32), np.uint32)
        # While no weight has a variance, a repeat need not visit that array.
        self.room, self.count, self._uncertain = room, 0, bool(edges.variance.any())
        self.absorb(edges)

    @property
    def edges(self) -> Edges:
        """A view of what is held."""
        return self._arrays.part(0, self.count)

    def refill(self, edges: Edges) -> None:
        """Hold other edges in the same memory."""
        self._table.fill(0)
        self.count, self._uncertain = 0, True
        self.absorb(edges)

    def absorb(
        self,
        batch: Edges,
        degrees: np.ndarray = _NO_DEGREES,
        sketch: np.ndarray = NO_SKETCH,
        rate: float = 0.0,
        key: Key = Key(0),  # noqa: B008 (a number)
        position: int = 0,
    ) -> int:
        """Take edges until there is no room, and return how many were taken.

        All of them count in ``degrees``. Given a sketch, a new edge is kept with probability ``rate
        * leverage``, by the random number of its position in the stream.
        """
        held = self._arrays
        if held.hyper and held.starts[self.count] + len(batch.nodes) > len(held.nodes):
            used = held.starts[self.count]
            nodes = np.empty(used + used // 2 + len(batch.nodes), NODE)
            nodes[:used] = held.nodes[:used]
            held = self._arrays = Edges(held.starts, nodes, held.weights, held.variance)
        own = held.nodes, held.weights, held.variance, self._table, self.count
        new = batch.nodes, batch.weights, batch.variance, _hashes(batch)
        self._uncertain = self._uncertain or len(sketch) > 0
        rest = *own, *new, degrees, sketch, rate, key, position, self._uncertain
        taken, self.count = _absorb(held.starts, batch.starts, rest)
        return taken


def summed(edges: Edges) -> Edges:
    """Return the distinct edges, each with the sum of its weights."""
    return Index(edges, len(edges) + 1).edges
