"""Tables, whose columns have units of their own or hold categories.

A table is a float matrix with NaN in its gaps, and ``levels``: for each column the number of its
categories, or 0 for numbers. A category's cell holds its number, from 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from thalweg.completion._correction import Correction, fit_correction
from thalweg.completion._entries import Entries, centre_and_scale, observed
from thalweg.completion._model import Model, Solution

# Only the most frequent categories of a column get an indicator, and can be filled in.
MOST_LEVELS = 32
_NARROW, _TALL, _FEWEST = 40, 4, 10
# The widest column's range may be this many times the narrowest one's, and the lower quartile's.
_EXTREME_RATIO, _QUARTILE_RATIO = 60, 15
# A correction costs a regression for each column, on a sample of the rows.
_MOST_CORRECTED, _SAMPLE, _LANDMARKS = 200, 3000, 256

Ridges = tuple[np.ndarray, float | None]


def is_table(values: np.ndarray) -> bool:
    """Return whether numbers are a table: a few long columns, or columns of unlike ranges."""
    rows, columns = values.shape
    if columns <= _NARROW and rows >= _TALL * columns:
        return True
    ranges = np.fmax.reduce(values) - np.fmin.reduce(values)
    ranges = ranges[(ranges > 0) & ((~np.isnan(values)).sum(0) >= min(_FEWEST, rows / 2))]
    if not ranges.size:
        return False
    least, quartile, most = np.quantile(ranges, [0, 0.25, 1])
    return bool(most > min(_EXTREME_RATIO * least, _QUARTILE_RATIO * quartile))


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and deviation; the deviation of a constant is 0."""
    means, deviations = np.zeros((2, values.shape[1]))
    for place, column in enumerate(values.T):
        if (seen := column[~np.isnan(column)]).size:
            means[place], deviation = centre_and_scale(seen, centre=True)
            deviations[place] = deviation * (seen.min() < seen.max())
    return means, deviations


@dataclass(frozen=True)
class Coding:
    """From a table to features: standardised numbers, and an indicator for each category."""

    levels: np.ndarray
    means: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, levels: np.ndarray) -> "Coding":
        """Return the coding that centres and scales this table."""
        plain = cls(levels, np.zeros(1), np.ones(1))
        means, units = moments(plain.encode(values))
        for column in np.flatnonzero(levels):
            # One unit for all of a column's indicators, or a rare category would outweigh the rest.
            own = plain.owners == column
            units[own] = np.sqrt(2) * units[own].max()
        return cls(levels, means, units)

    @property
    def owners(self) -> np.ndarray:
        """The column of each feature."""
        return np.repeat(np.arange(len(self.levels)), np.maximum(self.levels, 1))

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return the features, with NaN in all of those of a gap."""
        owners = self.owners
        features = values[:, owners].astype(np.float64)
        level = np.arange(len(owners)) - np.searchsorted(owners, owners)
        indicator = (self.levels[owners] > 0) & ~np.isnan(features)
        features = np.where(indicator, features == level, features)
        return (features - self.means) / np.where(self.units > 0, self.units, np.inf)

    def decode(self, features: np.ndarray) -> np.ndarray:
        """Return the table of these features, with the likeliest category in each cell."""
        owners, raw = self.owners, features * self.units + self.means
        values = raw[:, np.searchsorted(owners, np.arange(len(self.levels)))]
        for column in np.flatnonzero(self.levels):
            values[:, column] = raw[:, owners == column].argmax(1)
        return values


@dataclass(frozen=True)
class TableModel:
    """What a table needs beside the low-rank model of its features.

    Attributes:
        coding: Of the columns.
        landmarks: Some filled rows of features, on which the corrections are centred.
        corrections: By column.
    """

    coding: Coding
    landmarks: np.ndarray
    corrections: dict[int, Correction]

    def fill(self, values: np.ndarray, model: Model, ridges: Ridges) -> np.ndarray:
        """Return the table with its gaps filled."""
        features, owners = _filled(self.coding.encode(values), model, ridges), self.coding.owners
        gaps, better = np.isnan(values), features.copy()
        for column, correction in self.corrections.items():
            rows, own = np.flatnonzero(gaps[:, column]), owners == column
            for start in range(0, len(rows), _SAMPLE):
                some = rows[start : start + _SAMPLE]
                better[np.ix_(some, own)] = correction.predict(features[some], self.landmarks, own)
        return np.where(gaps, self.coding.decode(better), values)

    def state(self) -> dict[str, Any]:
        """Return the model as arrays and built-in values."""
        corrections = {column: dict(vars(one)) for column, one in self.corrections.items()}
        return vars(self) | {"coding": dict(vars(self.coding)), "corrections": corrections}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "TableModel":
        """Return the model that gave this state."""
        corrections = {column: Correction(**one) for column, one in state["corrections"].items()}
        return cls(Coding(**state["coding"]), state["landmarks"], corrections)


def fit_table(
    values: np.ndarray,
    levels: np.ndarray,
    solve: Callable[[Entries, np.ndarray], Solution],
    generator: np.random.Generator,
) -> tuple[TableModel, Solution]:
    """Fit a table. ``solve`` fits its features, given the number of each one's cell."""
    coding = Coding.of(values, levels)
    features, owners = coding.encode(values), coding.owners
    entries = observed(features)
    cells = np.unique(entries.rows * len(levels) + owners[entries.columns], return_inverse=True)[1]
    found = solve(entries, cells)
    ridges = (found.ridge, found.offset_ridge)
    sample = features[generator.permutation(len(features))[:_SAMPLE]]
    landmarks, corrections = _filled(sample[:_LANDMARKS], found.model, ridges), {}
    for column in range(len(levels)) if len(levels) <= _MOST_CORRECTED else ():
        own = owners == column
        rows = sample[~np.isnan(sample[:, own.argmax()])]
        if len(rows) >= _FEWEST and coding.units[own].any():
            # Filled without this column, the rows look as those with a gap in it will.
            inputs = _filled(np.where(own, np.nan, rows), found.model, ridges)
            corrections[column] = fit_correction(inputs, rows[:, own], landmarks, own)
    return TableModel(coding, landmarks, corrections), found


def _filled(features: np.ndarray, model: Model, ridges: Ridges) -> np.ndarray:
    solved, _ = model.with_rows_solved(observed(features), *ridges)
    return np.where(np.isnan(features), solved.left @ solved.right.T, features)
