"""A low-rank matrix with offsets, and the steps that both solvers and ``transform`` share."""

from dataclasses import dataclass, replace

import numpy as np

from thalweg.completion._entries import Entries
from thalweg.completion._kernels import products_at, ridge_rows

# Singular values under this share of the largest are dropped.
NEGLIGIBLE = 1e-4
# In units of the entries' deviation.
_ZERO, _LEAST_RIDGE = 1e-9, 1e-10


@dataclass(frozen=True)
class Model:
    """``left @ right.T + row_offsets[:, None] + column_offsets``, for standardised entries."""

    left: np.ndarray
    right: np.ndarray
    row_offsets: np.ndarray
    column_offsets: np.ndarray

    @classmethod
    def of(cls, left: np.ndarray, right: np.ndarray) -> "Model":
        """Return a product without offsets."""
        return cls(left, right, np.zeros(len(left)), np.zeros(len(right)))

    @property
    def rank(self) -> int:
        """The width of the factors."""
        return self.left.shape[1]

    @property
    def transposed(self) -> "Model":
        """The model of the transposed matrix."""
        return Model(self.right, self.left, self.column_offsets, self.row_offsets)

    def at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the values at int64 indices."""
        left, right = (np.ascontiguousarray(factor) for factor in (self.left, self.right))
        offsets = self.row_offsets[rows] + self.column_offsets[columns]
        return products_at(left, right, rows, columns) + offsets

    def residuals(self, entries: Entries) -> np.ndarray:
        """Return the entries less the model's values."""
        return entries.values - self.at(entries.rows, entries.columns)

    def with_rows_solved(
        self, entries: Entries, ridge: np.ndarray, offset_ridge: float | None
    ) -> tuple["Model", float]:
        """Return the best rows for these entries with the columns fixed, and their squared error.

        An ``offset_ridge`` of None leaves the rows' offsets at 0.
        """
        offsets = int(offset_ridge is not None)
        other = np.ones((len(self.right), self.rank + offsets + 1))
        other[:, : self.rank], other[:, -1] = self.right, self.column_offsets
        ridges = np.maximum(np.append(ridge, [offset_ridge] * offsets), _LEAST_RIDGE)
        solved, error = ridge_rows(entries.starts, entries.columns, entries.values, other, ridges)
        row_offsets = solved[:, -1].copy() if offsets else np.zeros(len(solved))
        return Model(solved[:, : self.rank], self.right, row_offsets, self.column_offsets), error

    def balanced(self, most: int | None = None) -> tuple["Model", np.ndarray]:
        """Return the model as ``U sqrt(S)`` and ``V sqrt(S)``, cut to rank ``most``; and S."""
        if self.rank == 0:
            return self, np.empty(0)
        # Any R with R'R = F'F serves in place of a QR's, and the tall factors are touched twice.
        of_left, of_right = _root(self.left), _root(self.right)
        u, values, vt = np.linalg.svd(of_left @ of_right.T)
        kept = np.flatnonzero(values > max(NEGLIGIBLE * values[0], _ZERO))[:most]
        roots = np.sqrt(values[kept])
        left = self.left @ (of_right.T @ vt[kept].T / roots)
        right = self.right @ (of_left.T @ u[:, kept] / roots)
        return replace(self, left=left, right=right), values[kept]

    def padded(self, shape: tuple[int, int]) -> "Model":
        """Return the model with zeros for appended rows and columns."""
        rows, columns = (0, shape[0] - len(self.left)), (0, shape[1] - len(self.right))
        return Model(
            np.pad(self.left, (rows, (0, 0))),
            np.pad(self.right, (columns, (0, 0))),
            np.pad(self.row_offsets, rows),
            np.pad(self.column_offsets, columns),
        )


def _root(factor: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(factor.T @ factor)
    return (vectors * np.sqrt(np.maximum(values, 0))).T


@dataclass(frozen=True)
class Solution:
    """What a solver found, for standardised entries.

    Attributes:
        model: The fitted matrix.
        singular_values: Those of its product, descending.
        ridge: With ``offset_ridge``, what new rows are solved under.
        offset_ridge: None for no offsets.
        alpha: The weight decay.
        steps: Sweeps of the last fit, or steps of descent.
        converged: Whether ``tol`` was met.
    """

    model: Model
    singular_values: np.ndarray
    ridge: np.ndarray
    offset_ridge: float | None
    alpha: float
    steps: int
    converged: bool
