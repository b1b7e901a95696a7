"""Fitting: from rows and options to the subspace, the gains and the stored codes."""

import math
from dataclasses import dataclass

import numpy as np

from thalweg._io.arrays import allocate
from thalweg.errors import InputError
from thalweg.neighbors._rows import Rows
from thalweg.neighbors._spectrum import Spikes, is_noise_floor, noise_and_rank, threshold
from thalweg.neighbors._subspace import Decomposition, Frame

_FEWEST, _ROUNDING = 16, 1e-6
# Up to this ratio of a direction's spread to the noise, float32 rounds by under 1% of the noise.
_FLOAT32_RANGE = 2**15


@dataclass(frozen=True)
class Subspace:
    """The subspace in which neighbours are searched.

    Attributes:
        directions: (rank, d), or None for the raw centred data.
        gains: A factor on each direction.
        noise: The standard deviation of the noise, in the frame's unit.
        observed: Each direction's variance over that of the noise; None without noise.
        blank: Whether nothing stands out from the noise.
        warning: What the user should know of this choice.
    """

    directions: np.ndarray | None
    gains: np.ndarray
    noise: float = 0.0
    observed: np.ndarray | None = None
    blank: bool = False
    warning: str = ""

    def precision(self, rows: Rows) -> np.dtype:
        """Return the dtype of the codes: float32 only where its rounding is lost in the noise."""
        noisy = self.observed is not None and self.observed[0] < _FLOAT32_RANGE**2
        return np.dtype(np.float32) if noisy else rows.dtype


def choose_subspace(
    rows: Rows, frame: Frame, columns: int, *, rank: int | None, noise: float | None, shrink: bool
) -> Subspace:
    """Return the subspace. ``columns`` vary; a ``rank`` or ``noise`` of None is estimated."""
    freedom = rows.shape[0] - 1
    shorter, longer = sorted((freedom, columns))
    if rank is not None and rank > shorter:
        raise InputError(
            f"rank={rank} is more than the data has: with n_samples={rows.shape[0]} and "
            f"n_features={rows.shape[1]}, of which {columns} vary, it is at most {shorter}."
        )
    if rank is None and noise == 0:
        return _raw(rows, "noise=0")
    if rank is None and shorter < (_FEWEST if noise is None else 1):
        return _raw(rows, f"that takes over {_FEWEST} rows, and {_FEWEST} columns that vary")
    decomposition = Decomposition(rows, frame)
    values, bar = decomposition.values[:shorter], threshold(freedom, columns, shrink=shrink)
    if noise is None:
        variance, found = noise_and_rank(values, longer, bar)
        if rank is None and found == shorter // 2:
            return _raw(rows, "half of the spectrum stands above the rest, as in clean data")
        # Where only rounding is left, its shape does not matter, and nothing is lost with it.
        above = noise_and_rank(values, longer, threshold(freedom, columns, shrink=True))[1]
        matters = values[above:].sum() > _ROUNDING * values.sum()
        if rank is None and matters and not is_noise_floor(values, longer, above):
            return _raw(rows, "the spectrum's tail falls more steeply than noise, as in clean data")
    else:
        # The lower bound keeps a division by a vanishing noise from overflowing.
        variance = max((noise / frame.unit) ** 2, 1e-100 * (noise > 0))
        found = int((values > variance * bar).sum())
    kept = rank or max(found, 1)
    directions, ones = decomposition.directions(kept), np.ones(kept)
    if variance == 0:
        return Subspace(directions, ones)
    observed, deviation = values[:kept] / (freedom * variance), math.sqrt(variance)
    if rank is None and found == 0:
        warning = (
            f"No component stands out from noise of {deviation * frame.unit:.3g}, so the "
            "neighbours mean nothing. One is kept."
        )
        return Subspace(directions, ones, deviation, observed, blank=True, warning=warning)
    gains = Spikes.of(observed, columns / freedom).gains if shrink else ones
    return Subspace(directions, gains, deviation, observed)


def _raw(rows: Rows, cause: str) -> Subspace:
    warning = f"No noise floor was found ({cause}), so the raw data is searched."
    advice = "" if cause == "noise=0" else " If you know the noise or the rank, give it."
    return Subspace(None, np.ones(rows.shape[1]), warning=warning + advice)


def encode(rows: Rows, frame: Frame, basis: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """Return the rows' codes, in the frame's unit. A basis of None is the identity."""
    shape = (rows.shape[0], rows.shape[1] if basis is None else len(basis))
    # Centring queries in float32 would lose the digits that float64 codes are meant to keep.
    rows.dtype = np.promote_types(rows.dtype, dtype)
    return frame.project(rows, basis, allocate(shape, dtype, spill=not rows.in_memory))


def split(
    rows: Rows, frame: Frame, rank: int, seed: int, dtype: np.dtype
) -> list[dict[str, np.ndarray]]:
    """Return for each random half its ``members``, and the other half's ``basis`` and ``codes``."""
    first = np.random.default_rng(seed).permutation(rows.shape[0]) < rows.shape[0] // 2
    halves = []
    for inside in (first, ~first):
        basis = Decomposition(rows, frame, ~inside).directions(rank)
        codes = encode(rows, frame, basis, dtype)
        halves.append({"members": np.flatnonzero(inside), "basis": basis, "codes": codes})
    return halves
