"""Online edge sampling, in which each decision to keep or drop is final."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from thalweg._checks import check_integer, check_number
from thalweg.sparsify._coins import coins, make_key
from thalweg.sparsify._edges import Edges
from thalweg.sparsify._input import add_weight, read_hyperedges
from thalweg.sparsify._settings import check_nodes
from thalweg.sparsify._sketch import NO_SKETCH, leverages, make_sketch
from thalweg.sparsify._state import VERSION, SavedState
from thalweg.sparsify._store import Store

_BUDGET_PER_NODE = 8


class OnlineSampler:
    """Decides on arrival, and irrevocably, whether to keep each edge or hyperedge of a stream.

    An item is kept with probability ``p = min(1, oversample * w * R)``, and then weighs ``w / p``.
    R is its effective resistance in an internal sparsifier of all earlier items, whose sampling is
    independent. So the items kept from any prefix sparsify that prefix, and never split a
    component.

    Args:
        n_nodes: The number of nodes. Node ids run from 0 to ``n_nodes - 1``.
        oversample: The oversampling factor. The number kept grows in proportion to it, and the
            error falls with its square root.
        seed: The random seed of the sampling.

    Raises:
        ValueError: If an option is out of range.

    Example:
        >>> pairs = np.random.default_rng(0).integers(100, size=(50_000, 2))
        >>> weights = OnlineSampler(100).update(pairs)
        >>> bool(np.count_nonzero(weights) < 10_000), round(float(weights.sum()) / 50_000, 1)
        (True, 1.0)
    """

    def __init__(self, n_nodes: int, *, oversample: float = 16.0, seed: int = 0) -> None:
        check_nodes(n_nodes)
        check_number("oversample", oversample, positive=True)
        check_integer("seed", seed, least=0)
        self._n_nodes, self._oversample, self._seed = int(n_nodes), float(oversample), int(seed)
        self._store, self._sketch = self._new_store(self._seed), NO_SKETCH
        self._n_kept, self._renew_at, self._total = 0, self._n_nodes, 0.0

    def _new_store(self, seed: int) -> Store:
        return Store(self._n_nodes, _BUDGET_PER_NODE * self._n_nodes, seed, hyper=True)

    @property
    def n_seen(self) -> int:
        """The number of items that have arrived, including the ignored ones."""
        return self._store.n_seen

    @property
    def n_kept(self) -> int:
        """The number of items that were kept."""
        return self._n_kept

    def update(self, edges: Any, weights: Any = None) -> np.ndarray:
        """Return the new weight of each of the stream's next items; 0 means that it is dropped.

        Args:
            edges: Integers of shape (m, 2), lists of node ids, or a sparse incidence matrix.
            weights: m numbers; 1 each by default.

        Raises:
            ValueError: If an id is out of range, or a weight is negative or not finite. Nothing
                is changed then.
        """
        arrivals = read_hyperedges(edges, weights, self._n_nodes)
        self._total, decided = add_weight(self._total, arrivals), [np.empty(0)]
        for batch in arrivals:
            while len(batch):
                decided.append(self._decide(batch))
                batch = batch.part(len(decided[-1]), len(batch))
        return np.concatenate(decided)

    def _decide(self, batch: Edges) -> np.ndarray:
        """Return the new weights of a batch, up to the item after which the sketch is renewed."""
        if self._n_kept >= self._renew_at:
            key = make_key(self._seed, "online sketch", self.n_seen)
            self._sketch = make_sketch(self._store.contents()[0], self._n_nodes, key)
            self._renew_at = self._n_kept + max(self._n_nodes, self._n_kept // 8)
        with np.errstate(over="ignore"):
            chances = np.minimum(self._oversample * leverages(self._sketch, batch), 1)
        tosses = coins(make_key(self._seed, "online"), len(batch), self.n_seen)
        room = self._renew_at - self._n_kept
        chosen = np.flatnonzero(tosses < chances)[:room]
        weights = np.zeros(len(batch) if len(chosen) < room else chosen[-1] + 1)
        weights[chosen] = batch.weights[chosen] / chances[chosen]
        self._store.add(batch.part(0, len(weights)))
        self._n_kept += len(chosen)
        return weights

    def _settings(self) -> dict[str, Any]:
        return {"kind": "online", "n_nodes": self._n_nodes, "oversample": self._oversample}

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, which ``numpy.savez(path, **state)`` can write."""
        state = {"version": VERSION, "seed": self._seed} | self._settings() | self._store.save()
        counts = {"n_kept": self._n_kept, "renew_at": self._renew_at}
        return state | counts | {"online_sketch": self._sketch.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a state, with its seed, exactly as if the stream had never stopped.

        Raises:
            ValueError: If the state is damaged, is of a newer version, or has other settings.
                Nothing is changed then.
        """
        saved = SavedState(state, self._settings())
        store = self._new_store(seed := saved.count("seed"))
        store.load(saved)
        sketch, counts = saved.sketch("online_sketch"), map(saved.count, ("n_kept", "renew_at"))
        self._n_kept, self._renew_at = counts
        self._store, self._seed, self._sketch = store, seed, sketch
        self._total = float(store.contents()[0].weights.sum())
