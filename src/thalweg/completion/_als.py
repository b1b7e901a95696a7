"""Deep factorization with weight decay, by alternating ridge regressions.

Decay ``alpha/2 sum |F_l|^2`` on L factors equals the penalty ``alpha L/2 sum sigma_k^(2/L)`` on
their product, so two factors are enough at any depth. The entries have a mean square of 1.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from thalweg.completion._entries import Entries
from thalweg.completion._model import Model

_SPARE, _POWER_STEPS = 3, 3


@dataclass(frozen=True)
class State:
    """A balanced model with its singular values, and its mean squared error on the entries."""

    model: Model
    values: np.ndarray
    error: float = 1.0


@dataclass(frozen=True)
class Problem:
    """The entries to fit, and the penalty's form.

    ``cells`` numbers the entries that must be held out together, as a category's indicators must.
    """

    entries: Entries
    depth: int
    offsets: bool
    max_rank: int
    generator: np.random.Generator
    cells: np.ndarray | None = None

    def ridges(self, state: State, alpha: float) -> tuple[np.ndarray, float | None]:
        """Return the ridge on each component, the penalty's slope there; and that on offsets."""
        ridge = alpha * state.values ** (2 / self.depth - 1)
        return ridge, max(1e-9, 5 * state.error) if self.offsets else None

    def sweep(self, state: State, alpha: float) -> State:
        """Solve all rows, then all columns, and balance."""
        ridges = self.ridges(state, alpha)
        model, _ = state.model.with_rows_solved(self.entries, *ridges)
        flipped, error = model.transposed.with_rows_solved(self.entries.transposed, *ridges)
        return State(*flipped.transposed.balanced(), error / len(self.entries))

    def objective(self, state: State, alpha: float) -> float:
        """Return the loss with the penalty on the product."""
        penalty = alpha * self.depth * np.sum(state.values ** (2 / self.depth))
        return (state.error * len(self.entries) + float(penalty)) / 2

    def settle(self, state: State, alpha: float, tol: float, most: int) -> tuple[State, int, bool]:
        """Sweep until the objective changes by less than ``tol``; also count, and say if it did."""
        before, noise = np.inf, 1e-14 * len(self.entries)
        for sweeps in range(1, most + 1):
            state = self.sweep(state, alpha)
            after = self.objective(state, alpha)
            if abs(before - after) <= tol * after + noise:
                return state, sweeps, True
            before = after
        return state, most, False

    def grow(self, state: State, alpha: float) -> State:
        """Offer new directions for as long as all of them are taken.

        From depth 3 on, zero is a local minimum of every component, so none would grow by itself.
        """
        while (rank := state.model.rank) < self.max_rank:
            count = min(max(2, rank // 2), self.max_rank - rank)
            state = self._offer(state, alpha, count)
            if state.model.rank < rank + count:
                break
            state = self.sweep(state, alpha)
            if state.model.rank < rank + count:
                break
        return state

    def _offer(self, state: State, alpha: float, count: int) -> State:
        """Add the residual's leading directions where they pay for their penalty."""
        model, entries = state.model, self.entries
        u, pulls, v = leading_triplets(self.residual(state), count, self.generator)
        seen = np.einsum("ik,ik->k", entries.matrix(np.ones(len(entries))) @ v**2, u**2)
        sizes = pulls / np.maximum(seen, 1e-300)
        kept = pulls * sizes ** (1 - 2 / self.depth) > alpha
        if not kept.any():
            return state
        roots = np.sqrt(sizes[kept])
        left = np.hstack([model.left, u[:, kept] * roots])
        right = np.hstack([model.right, v[:, kept] * roots])
        return State(*replace(model, left=left, right=right).balanced(), state.error)

    def residual(self, state: State) -> sparse.csr_array:
        """Return what the model leaves of the entries, with zeros in the gaps."""
        return self.entries.matrix(state.model.residuals(self.entries))


def leading_triplets(
    matrix: sparse.csr_array, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return U, S and V of the largest singular values, roughly, by subspace iteration."""
    if flipped := matrix.shape[0] < matrix.shape[1]:
        matrix = matrix.T
    # Only the shorter side is ever orthogonalised.
    basis = generator.standard_normal((matrix.shape[1], min(count + _SPARE, matrix.shape[1])))
    back = matrix.T
    for _ in range(_POWER_STEPS):
        basis = np.linalg.qr(back @ (matrix @ basis))[0]
    image = matrix @ basis
    squares, turn = np.linalg.eigh(image.T @ image)
    values, turn = np.sqrt(np.maximum(squares[::-1][:count], 0)), turn[:, ::-1][:, :count]
    u, v = image @ turn / np.maximum(values, 1e-100), basis @ turn
    return (v, values, u) if flipped else (u, values, v)
