"""The orbits of a group on pairs of an output and an input entry. Each is one weight."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from thalweg.equivariant._action import Action
from thalweg.equivariant._labels import first_places, orbits_of
from thalweg.errors import InputError

MOST_PAIRS = 2**26


@dataclass(frozen=True)
class Band:
    """The rows of a table that belong to one orbit of the target.

    Attributes:
        entries: The target's entries in that orbit.
        orbits: The orbits of pairs that meet them, ascending.
        neighbours: For each of those, (entries, n): the n inputs that it gives each entry.
    """

    entries: np.ndarray
    orbits: np.ndarray
    neighbours: list[np.ndarray]


@dataclass(frozen=True)
class Table:
    """Every pair's orbit, numbered by first appearance. That order is the order of saved weights.

    Attributes:
        pairs: (target.size, source.size) orbits.
        rows: The orbit of each entry of the target.
        sizes: For each orbit of pairs, how many inputs it gives an entry that it meets.
        fans: For each orbit of pairs, how many such orbits meet those entries.
    """

    pairs: np.ndarray
    rows: np.ndarray
    sizes: np.ndarray
    fans: np.ndarray

    def bands(self) -> Iterator[Band]:
        """Yield a band for each orbit of the target, in their order."""
        for row in range(int(self.rows.max()) + 1):
            entries = np.flatnonzero(self.rows == row)
            orbits = np.unique(self.pairs[entries[0]])
            # Rows of one band hold each orbit equally often, so one sort lines them all up.
            inputs = self.pairs[entries].argsort(axis=1, kind="stable")
            yield Band(entries, orbits, np.split(inputs, self.sizes[orbits].cumsum()[:-1], axis=1))


@functools.lru_cache(maxsize=8)
def table_of(source: Action, target: Action) -> Table:
    """Return the table, in time that grows with its size and not with the order of the group."""
    if (size := source.size * target.size) > MOST_PAIRS:
        raise InputError(
            f"A layer from {source.size:,} to {target.size:,} points has {size:,} pairs, and at "
            f"most {MOST_PAIRS:,} fit in its table of orbits. Only Action.symmetric(n) and its "
            "powers up to 2 need no table; for a graph, put the nodes' features on the diagonal."
        )
    moves = (
        (down[:, None] * source.size + across).ravel()
        for down, across in zip(target.generators, source.generators, strict=True)
    )
    pairs, rows = orbits_of(moves, size).reshape(target.size, source.size), target.orbits()
    band = rows[first_places(pairs) // source.size]
    sizes = np.bincount(pairs.ravel()) // np.bincount(rows)[band]
    return Table(pairs, rows, sizes, np.bincount(band)[band])
