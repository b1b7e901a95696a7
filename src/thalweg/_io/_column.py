"""One column of a table of numbers: its values, and what its cells say about it."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from thalweg._io._cells import Style, any_number, proven_mark, split_style, witnesses
from thalweg._io._layout import Reading
from thalweg._io._text import Source

# Text of these characters alone is read by float() exactly as by to_number().
_PLAIN = {mark: re.compile(rf"[0-9eE+\-{mark} \n]*") for mark in ".,"}


@dataclass
class Column:
    """What a column has held so far."""

    name: str
    numbers: int = 0
    words: int = 0
    fault: tuple[int, str] | None = None
    zero_led: bool = False
    digits_only: bool = True
    witnesses: list[str] = field(default_factory=list)
    proven: set[str | None] = field(default_factory=set)
    # Each with the line and the cell in which it came first.
    styles: dict[Style, tuple[int, str]] = field(default_factory=dict)
    gaps: set[str | None] = field(default_factory=set)

    def read(self, cells: Sequence[str], lines: Sequence[int], reading: Reading) -> np.ndarray:
        """Return the numbers in some more of its cells, with NaN for a gap or for text."""
        text, values = "\n".join(cells), None
        mark = reading.decimal or ("," if "," in text else ".")
        if not reading.missing and _PLAIN[mark].fullmatch(text):
            with contextlib.suppress(ValueError):
                values = np.array([float(cell.replace(mark, ".") or "nan") for cell in cells])
                if Style() not in self.styles:
                    for at in np.flatnonzero(abs(values) > 0)[:1]:
                        self.styles[Style()] = lines[at], cells[at]
                text = text.replace(" ", "")
        # More plain numbers with a mark that is proven say nothing new.
        settled = values is not None and mark in self.proven
        if values is None:
            read = [
                self._cell(cell, line, reading) for cell, line in zip(cells, lines, strict=True)
            ]
            values, text = np.array([one[0] for one in read]), "\n".join(one[1] for one in read)
        self.numbers += int((~np.isnan(values)).sum())
        if self.digits_only:
            self.digits_only = not re.search(r"[^\d\s]", text)
            self.zero_led |= bool(re.search(r"^0\d", text, re.M))
        if not settled:
            self.witnesses = witnesses([*self.witnesses, text])
            self.proven = set(map(proven_mark, self.witnesses))
        return values

    def _cell(self, cell: str, line: int, reading: Reading) -> tuple[float, str]:
        """Return a cell's number and its bare text, which are NaN and empty if it has none."""
        value = any_number(cell, reading.decimal)
        if reading.missing and (gap := reading.gap_for(cell, value)) is not None:
            self.gaps.add(gap)
        elif value is None:
            self.words += any(map(str.isalnum, cell))
            self.fault = self.fault or (line, cell)
        elif not math.isnan(value):
            bare, style = split_style(cell)
            if value:
                self.styles.setdefault(style, (line, cell))
            return value, bare
        return math.nan, ""

    def is_text(self, source: Source) -> bool:
        """Whether it is text; refuse a column of numbers that has something else in it."""
        if self.fault is None:
            return self.zero_led and self.digits_only
        line, cell = self.fault
        if (self.words > self.numbers or not self.numbers) and any_number(cell) is None:
            return True
        raise source.error(
            line,
            f"{cell[:40]!r} in column {self.name!r} is not a number. Mend it, or pass the column "
            "as --text-column. If it marks a gap, `thalweg complete` takes it as --missing.",
        )

    def style(self, source: Source) -> Style:
        """Return the style of its numbers; refuse a column that mixes units."""
        units = {(one.prefix + one.suffix).strip(): seen for one, seen in self.styles.items()}
        # $5 beside 7 is typed in haste, but 5% beside 0.07 may be on either scale.
        if not units.keys() & {"%", "‰"}:
            units.pop("", None)
        if len(units) > 1:
            (_, first), (line, second) = sorted(units.values())[:2]
            cause = f"column {self.name!r} has both {first[:40]!r} and {second[:40]!r}."
            raise source.error(line, f"{cause} Give it one unit, or pass it as --text-column.")
        style = max(self.styles, key=lambda one: len(one.prefix + one.suffix), default=Style())
        return style._replace(brackets=any(one.brackets for one in self.styles))
