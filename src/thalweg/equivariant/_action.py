"""A group, given by how its generators permute a set."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from thalweg._checks import check_integer
from thalweg._io.arrays import check_memory
from thalweg.equivariant._labels import orbits_of
from thalweg.errors import InputError


class Action:
    """A finite group that permutes ``size`` points, and so a vector by ``(g·x)[g[i]] = x[i]``.

    ``a * b`` acts on pairs, at index ``i * b.size + j``; ``a ** k`` on k-tuples, where ``a ** 0``
    is one point; and ``a + b`` on the points of ``a`` followed by those of ``b``. There, and
    between a layer's source and target, generator j of one moves together with generator j of
    the other. So ``a * a`` renames rows and columns at once, as in an adjacency matrix. For
    factors that move apart, give each the identity in the rows where the other moves.

    Args:
        generators: Integers of shape (k, size). Each row has the images of 0 to size - 1.

    Raises:
        ValueError: If a row is not a permutation.

    Example:
        >>> mirror = Action([[2, 1, 0]])
        >>> mirror.orbits().tolist()
        [0, 1, 0]
        >>> (Action.symmetric(3) ** 2).orbits().tolist()
        [0, 1, 1, 1, 0, 1, 1, 1, 0]
    """

    def __init__(self, generators: ArrayLike) -> None:
        wanted = "generators must be whole numbers of shape (generators, points), as [[1, 0, 2]]"
        try:
            rows = np.asarray(generators)
        except ValueError as error:
            raise InputError(f"{wanted}, got rows of unequal lengths.") from error
        if rows.ndim != 2 or not rows.shape[1] or rows.dtype.kind not in "iu":
            raise InputError(f"{wanted}, got {rows.dtype} of shape {rows.shape}.")
        points = np.arange(rows.shape[1])
        for number, row in enumerate(rows):
            if (np.sort(row) != points).any():
                raise InputError(
                    f"Generator {number} must be a permutation of 0 to {points[-1]}, got a row "
                    f"without {np.setdiff1d(points, row)[0]}. List each point's image, not cycles."
                )
        self._generators = rows.astype(np.int64)
        self._generators.flags.writeable = False

    @classmethod
    def symmetric(cls, n: int) -> "Action":
        """Return all permutations of ``n`` points, by two generators: a swap and a rotation."""
        check_integer("n", n, least=1)
        swap = np.arange(n)
        swap[:2] = swap[:2][::-1].copy()
        return cls([swap, np.roll(np.arange(n), -1)])

    @classmethod
    def cyclic(cls, n: int) -> "Action":
        """Return the rotations of a ring of ``n`` points, by one generator."""
        check_integer("n", n, least=1)
        return cls([np.roll(np.arange(n), -1)])

    @property
    def generators(self) -> np.ndarray:
        """The permutations, one per row; read-only."""
        return self._generators

    @property
    def size(self) -> int:
        """The number of points."""
        return self._generators.shape[1]

    def orbits(self) -> np.ndarray:
        """Return each point's orbit, numbered in order of first appearance."""
        return orbits_of(self._generators, self.size).astype(np.int64)

    def __mul__(self, other: "Action") -> "Action":
        if not isinstance(other, Action):
            return NotImplemented
        check_actions(left=self, right=other)
        self._check_room(size := self.size * other.size)
        pairs = self.generators[:, :, None] * other.size + other.generators[:, None, :]
        return Action(pairs.reshape(len(pairs), size))

    def __pow__(self, k: int) -> "Action":
        check_integer("The power", k, least=0)
        tuples = Action(np.zeros((len(self.generators), 1), np.int64))
        self._check_room(min(self.size ** min(int(k), 64), 2**64))
        for _ in range(k if self.size > 1 else 0):
            tuples *= self
        return tuples

    def __add__(self, other: "Action") -> "Action":
        if not isinstance(other, Action):
            return NotImplemented
        check_actions(left=self, right=other)
        return Action(np.hstack([self.generators, other.generators + self.size]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Action) and np.array_equal(self.generators, other.generators)

    def __hash__(self) -> int:
        return hash((self.size, self.generators.tobytes()))

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, since a copied array would be writeable, and tables are cached.
        return Action, (self._generators,)

    def __repr__(self) -> str:
        return f"Action(size={self.size}, generators={len(self.generators)})"

    def _check_room(self, size: int) -> None:
        needed = 16 * size * (len(self.generators) + 1)
        check_memory(needed, f"An action on {size:,} points", "Take fewer or smaller factors.")


def check_actions(**actions: Action) -> None:
    """Raise ``InputError`` unless all arguments are actions with equally many generators."""
    for name, action in actions.items():
        if not isinstance(action, Action):
            raise InputError(f"{name} must be an Action, got {type(action).__name__}.")
    counts = {name: len(action.generators) for name, action in actions.items()}
    if len(set(counts.values())) > 1:
        listed = " and ".join(f"{count} for {name}" for name, count in counts.items())
        raise InputError(
            f"Actions of one group must have equally many generators, got {listed}. Derive one "
            "from the other, as in `a ** 0`, or add identity rows where one does not move."
        )
