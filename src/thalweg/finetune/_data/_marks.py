"""Marker characters that are put into a row's text before templating, and removed afterwards."""

import bisect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# Unicode sets these noncharacters aside for a program's internal use.
BREAK = "\ufdd0"  # No token may cross this place.
GLUE = "\ufdd1"  # Hides a string from the template, but not from the tokenizer.
MASK, UNMASK = "\ufdd2", "\ufdd3"  # Around a part of an answer that is not trained.
NUMBER = "\ufdd4(?P<number>[0-9]+)\ufdd5"  # Says which message the text around it belongs to.
_ANY = re.compile(f"{NUMBER}|[\ufdd0-\ufdd3]")
_UNUSABLE = re.compile("[\ud800-\udfff\ufdd0-\ufdd5]")
_MASKED = re.compile(f"{MASK}[^{UNMASK}]*{UNMASK}")
_ESCAPED = re.compile(r"\\u(fdd[0-5])")


class SkipRowError(Exception):
    """The row holds nothing to train, and is counted under this reason."""


class BadRowError(Exception):
    """The row cannot be understood, so the file is refused with this cause."""


@dataclass(frozen=True)
class Marked:
    """Text, the character spans to train, and the places where no token may cross."""

    text: str
    spans: list[tuple[int, int]]
    breaks: list[int]


def any_of(strings: Iterable[str]) -> str:
    """Return a pattern for any of the strings, longest first."""
    return "|".join(map(re.escape, sorted(set(strings), key=len, reverse=True))) or "(?!)"


def usable(text: str) -> str:
    """Return text that a tokenizer can take and that holds none of the marks."""
    if _UNUSABLE.search(text):
        raise SkipRowError("broken Unicode, such as half an emoji")
    return text


class Escaper:
    """Escapes reserved strings in a row's text, so that they are not read as special tokens."""

    def __init__(self, reserved: Iterable[str]) -> None:
        reserved = [string for string in (*reserved, "\\ufdd") if len(string) > 1]
        starts = re.escape("".join({string[0] for string in reserved}))
        self._pattern = re.compile(f"(?=[{starts}])(?={any_of(reserved)})(.)", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        """Break each reserved string after its first character, in text at any depth."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\1{BREAK}", usable(value))
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value

    def around_masks(self, text: str) -> str:
        """Do the same to an answer, which may have masked parts."""
        return re.sub(f"[^{MASK}{UNMASK}]+", lambda part: self(part[0]), text)


def numbered(text: str, number: int) -> str:
    """Put a message's number in its text."""
    # After the first word, as templates trim a message and test how it starts and ends.
    first = re.search(r"\S+", text)
    at = first.end() if first else len(text)
    return f"{text[:at]}\ufdd4{number}\ufdd5{text[at:]}"


def balanced(text: str) -> str:
    """Close the masks that were cut in two, and let a template trim the spaces at either end."""
    marks = re.findall(f"[{MASK}{UNMASK}]", text)
    if not marks:
        return text
    text = (MASK if marks[0] == UNMASK else "") + text + (UNMASK if marks[-1] == MASK else "")
    if text.startswith(MASK):
        rest = text[1:].lstrip()
        text = text[1 : len(text) - len(rest)] + MASK + rest
    if text.endswith(UNMASK):
        rest = text[:-1].rstrip()
        text = rest + UNMASK + text[len(rest) : -1]
    return text.replace(MASK + UNMASK, "")


def unescaped(rendering: str) -> str:
    """Restore the marks that a template wrote as JSON escapes."""
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), rendering)


def without_marks(text: str) -> str:
    """Return the text as the row had it."""
    return _ANY.sub("", text)


def unmark(text: str, spans: list[tuple[int, int]]) -> Marked:
    """Take the marks out of the text, and the masked parts out of the spans."""
    marks = list(_ANY.finditer(text))
    starts, removed = [mark.start() for mark in marks], [0]
    for mark in marks:
        removed.append(removed[-1] + len(mark[0]))

    def moved(place: int) -> int:
        return place - removed[bisect.bisect_left(starts, place)]

    kept = []
    for start, end in spans:
        holes = [edge for hole in _MASKED.finditer(text, start, end) for edge in hole.span()]
        edges = [moved(edge) for edge in (start, *holes, end)]
        kept += [span for span in zip(edges[::2], edges[1::2], strict=True) if span[0] < span[1]]
    breaks = [moved(mark.start()) for mark in marks if mark[0] == BREAK]
    return Marked(without_marks(text), kept, breaks)
