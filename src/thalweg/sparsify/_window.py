"""The stored sample of a sliding window over a stream.

An edge is sampled only against younger ones, which outlive it. So whatever has expired, the rest
is a sample of the window.
"""

from typing import Any

import numpy as np

from thalweg.sparsify._coins import coins, make_key
from thalweg.sparsify._edges import Edges
from thalweg.sparsify._forest import renumbered, spanning_forest
from thalweg.sparsify._index import summed
from thalweg.sparsify._sketch import leverages, make_sketch
from thalweg.sparsify._state import SavedState, save_edges

# In budgets: the least growth between sweeps, which is also the size that needs no sampling.
_GROWTH = 3
# A band ends once it has spent a budget. An edge that the younger ones cannot stand in for spends
# up to this much, so that a new region is sketched soon, and the rest of it can be sampled.
_SURPRISE = 4.0
_MOST_PARTS = 256


class Window:
    """Edges with their places in the stream, from old to young. Repeats are not merged."""

    def __init__(self, n_nodes: int, budget: int, seed: int, length: int, *, hyper: bool) -> None:
        self._n_nodes, self._budget, self._seed, self._length = n_nodes, budget, seed, length
        self._hyper, self.n_seen = hyper, 0
        self._hold(Edges.empty(hyper=hyper), np.empty(0, np.int64))

    def _hold(self, edges: Edges, places: np.ndarray) -> None:
        self._parts, self._count = [(edges, places)], len(edges)
        self._sweep_at = len(edges) + max(_GROWTH * self._budget, len(edges) // 2)

    def __len__(self) -> int:
        return self._count

    def add(self, batch: Edges) -> None:
        """Take the stream's next items."""
        while len(batch):
            room = self._sweep_at - self._count
            chosen = np.flatnonzero(batch.weights)[:room]
            taken = len(batch) if len(chosen) < room else int(chosen.max(initial=-1)) + 1
            self._parts.append((batch.take(chosen), self.n_seen + chosen))
            self._count, self.n_seen = self._count + len(chosen), self.n_seen + taken
            batch = batch.part(taken, len(batch))
            if self._count == self._sweep_at:
                self._hold(*self._swept(*self._live()))
            elif len(self._parts) > _MOST_PARTS:
                self._parts[1:] = [_joined(self._parts[1:])]

    def _live(self) -> tuple[Edges, np.ndarray]:
        edges, places = _joined(self._parts)
        first = int(np.searchsorted(places, self.n_seen - self._length))
        return edges.part(first, len(edges)), places[first:]

    def _swept(self, edges: Edges, places: np.ndarray) -> tuple[Edges, np.ndarray]:
        """Sample band after band, from young to old, each against the survivors so far."""
        n_nodes, budget = self._n_nodes, self._budget
        if len(edges) <= _GROWTH * budget:
            return edges, places
        rate = budget / (n_nodes - renumbered(spanning_forest(edges, n_nodes)[1])[1])
        end = len(edges) - budget
        kept = edges.part(end, len(edges)), places[end:]
        while end:
            key = make_key(self._seed, "sweep", self.n_seen, end)
            older = edges.part(max(0, end - _GROWTH * budget), end)
            demand = rate * np.minimum(leverages(make_sketch(kept[0], n_nodes, key), older), 1)
            spent = np.cumsum(np.minimum(demand[::-1], _SURPRISE))
            size = min(len(older), int(np.searchsorted(spent, budget)) + 1)
            band, chances = edges.part(end - size, end), np.minimum(demand[-size:], 1)
            chosen, end = np.flatnonzero(coins(make_key(key, "coins"), size) < chances), end - size
            kept = _joined([(band.survivors(chosen, chances), places[end + chosen]), kept])
        return kept

    def contents(self) -> tuple[Edges, None]:
        """Return the distinct live edges. Their true degrees are not known."""
        return summed(self._live()[0]), None

    def save(self) -> dict[str, Any]:
        """Return a copy of the state."""
        edges, places = _joined(self._parts)
        counts = {"n_seen": self.n_seen, "sweep_at": self._sweep_at, "places": places}
        return counts | save_edges("store", edges)

    def load(self, state: SavedState) -> None:
        """Take a saved state."""
        edges = state.edges("store", hyper=self._hyper)
        self._hold(edges, state.array("places", np.int64, (len(edges),)))
        self.n_seen, self._sweep_at = state.count("n_seen"), state.count("sweep_at")
        state.check("sweep_at", self._sweep_at >= len(edges))


def _joined(parts: list[tuple[Edges, np.ndarray]]) -> tuple[Edges, np.ndarray]:
    edges, places = zip(*parts, strict=True)
    return Edges.joined(edges), np.concatenate(places)
