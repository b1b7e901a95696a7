"""Weighted edges or hyperedges in flat arrays: what every step takes and returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from thalweg.sparsify._machine import loop, part

# Unsigned, which spares the kernels a test for a negative index.
NODE = np.uint32
PAIRS = np.empty(0, np.int64)


@part
def span(starts: np.ndarray, edge: int) -> tuple[int, int]:
    """Return where an edge's nodes begin and end."""
    if len(starts) == 0:
        return 2 * edge, 2 * edge + 2
    return starts[edge], starts[edge + 1]


@loop
def _add_degrees(
    starts: np.ndarray, nodes: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for edge in range(len(weights)):
        begin, end = span(starts, edge)
        for i in range(begin, end):
            out[nodes[i]] += weights[edge]


def offsets(ranks: np.ndarray) -> np.ndarray:
    """Return the ``starts`` of hyperedges that have these numbers of nodes."""
    starts = np.zeros(len(ranks) + 1, np.int64)
    np.cumsum(ranks, out=starts[1:])
    return starts


@dataclass(frozen=True)
class Edges:
    """Edges or hyperedges.

    Attributes:
        starts: Where each one's nodes begin, and where the last ends. A graph has ``PAIRS``.
        nodes: The nodes of each in turn.
        weights: In a batch that has yet to be stored, 0 marks an item to ignore.
        variance: What sampling has added to each weight, over that weight squared. It is relative
            so that no scale of weights can overflow it.
    """

    starts: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray
    variance: np.ndarray

    @classmethod
    def exact(cls, starts: np.ndarray, nodes: np.ndarray, weights: np.ndarray) -> "Edges":
        """Return edges that were not sampled, and so have no variance."""
        return cls(starts, nodes.reshape(-1), weights, np.zeros(len(weights)))

    @classmethod
    def empty(cls, *, hyper: bool) -> "Edges":
        """Return no edges."""
        return cls.exact(np.zeros(1, np.int64) if hyper else PAIRS, np.empty(0, NODE), np.empty(0))

    @classmethod
    def joined(cls, parts: Sequence["Edges"]) -> "Edges":
        """Return one or more parts as one."""
        hyper = parts[0].hyper
        return cls(
            offsets(np.concatenate([part.ranks for part in parts])) if hyper else PAIRS,
            np.concatenate([part.nodes for part in parts]),
            np.concatenate([part.weights for part in parts]),
            np.concatenate([part.variance for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def hyper(self) -> bool:
        """Whether these belong to a hypergraph."""
        return len(self.starts) > 0

    @property
    def all_pairs(self) -> bool:
        """Whether every stored edge has two nodes, as a hypergraph's may too."""
        return len(self.nodes) == 2 * len(self)

    @property
    def ranks(self) -> np.ndarray:
        """The number of nodes of each."""
        return np.diff(self.starts) if self.hyper else np.full(len(self), 2)

    def part(self, begin: int, end: int) -> "Edges":
        """Return a view of a range."""
        if self.hyper:
            starts = self.starts[begin : end + 1]
            starts, nodes = starts - starts[0], self.nodes[starts[0] : starts[-1]]
        else:
            starts, nodes = PAIRS, self.nodes[2 * begin : 2 * end]
        return Edges(starts, nodes, self.weights[begin:end], self.variance[begin:end])

    def take(self, chosen: np.ndarray) -> "Edges":
        """Return a copy of the edges with these indices."""
        if self.hyper:
            ranks = self.starts[chosen + 1] - self.starts[chosen]
            starts = offsets(ranks)
            shift = np.repeat(self.starts[chosen] - starts[:-1], ranks)
            nodes = self.nodes[np.arange(starts[-1]) + shift]
        else:
            starts, nodes = PAIRS, self.nodes.view(np.uint64)[chosen].view(NODE)
        return Edges(starts, nodes, self.weights[chosen], self.variance[chosen])

    def survivors(self, chosen: np.ndarray, chances: np.ndarray) -> "Edges":
        """Return the sampled edges, each with its weight divided by its sampling probability."""
        kept, p = self.take(chosen), chances[chosen]
        weights, variance = kept.weights, kept.variance
        weights /= p
        variance *= p
        variance += np.subtract(1, p, out=p)
        return kept

    def degrees(self, n_nodes: int) -> np.ndarray:
        """Return the total weight at each node."""
        _add_degrees(self.starts, self.nodes, self.weights, degrees := np.zeros(n_nodes))
        return degrees

    def adjacency(self, n_nodes: int) -> sparse.csr_array:
        """Return a graph's symmetric matrix."""
        # scikit-learn takes no 64-bit indices.
        u, v = self.nodes.astype(np.int32).reshape(-1, 2).T
        entries = np.tile(self.weights, 2), (np.concatenate([u, v]), np.concatenate([v, u]))
        return sparse.csr_array(entries, shape=(n_nodes, n_nodes))

    def incidence(self, n_nodes: int) -> sparse.csr_array:
        """Return a hypergraph's matrix of ones, a row for each hyperedge."""
        index = np.int32 if len(self.nodes) < 2**31 else np.int64
        entries = np.ones(len(self.nodes)), self.nodes.astype(index), self.starts.astype(index)
        return sparse.csr_array(entries, shape=(len(self), n_nodes))
