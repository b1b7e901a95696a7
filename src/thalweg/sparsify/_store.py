"""The stored sample of a whole stream: online sampling into a store that halves when full."""

from typing import Any

import numpy as np

from thalweg.sparsify._coins import make_key
from thalweg.sparsify._edges import Edges
from thalweg.sparsify._index import MOST_EDGES, Index
from thalweg.sparsify._reduce import reduce_to
from thalweg.sparsify._sketch import NO_SKETCH
from thalweg.sparsify._state import SavedState, save_edges

# The arrays grow up to the store's capacity, so a generous budget costs nothing until it is used.
_FIRST_ROOM, _GROWTH = 2**20, 4


class Store:
    """Holds an unbiased sample of at most ``4 * budget`` edges, and the exact degrees."""

    def __init__(
        self, n_nodes: int, budget: int, seed: int, *, hyper: bool, focus: float = 1.0
    ) -> None:
        self._n_nodes, self._capacity, self._seed = n_nodes, min(4 * budget, MOST_EDGES), seed
        self._hyper, self._focus, self._key = hyper, focus, make_key(seed, "arrivals")
        self._index = self._indexed(Edges.empty(hyper=hyper))
        self._degrees, self._sketch, self._rate = np.zeros(n_nodes), NO_SKETCH, 0.0
        self.n_seen = 0

    def _indexed(self, edges: Edges) -> Index:
        return Index(edges, min(self._capacity, max(_FIRST_ROOM, _GROWTH * len(edges))))

    def __len__(self) -> int:
        return self._index.count

    def add(self, batch: Edges) -> None:
        """Take the stream's next items."""
        self._make_room()
        while len(batch):
            sampling = self._sketch, self._rate, self._key, self.n_seen
            taken = self._index.absorb(batch, self._degrees, *sampling)
            self.n_seen += taken
            batch = batch.part(taken, len(batch))
            self._make_room()

    def _make_room(self) -> None:
        if len(self) == self._capacity:
            key, half = make_key(self._seed, "reduce", self.n_seen), self._capacity // 2
            kept, self._sketch, self._rate = reduce_to(
                self._index.edges, self._n_nodes, half, key, self._focus
            )
            self._index.refill(kept)
        elif len(self) == self._index.room:
            self._index = self._indexed(self._index.edges)

    def contents(self) -> tuple[Edges, np.ndarray]:
        """Return views of the distinct edges, and of the degrees that a result should have."""
        return self._index.edges, self._degrees

    def save(self) -> dict[str, Any]:
        """Return a copy of the state."""
        arrays = {"degrees": self._degrees.copy(), "sketch": self._sketch.copy()}
        return (
            {"n_seen": self.n_seen, "rate": self._rate}
            | arrays
            | save_edges("store", self._index.edges)
        )

    def load(self, state: SavedState) -> None:
        """Take a saved state."""
        edges = state.edges("store", hyper=self._hyper)
        state.check("store_weights", len(edges) <= self._capacity)
        self._degrees = state.array("degrees", float, (self._n_nodes,))
        state.check("degrees", self._degrees[edges.nodes].all())
        self._sketch, self._rate = state.sketch("sketch"), float(state.array("rate", float, ()))
        self._index, self.n_seen = self._indexed(edges), state.count("n_seen")
