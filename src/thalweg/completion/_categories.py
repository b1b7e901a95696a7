"""Columns of categories, in a data frame or a file, as the numbers that a table holds."""

import numbers
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from thalweg.completion._table import MOST_LEVELS
from thalweg.errors import InputError

# For each column of a frame: None for numbers, or its categories. With none it is left alone.
Categories = list[list[Any] | None]


def find_categories(seen: Iterable[Hashable], *, declared: bool = False) -> list[Any]:
    """Return the most frequent values; none if most are unique, as ids and free text are."""
    counts = Counter(seen)
    if not declared and not 2 <= len(counts) <= counts.total() / 2:
        return []
    return [value for value, _ in counts.most_common(MOST_LEVELS)]


def to_codes(cells: Iterable[Hashable], gaps: Any, categories: Sequence[Any]) -> np.ndarray:
    """Return each cell's place among the categories, -1 for any other value, and NaN for a gap."""
    places = {value: place for place, value in enumerate(categories)}
    return np.where(gaps, np.nan, [places.get(cell, -1) for cell in cells])


def frame_categories(data: Any) -> Categories | None:
    """Return the categories of a pandas frame; None for anything that holds only numbers."""
    if not hasattr(data, "iloc") or data.ndim != 2:
        return None
    found = [_column_categories(column) for _, column in data.items()]
    return found if any(one is not None for one in found) else None


def _column_categories(column: Any) -> list[Any] | None:
    if column.dtype.kind in "iufc" or column.dtype == np.bool_:
        return None
    if column.dtype.kind in "mM":
        return []
    seen, declared = column.dropna().tolist(), column.dtype.name == "category"
    if not declared and all(isinstance(c, numbers.Real) and not isinstance(c, bool) for c in seen):
        return None
    if not all(isinstance(cell, Hashable) for cell in seen):
        return []
    return find_categories(seen, declared=declared or column.dtype.kind == "b")


def frame_values(frame: Any, categories: Categories) -> np.ndarray:
    """Return a frame as a table. A column that is left alone becomes a constant."""
    if not hasattr(frame, "iloc"):
        raise InputError("The imputer was fitted on a data frame with categories, so needs one.")
    values = np.zeros(frame.shape)
    for place, ((name, column), known) in enumerate(zip(frame.items(), categories, strict=True)):
        if known:
            values[:, place] = to_codes(column.tolist(), column.isna(), known)
        elif known is None:
            try:
                values[:, place] = column.to_numpy(np.float64, na_value=np.nan)
            except (TypeError, ValueError):
                raise InputError(
                    f"Column {name!r} held numbers in fit, and now has text."
                ) from None
    return values


def filled_frame(frame: Any, filled: np.ndarray, categories: Categories) -> Any:
    """Return a copy of a frame, with its gaps taken from the filled table."""
    frame = frame.copy()
    for place, known in enumerate(categories):
        column = frame.iloc[:, place]
        if known == [] or not (gaps := column.isna().to_numpy()).any():
            continue
        if known is None:
            frame.isetitem(place, filled[:, place])
            continue
        fills = [known[int(code)] for code in filled[gaps, place]]
        if column.dtype.name == "category":
            lacking = [one for one in dict.fromkeys(fills) if one not in column.cat.categories]
            column = column.cat.add_categories(lacking)
        else:
            # pandas reads a column that has only gaps as one of floats.
            column = column.astype(object) if gaps.all() else column.copy()
        column.iloc[np.flatnonzero(gaps)] = fills
        frame.isetitem(place, column)
    return frame
