"""A table's cells: numbers as people spell them, and text that a spreadsheet must not run."""

import contextlib
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from thalweg.errors import InputError

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "+nan", "-nan", "null"})
_NUMBER = re.compile(
    r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|inf(?:inity)?)", re.ASCII | re.I
)
# With a decimal point. The groups are of three digits, or in India of two before the last.
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?:(?:,\d\d)+,\d{3}|(?:,\d{3})+|(?:['\u2019\s]\d{3})+)(?:\.\d*)?"
)
_SWAP_MARKS = str.maketrans(",.", ".,")
# "1,234" is one and a bit in Berlin, and over a thousand in Boston.
_DOUBTFUL = r"[+\-\u2212]?[1-9]\d{0,2}[.,]\d{3}"
# One cell of each kind is all that decimal_mark() needs to see.
_KINDS = [
    (mark, re.compile(pattern, re.M))
    for mark, other in (".,", ",.")
    for pattern in (
        rf"^(?=.*[{mark}]){_DOUBTFUL}$",
        rf"^(?!{_DOUBTFUL}$)[^{mark}\n]*[{mark}][^.,\n]*$",
        rf"^[^{other}\n]*[{mark}]\d+[{mark}][^{other}\n]*$",
    )
] + [("", re.compile(r"^-?[1-9]\d{0,2}$", re.M))]
_CURRENCY = r"(?:[A-Z]{0,2}[$¢£¥\u20a0-\u20c0]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|kr\.?|zł|Kč)"
_STYLED = re.compile(
    rf"(\(?)([+\-\u2212]?)({_CURRENCY}\s*|)(\(?)([+\-\u2212]?[\d.,](?:[\d.,'\u2019\s]*\d)?)(\)?)"
    rf"(\s*(?:[%‰]|{_CURRENCY})|)(\)?)"
)
_NOUNS = "user|customer|client|item|product|order|patient|subject|sample|record|row|edge|movie"
_IDENTIFIER = re.compile(
    rf"(.*[\W_]|{_NOUNS})?(id|uid|uuid)|id_\w+|index|idx|row|#|no\.|nr\.?|unnamed: \d+"
    rf"|({_NOUNS}|serial|account|case)[\W_]?(n[or]\.?|number|key|index)"
)
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def to_number(cell: str | None, decimal: str = ".") -> float:
    """Return a cell's number, or NaN if it is missing. Marks may stand between its thousands.

    Raises:
        ValueError: If it is neither.

    Example:
        >>> to_number(" 1,5e3 ", ","), to_number("1.234,5", ","), to_number("NA")
        (1500.0, 1234.5, nan)
    """
    text = (cell or "").strip().replace("\u2212", "-")
    if text.casefold() in _MISSING:
        return math.nan
    if decimal == ",":
        text = text.translate(_SWAP_MARKS)
    if _NUMBER.fullmatch(text):
        return float(text)
    if _GROUPED.fullmatch(text):
        return float(re.sub(r"[^\d.-]", "", text))
    raise ValueError(f"{(cell or '')[:40]!r} is not a number")


class Style(NamedTuple):
    """What stands around a number: a currency or a percent sign, and brackets for a minus."""

    prefix: str = ""
    suffix: str = ""
    brackets: bool = False

    def spell(self, number: str) -> str:
        """Return a plain number in this style."""
        text = self.prefix + number.removeprefix("-") + self.suffix
        if not number.startswith("-"):
            return text
        return f"({text})" if self.brackets else f"-{text}"


def split_style(cell: str) -> tuple[str, Style]:
    """Return a cell's bare number and its style. Any other cell comes back as it is.

    Example:
        >>> split_style("($1,200.50)")
        ('-1,200.50', Style(prefix='$', suffix='', brackets=True))
    """
    text = cell.strip()
    if len(text) < 60 and (found := _STYLED.fullmatch(text)):
        outer, sign, prefix, inner, number, close, suffix, last = found.groups()
        brackets = outer + inner + close + last
        if brackets in ("", "()"):
            return ("-" if brackets else "") + sign + number, Style(prefix, suffix, bool(brackets))
    return text, Style()


def any_number(cell: str, decimal: str | None = None) -> float | None:
    """Return a cell's number in any style, by either mark if none is given; None for text."""
    bare = cell if cell[:1].isdigit() and cell[-1].isdigit() else split_style(cell)[0]
    for mark in decimal or (",." if "," in cell else ".,"):
        with contextlib.suppress(ValueError):
            return to_number(bare, mark)
    return None


def witnesses(numbers: Iterable[str]) -> list[str]:
    """Return the few of these bare numbers that tell as much of the decimal mark as all do."""
    text = "\n".join(numbers)
    return [found[0] for mark, kind in _KINDS if mark in text and (found := kind.search(text))]


def proven_mark(number: str) -> str | None:
    """Return the decimal mark, if this is a number under one mark only."""
    marks = [mark for mark in ".," if any_number(number, mark) is not None]
    return marks[0] if len(marks) == 1 else None


def decimal_mark(columns: Iterable[list[str]], separator: str) -> str:
    """Return the decimal mark of a table, from the :func:`witnesses` of its columns of numbers.

    Raises:
        InputError: If they use both marks, or every mark may as well stand between thousands.
    """
    proven, doubt = {}, None
    for column in columns:
        # Programs write 1.050 too, but not between semicolons, and seldom beside 950.
        local = separator == ";" or (separator not in ", " and any(map(str.isdigit, column)))
        for cell in column:
            if mark := proven_mark(cell):
                proven[mark] = cell
            elif re.fullmatch(_DOUBTFUL, cell) and (local or "," in cell):
                doubt = cell
    if len(proven) > 1:
        raise InputError(
            f"has numbers with a point ({proven['.']}) and with a comma ({proven[',']}). "
            "Save it with one decimal mark."
        )
    if doubt and not proven:
        mark, other = ",." if "," in doubt else ".,"
        raise InputError(
            f"the {mark!r} in {doubt} may be a decimal mark or stand between thousands. Pass "
            f"--decimal {mark} for the first, or --decimal {other} for the second."
        )
    return next(iter(proven), ".")


def is_identifier(name: str) -> bool:
    """Whether a column is named as ids or row numbers are.

    Example:
        >>> [is_identifier(name) for name in ("customer_id", "TraceID", "lipid")]
        [True, True, False]
    """
    return bool(_IDENTIFIER.fullmatch(re.sub("(?<=[a-z])(?=I[dD]$)", "_", name.strip()).casefold()))


def escape_formula(label: str) -> str:
    """Return a label that a spreadsheet shows as text, where it would run it as a formula.

    Example:
        >>> [escape_formula(label) for label in ("=A1", "-3", "a-b")]
        ["'=A1", '-3', 'a-b']
    """
    runs = label.lstrip(" ").startswith(_FORMULA) and not _NUMBER.fullmatch(label.strip())
    return f"'{label}" if runs else label
