"""The streaming sparsifiers (Cohen-Addad, Woodruff, Xie and Zhou, ICLR 2026, arXiv:2510.18180)."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from thalweg._checks import check_integer, check_number
from thalweg.errors import InputError
from thalweg.sparsify._clusters import count_clusters
from thalweg.sparsify._coins import Key, coins, make_key
from thalweg.sparsify._cut import minimum_cut
from thalweg.sparsify._edges import Edges
from thalweg.sparsify._error import energy_ratios
from thalweg.sparsify._input import Arrivals, add_weight, read_hyperedges, read_pairs
from thalweg.sparsify._lanczos import Ratios
from thalweg.sparsify._reduce import match_degrees, reduce_to
from thalweg.sparsify._settings import budget_for, check_nodes, check_options
from thalweg.sparsify._state import VERSION, SavedState, save_edges
from thalweg.sparsify._store import Store
from thalweg.sparsify._window import Window


class Sparsifier:
    """The base of both sparsifiers, which differ only in the form of their input and result."""

    _HYPER: ClassVar[bool]

    def __init__(
        self,
        n_nodes: int,
        *,
        budget: int | None = None,
        epsilon: float | None = None,
        window: int | None = None,
        seed: int = 0,
    ) -> None:
        check_options(budget, epsilon, window, seed)
        check_nodes(n_nodes)
        self._n_nodes, self._window, self._seed = int(n_nodes), int(window or 0), int(seed)
        self._budget = budget_for(self._n_nodes, budget, epsilon)
        self._store, self._total = self._new_store(self._seed), 0.0
        self._latest: Edges | None = None
        self._error: float | None = None
        self._held: tuple[Edges, Ratios] | None = None

    def _new_store(self, seed: int) -> Store | Window:
        if self._window:
            return Window(self._n_nodes, self._budget, seed, self._window, hyper=self._HYPER)
        return Store(self._n_nodes, self._budget, seed, hyper=self._HYPER)

    @property
    def budget(self) -> int:
        """The maximum number of edges in a result."""
        return self._budget

    @property
    def n_seen(self) -> int:
        """The number of items that have arrived, including the ignored ones."""
        return self._store.n_seen

    @property
    def n_stored(self) -> int:
        """The number of edges in memory."""
        return len(self._store)

    def _key(self, purpose: str) -> Key:
        return make_key(self._seed, purpose, self.n_seen)

    def _add(self, arrivals: Arrivals) -> Self:
        self._total, self._latest = add_weight(self._total, arrivals), None
        self._error = None
        for batch in arrivals:
            self._store.add(batch)
        return self

    def _best_guess(self) -> Edges:
        """Return all that is stored, with its degrees matched if they are known."""
        edges, degrees = self._store.contents()
        return edges if degrees is None else match_degrees(edges, degrees)

    def _fresh(self) -> Edges:
        if self._latest is None:
            edges, degrees = self._store.contents()
            if degrees is None:
                degrees = edges.degrees(self._n_nodes)
                edges = Edges.exact(edges.starts, edges.nodes, edges.weights)
            if len(edges) > self._budget:
                edges, _, _ = reduce_to(edges, self._n_nodes, self._budget, self._key("result"))
            # A copy, since a held result outlives the store's arrays.
            self._latest = Edges.joined([match_degrees(edges, degrees)])
        return self._latest

    def _ratios(self, reference: Edges, edges: Edges) -> Ratios:
        return energy_ratios(reference, edges, self._n_nodes, self._key("error"))

    def _result(self, hold: float | None) -> Edges:
        if hold is None:
            return self._fresh()
        check_number("hold", hold, positive=True)
        reference = self._best_guess()
        if self._held is not None:
            held, then = self._held
            now = self._ratios(reference, held)
            # A ratio cannot fall below 0, so on that side the growth is a factor.
            if now.low >= then.low / (1 + hold) and now.high <= 1 + then.error + hold:
                return held
        self._held = self._fresh(), replace(self._ratios(reference, self._fresh()), vectors=())
        return self._fresh()

    def error_estimate(self) -> float:
        """Estimate the error of ``result()`` against the stream, without a second pass.

        It is the measured error against what is stored, raised for the error of the store itself.
        It is 0 if the result is the input. It is an estimate, and not a bound.
        """
        if self._error is None:
            self._error = self._estimate_error()
        return self._error

    def _estimate_error(self) -> float:
        stored = self._best_guess()
        error = self._ratios(stored, self._fresh()).error if len(stored) > self._budget else 0.0
        if not stored.variance.any():
            return error
        if not self._window:
            return error / math.sqrt(1 - self._budget / max(len(stored), self._budget + 1))
        # A window's store is not close to the true graph. Perturb it by its own variance to
        # estimate how far it is.
        signs = np.where(coins(self._key("shake"), len(stored)) < 0.5, -1, 1)
        factors = np.maximum(1 + signs * np.sqrt(stored.variance), 1e-3)
        shaken = replace(stored, weights=stored.weights * factors)
        return math.hypot(error, self._ratios(stored, shaken).error)

    def _settings(self) -> dict[str, Any]:
        sizes = {"n_nodes": self._n_nodes, "budget": self._budget, "window": self._window}
        return {"kind": "hypergraph" if self._HYPER else "graph"} | sizes

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, which ``numpy.savez(path, **state)`` can write."""
        state = {"version": VERSION, "seed": self._seed} | self._settings() | self._store.save()
        if self._held is not None:
            held, ratios = self._held
            state |= save_edges("held", held) | {"held_range": np.array([ratios.low, ratios.high])}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a state, with its seed, exactly as if the stream had never stopped.

        Raises:
            ValueError: If the state is damaged, is of a newer version, or has other nodes, another
                budget or another window. Nothing is changed then.
        """
        saved, held = SavedState(state, self._settings()), None
        store = self._new_store(seed := saved.count("seed"))
        store.load(saved)
        if "held_range" in state:
            low, high = saved.array("held_range", float, (2,)).tolist()
            held = saved.edges("held", hyper=self._HYPER), Ratios(low, high)
        self._store, self._seed, self._held, self._latest = store, seed, held, None
        self._total, self._error = float(store.contents()[0].weights.sum()), None


class GraphSparsifier(Sparsifier):
    """Keeps a reweighted subgraph with the cuts and the spectrum of a stream of edges.

    An arriving edge is kept with a probability in proportion to its weight times its effective
    resistance in the stored graph. At most ``4 * budget`` edges are stored, and they are halved by
    the same rule when the store fills. The result does not depend on how the stream is batched.

    Args:
        n_nodes: The number of nodes. Node ids run from 0 to ``n_nodes - 1``.
        budget: The maximum number of edges in a result; at least ``2 * n_nodes``.
        epsilon: In place of a budget, the error to aim for, at most 1. It means a budget of
            ``4 * n_nodes / epsilon**2``.
        window: Sparsify only this many of the last items (a sliding window). Memory then grows with
            its logarithm.
        seed: The random seed of the sampling.

    Raises:
        ValueError: If an option is out of range, or not exactly one of the first two is given.

    Example:
        >>> pairs = np.transpose(np.triu_indices(200, 1))
        >>> sparsifier = GraphSparsifier(200, epsilon=0.5).update(pairs)
        >>> sparsifier.n_seen, sparsifier.result().nnz // 2, sparsifier.error_estimate() < 0.5
        (19900, 3200, True)
    """

    _HYPER = False

    def update(self, edges: Any, weights: Any = None) -> Self:
        """Take the stream's next edges.

        Repeats add up, in either direction. Self-loops and zero weights are ignored, but count in
        ``n_seen`` and in the window.

        Args:
            edges: Integers of shape (m, 2), as an array, a list or a tensor.
            weights: m numbers; 1 each by default.

        Raises:
            ValueError: If an id is out of range, or a weight is negative or not finite. Nothing
                is changed then.
        """
        return self._add(read_pairs(edges, weights, self._n_nodes))

    def result(self, *, hold: float | None = None) -> sparse.csr_array:
        """Return the symmetric adjacency matrix, of at most ``budget`` edges. The stream goes on.

        If no more distinct edges than that have arrived, it is the input.

        Args:
            hold: For an adaptive stream, which reacts to the results. The last held result is
                returned again until its error against the stored graph could have grown by this
                much, so that the random choices are revealed only rarely.
        """
        return self._result(hold).adjacency(self._n_nodes)

    def resolved_clusters(self, *, most: int = 20) -> int:
        """Return how many clusters, up to ``most``, spectral clustering can find in the result.

        The error is relative to the Laplacian's eigenvalues. Where groups are only weakly set
        apart, theirs lie so close to the others that it mixes them. This counts the eigenvalues of
        the normalised adjacency matrix that stand well above the error. 1 means that no split is
        safe.
        """
        check_integer("most", most, least=1)
        adjacency = self._fresh().adjacency(self._n_nodes)
        return count_clusters(adjacency, self.error_estimate(), int(most), self._key("clusters"))

    def min_cut(self) -> tuple[float, np.ndarray]:
        """Return the exact minimum cut of what is stored: its weight, and a mask of one side.

        The weight is 0 if the graph is not connected, as when a node has no edge.

        Raises:
            ValueError: If there is only one node.
        """
        if self._n_nodes < 2:
            raise InputError("A cut needs at least 2 nodes, and the graph has 1.")
        return minimum_cut(self._best_guess(), self._n_nodes)


class HypergraphSparsifier(Sparsifier):
    """Keeps reweighted hyperedges with the cuts and the energy of a stream of them.

    The energy is ``Σ w_e max (x_u - x_v)²`` over the pairs in each hyperedge, which may have any
    number of nodes. The options, the counters and the state are as in :class:`GraphSparsifier`.

    Example:
        >>> sparsifier = HypergraphSparsifier(4, budget=8).update([[0, 1, 2], [2, 3], [2, 1, 0]])
        >>> incidence, weights = sparsifier.result()
        >>> incidence.toarray().astype(int).tolist(), weights.tolist()
        ([[1, 1, 1, 0], [0, 0, 1, 1]], [2.0, 1.0])
    """

    _HYPER = True

    def update(self, hyperedges: Any, weights: Any = None) -> Self:
        """Take the stream's next hyperedges.

        Equal sets of nodes add up. Those of weight zero or of fewer than two nodes are ignored,
        but count in ``n_seen`` and in the window.

        Args:
            hyperedges: Lists of node ids, or a sparse (m, n_nodes) incidence matrix.
            weights: m numbers; 1 each by default.

        Raises:
            ValueError: If an id is out of range, or a weight is negative or not finite. Nothing
                is changed then.
        """
        return self._add(read_hyperedges(hyperedges, weights, self._n_nodes))

    def result(self, *, hold: float | None = None) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the incidence matrix of at most ``budget`` hyperedges, and their weights.

        Args:
            hold: As in :meth:`GraphSparsifier.result`.
        """
        edges = self._result(hold)
        return edges.incidence(self._n_nodes), edges.weights.copy()
