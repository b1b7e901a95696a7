"""Reading a matrix in batches of rows, from memory or from disk."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from thalweg.errors import InputError

_BATCH_BYTES = 2**27


class Rows:
    """An array, a data frame, or anything with a shape and row slices.

    Attributes:
        shape: Rows and columns.
        dtype: The precision of the products: float32 for float32 data, and else float64.
        in_memory: False for what may be larger than the memory.
    """

    def __init__(self, data: Any, batch_size: int) -> None:
        if sparse.issparse(data):
            raise InputError(
                "Sparse input is not supported, since centring would fill it. Pass X.toarray()."
            )
        shape = getattr(data, "shape", ())
        sliced = len(shape) == 2 and all(shape) and hasattr(data, "__getitem__")
        self._data = data if sliced and not hasattr(data, "iloc") else _checked(data)
        self.shape: tuple[int, int] = (int(self._data.shape[0]), int(self._data.shape[1]))
        self.in_memory = type(self._data) is np.ndarray
        self.dtype = _checked(self._data[:1]).dtype
        widest = _BATCH_BYTES // (self.shape[1] * self.dtype.itemsize)
        self._step = max(1, min(batch_size, widest))

    def batches(self, first: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each batch with its slice. A batch may be a view of the data: never write to it."""
        for start in range(first, self.shape[0], self._step):
            place = slice(start, min(start + self._step, self.shape[0]))
            batch = self._data[place]
            if np.ma.is_masked(batch):
                raise InputError("X has masked entries. Fill them, as DeepMatrixImputer does.")
            if type(batch) is not np.ndarray or batch.dtype != self.dtype:
                batch = _checked(batch).astype(self.dtype, copy=False)
            yield place, batch

    def select(self, mask: np.ndarray) -> "Rows":
        """Return some of the rows. All are checked, so that an error names the right one."""
        chosen = []
        for place, batch in self.batches():
            check_finite(place, batch)
            chosen.append(batch[mask[place]])
        return Rows(np.concatenate(chosen), self._step)


def _checked(data: Any) -> np.ndarray:
    array = check_array(data, dtype="numeric", ensure_all_finite=False, input_name="X")
    single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    return array.astype(np.float32 if single else np.float64, copy=False)


class NotFiniteError(InputError):
    """A cell is NaN or infinite. ``row`` and ``column`` count from 0."""

    def __init__(self, row: int, column: int) -> None:
        super().__init__(row, column)
        self.row, self.column = row, column

    def __str__(self) -> str:
        return (
            f"X[{self.row}, {self.column}] is NaN or infinity. Drop the row, or fill the gaps "
            "first, as DeepMatrixImputer does."
        )


def check_finite(place: slice, batch: np.ndarray) -> None:
    """Raise :class:`NotFiniteError` if the batch has NaN or infinity in it."""
    if not (finite := np.isfinite(batch)).all():
        row, column = np.unravel_index(finite.argmin(), finite.shape)
        raise NotFiniteError(place.start + int(row), int(column))
