"""The passes over the data: its centre, its principal directions, and its coordinates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from thalweg._io.arrays import check_memory
from thalweg.errors import InputError
from thalweg.neighbors._rows import Rows, check_finite

# Squares of values within 2**-20 to 2**20, summed over a batch, are safe in float32.
_SAFE_EXPONENT = 20


@dataclass(frozen=True)
class Frame:
    """The origin and the unit in which the work is done. The unit is a power of two."""

    mean: np.ndarray
    unit: float

    def centred(self, rows: Rows, first: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the batches in this frame. Each is overwritten by the next."""
        # Centring before any product keeps float32 data far from the origin from cancelling.
        origin, buffer = self.mean.astype(rows.dtype), None
        for place, batch in rows.batches(first):
            buffer = np.empty(batch.shape, rows.dtype) if buffer is None else buffer
            centred = np.subtract(batch, origin, out=buffer[: len(batch)])
            yield place, centred if self.unit == 1 else np.divide(centred, self.unit, out=centred)

    def project(self, rows: Rows, basis: np.ndarray | None, out: np.ndarray) -> np.ndarray:
        """Fill ``out`` with ``basis (x - mean) / unit`` for each row. None is the identity."""
        # Correct for the error of rounding the mean to the rows' dtype, so that all dtypes agree.
        rest = (self.mean - self.mean.astype(rows.dtype)) / self.unit
        rest = (rest if basis is None else basis @ rest).astype(rows.dtype)
        onto = None if basis is None else basis.T.astype(rows.dtype)
        for place, batch in self.centred(rows):
            with np.errstate(invalid="ignore", over="ignore"):
                np.subtract(batch if onto is None else batch @ onto, rest, out=out[place])
            # NaN and infinity survive the product, where they are far cheaper to look for.
            if not np.isfinite(out[place]).all():
                check_finite(place, batch)
                raise InputError("X lies too far from the data for float32. Check its units.")
        return out


def find_frame(rows: Rows) -> tuple[Frame, int]:
    """Return the data's frame, and the number of its columns that are not constant."""
    total = np.zeros(rows.shape[1])
    low, high = total + np.inf, total - np.inf
    for place, batch in rows.batches():
        low, high = np.minimum(low, batch.min(0)), np.maximum(high, batch.max(0))
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            check_finite(place, batch)
        total += batch.sum(0, dtype=np.float64)
    varies = low < high
    exponent = math.frexp((high - low).max())[1] - 1
    unit = 2.0**exponent if abs(exponent) > _SAFE_EXPONENT else 1.0
    return Frame(np.where(varies, total / rows.shape[0], low), unit), int(varies.sum())


class Decomposition:
    """The eigenvalues of the scatter matrix, descending, and its leading directions.

    Args:
        rows: The data.
        frame: Its frame.
        among: A mask of the rows to use. None is all.
    """

    def __init__(self, rows: Rows, frame: Frame, among: np.ndarray | None = None) -> None:
        self._rows, self._frame, self._among = rows, frame, among
        self._wide, side = rows.shape[0] < rows.shape[1], min(rows.shape)
        purpose = f"Decomposing {rows.shape[0]:,} x {rows.shape[1]:,} values"
        check_memory(4 * 8 * side**2, purpose, "Use fewer columns or fewer rows.")
        values, vectors = np.linalg.eigh(self._gram() if self._wide else self._scatter())
        self.values, self._vectors = np.maximum(values[::-1], 0), vectors[:, ::-1]

    def directions(self, count: int) -> np.ndarray:
        """Return the leading directions as orthonormal rows, each with its largest entry > 0."""
        found = self._vectors[:, :count]
        if self._wide:
            weights, spanned = (
                found.astype(self._rows.dtype),
                np.zeros((self._rows.shape[1], count)),
            )
            for place, batch in self._batches():
                spanned += batch.T @ weights[place]
            found = np.linalg.qr(spanned)[0]
        signs = np.sign(found[np.abs(found).argmax(0), np.arange(count)])
        return np.ascontiguousarray((found * signs).T)

    def _batches(self, first: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
        for place, batch in self._frame.centred(self._rows, first):
            if self._among is not None:
                batch[~self._among[place]] = 0
            yield place, batch

    def _scatter(self) -> np.ndarray:
        scatter = np.zeros((self._rows.shape[1],) * 2)
        for _, batch in self._batches():
            scatter += batch.T @ batch
        return scatter

    def _gram(self) -> np.ndarray:
        """Return the lower triangle of the rows' inner products, which is all that eigh reads."""
        gram = np.zeros((self._rows.shape[0],) * 2)
        for place, batch in self._batches():
            gram[place, place] = batch @ batch.T
            for below, other in self._batches(place.stop):
                gram[below, place] = other @ batch.T
        return gram
