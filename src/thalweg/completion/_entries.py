"""The observed entries of a matrix, in one form whatever the input's."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from thalweg.errors import InputError


@dataclass(frozen=True)
class Entries:
    """Observations in row-major order."""

    shape: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Where each row's entries begin, and where the last one's end."""
        return np.concatenate([[0], np.bincount(self.rows, minlength=self.shape[0]).cumsum()])

    @functools.cached_property
    def transposed(self) -> "Entries":
        """The same entries, column by column."""
        flipped = self.matrix(self.values).tocsc()
        columns = np.repeat(np.arange(self.shape[1]), np.diff(flipped.indptr))
        return Entries(self.shape[::-1], columns, flipped.indices.astype(np.int64), flipped.data)

    def matrix(self, values: np.ndarray) -> sparse.csr_array:
        """Return a sparse matrix that has other values in the same places."""
        return sparse.csr_array((values, self.columns, self.starts), self.shape)

    def dense(self) -> np.ndarray:
        """Return the matrix, with NaN in its gaps."""
        matrix = np.full(self.shape, np.nan)
        matrix[self.rows, self.columns] = self.values
        return matrix

    def select(self, mask: np.ndarray) -> "Entries":
        """Return some of the entries."""
        return Entries(self.shape, self.rows[mask], self.columns[mask], self.values[mask])

    def standardised(self, mean: float, scale: float) -> "Entries":
        """Return the entries as ``(value - mean) / scale``."""
        return replace(self, values=(self.values - mean) / scale)


def as_matrix(data: Any) -> Any:
    """Return a 2-d float array, in which NaN is a gap, or a sparse matrix. It may be ``data``."""
    if sparse.issparse(data):
        if data.ndim != 2 or not all(data.shape) or data.dtype.kind == "c":
            raise InputError(f"X must be a real matrix, got {data.dtype} of shape {data.shape}.")
        return data
    array = check_array(data, dtype="numeric", ensure_all_finite=False, input_name="X")
    array = array.astype(np.float32 if array.dtype == np.float32 else np.float64, copy=False)
    return np.where(data.mask, np.nan, array) if np.ma.is_masked(data) else array


def observed(matrix: Any) -> Entries:
    """Return the entries that are not NaN; of a sparse matrix, those stored, zeros too.

    Raises:
        ValueError: If an entry is infinite, or is stored twice.
    """
    if sparse.issparse(matrix):
        rows, columns, values = _stored(matrix)
    else:
        rows, columns = np.nonzero(~np.isnan(matrix))
        values = matrix[rows, columns]
    if (infinite := np.flatnonzero(np.isinf(values))).size:
        at = infinite[0]
        raise InputError(f"X[{rows[at]}, {columns[at]}] is infinity. Mark a gap with NaN.")
    indices = (np.ascontiguousarray(index, np.int64) for index in (rows, columns))
    return Entries(matrix.shape, *indices, values.astype(np.float64))  # type: ignore[call-arg]


def _stored(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    coo = matrix.tocoo()
    places = coo.row.astype(np.int64) * coo.shape[1] + coo.col
    order = np.argsort(places, kind="stable")
    if (twice := np.flatnonzero(np.diff(places[order]) == 0)).size:
        at = order[twice[0]]
        raise InputError(
            f"X[{coo.row[at]}, {coo.col[at]}] is stored more than once, and duplicates would add "
            "up. Keep one of them, or their mean."
        )
    order = order[~np.isnan(coo.data[order].astype(np.float64))]
    return coo.row[order], coo.col[order], coo.data[order]


def centre_and_scale(values: np.ndarray, *, centre: bool) -> tuple[float, float]:
    """Return the mean, or 0, and the root mean square about it, or 1 if that is 0."""
    # Dividing by the largest first keeps the squares from overflowing, and a constant exact.
    if (peak := float(np.abs(values).max())) == 0:
        return 0.0, 1.0
    mean = float(np.mean(values / peak)) if centre else 0.0
    return mean * peak, peak * float(np.sqrt(np.mean((values / peak - mean) ** 2))) or 1.0
