"""Numbers as text, and text as Markdown."""

import math
import statistics
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def number(value: float, form: str = "") -> str:
    """Return a number in this format, or else to three digits, with no exponent if it is large."""
    if form:
        return format(value, form)
    if isinstance(value, int) or abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}".replace("e-0", "e-") if value else "0"


def span(values: Iterable[float], form: str = "") -> str:
    """Return the least and the greatest, or one number if they read the same."""
    values = list(values)
    return " to ".join(dict.fromkeys(number(end(values), form) for end in (min, max)))


def spread(values: Iterable[float], form: str = "") -> str:
    """Return the median, and the range if there is one."""
    values = list(values)
    middle, ends = number(statistics.median(values), form), span(values, form)
    return middle if ends == middle else f"{middle} ({ends})"


def ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Return the median of the ratios turn by turn, which a drift in speed leaves alone."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def table(rows: Iterable[Mapping[str, object]]) -> str:
    """Return a table. A cell is text, a number, None, or repeats to show by :func:`spread`."""
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    head, *body = (
        "| " + " | ".join(map(_cell, cells)) + " |"
        for cells in (columns, *([row.get(column) for column in columns] for row in rows))
    )
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def pick(rows: Iterable[Mapping[str, Any]], *columns: str) -> list[dict[str, Any]]:
    """Return the rows with only these columns."""
    return [{column: row.get(column) for column in columns} for row in rows]


def relabel(rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return the rows with the manual's word, "baseline", where a saved column says "peer"."""
    return [{key.replace("peer", "baseline"): cell for key, cell in row.items()} for row in rows]


def block(*parts: str) -> str:
    """Join paragraphs and tables. A paragraph on one line is wrapped."""
    options = {"width": 100, "break_long_words": False, "break_on_hyphens": False}
    return "\n\n".join(p if "\n" in p else textwrap.fill(p, **options) for p in parts if p)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return number(value)
    if isinstance(value, list | tuple):
        # Among repeats, None is a run that did not finish.
        return spread(math.inf if one is None else one for one in value)
    return "" if value is None else " ".join(str(value).split()).replace("|", r"\|")
