"""The rows of a table that are no data though they look like it: totals, means and footnotes."""

import re
import warnings
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

_TOTAL = r".*\b((sub)?totals?|sum|summe|zwischensumme|gesamt|insgesamt|somme|totale|totaal)\b.*"
_ALL = "overall|all"
_STATISTICS: dict[str, Callable[..., Any]] = {
    f"{_TOTAL}|{_ALL}": np.nansum,
    f"{_TOTAL}|{_ALL}|mean|average|avg|mittelwert|durchschnitt|moyenne|media|promedio": np.nanmean,
    "median": np.nanmedian,
    "min|minimum": np.nanmin,
    "max|maximum": np.nanmax,
    "std|sd|stdev|standard deviation": lambda rows, axis: np.nanstd(rows, axis, ddof=1),
}
_LABEL = re.compile(rf"^ *({'|'.join(list(_STATISTICS)[1:])})[ .:]*$", re.I | re.M)
_FOOTNOTE = re.compile(r"\s*([*†‡©]|(data )?(sources?|notes?|quelle|hinweis|fuente)\s*:)", re.I)


def says_summary(label: str) -> bool:
    """Whether any line of a label is one such as Total or Mean."""
    return bool(_LABEL.search(label))


def is_footnote(text: str) -> bool:
    """Whether the only cell of a row is a remark, and not the label of a row of gaps."""
    return bool(_FOOTNOTE.match(text)) or (text.rstrip().endswith(".") and len(text.split()) > 4)


def find_summaries(values: np.ndarray, labels: dict[int, str]) -> list[int]:
    """Return which of the labelled rows hold the statistic of other rows that their label names.

    Args:
        values: (rows, columns), with NaN for a gap.
        labels: The rows for which :func:`says_summary` holds, in order, with their labels.
    """
    found, start = list[int](), 0
    others = np.delete(values, list(labels), 0)
    # From here on, every row is labelled.
    foot = max(set(range(len(values))) - labels.keys(), default=-1) + 1
    for row, label in labels.items():
        named = [
            of for words, of in _STATISTICS.items() if re.fullmatch(words, label.strip(" .:"), re.I)
        ]
        # A subtotal is of the rows since the last summary.
        groups = [values[start:row]] if np.nansum in named else []
        if row >= foot:
            groups += [others, np.delete(values[:row], found, 0)]
        elif row == 0:
            groups += [others]
        statistics = named if row >= foot else [of for of in named if of is np.nansum]
        if any(_agrees(values[row], of, rows) for of in statistics for rows in groups):
            found.append(row)
            start = row + 1
    # Max and Min are also people, whose answers may well be the highest or the lowest.
    lone = len(found) == 1 and labels[found[0]].strip().casefold() in ("max", "min")
    return [] if lone else found


def _agrees(row: np.ndarray, statistic: Callable[..., np.ndarray], rows: np.ndarray) -> bool:
    """Whether a row's numbers are the statistic of these rows, as far as they are rounded."""
    given = np.isfinite(row) & (row != 0)
    if len(rows) < 2 or not given.any():
        return False
    with warnings.catch_warnings(action="ignore"):
        errors = abs(statistic(rows[:, given], 0) - row[given])
    digits = [repr(value).removesuffix(".0") for value in row[given].tolist()]
    steps = np.array([10.0 ** int(Decimal(text).as_tuple().exponent) for text in digits])
    agree = errors <= np.clip(steps / 2, 1e-3 * abs(row[given]), 0.05 * abs(row[given]))
    # It may have been worked out before a column's gaps arose.
    differ = ~agree & ~np.isnan(rows[:, given]).any(0)
    # A row of totals has other figures for shares and prices, but chance seldom gives a sum.
    return bool(
        agree.sum() > differ.sum() if statistic is np.nansum else agree.any() and not differ.any()
    )
