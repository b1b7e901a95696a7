"""Writing a table again with some cells replaced, and every other byte as it was."""

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from thalweg._io._atomic import compressed_write
from thalweg._io._table import Form
from thalweg._io._text import Source

_MARK = "\ufeff"

Edit = tuple[int, dict[int, str]]


def splice(
    source: Source, form: Form, edits: Iterable[Edit], out: Path, *, force: bool = True
) -> None:
    """Copy a table to ``out``, which is compressed if its name says so.

    Args:
        source: The table.
        form: How its rows are written.
        edits: In order, the line on which a row starts, and its new cells by their places.
        out: Written beside itself, and renamed. It is no more readable than the table.
        force: Whether to replace ``out``.
    """
    codec = _exact_codec(source)
    encoder = codecs.getincrementalencoder(codec)()
    with compressed_write(out, no_wider_than=[source.path], force=force) as packed:
        for text in _edited(_raw_lines(source, codec), form, edits):
            packed.write(encoder.encode(text))
        packed.write(encoder.encode("", final=True))


def _exact_codec(source: Source) -> str:
    """Return the source's codec in a form that keeps a byte-order mark, as a character."""
    name = codecs.lookup(source.codec).name.removesuffix("-sig")
    if name not in ("utf-16", "utf-32"):
        return name
    with source.opened() as (file, _):
        return name + ("-le" if file.read(2) == codecs.BOM_LE else "-be")


def _raw_lines(source: Source, codec: str) -> Iterator[str]:
    with source.opened() as (raw, _), io.TextIOWrapper(raw, codec, newline="") as file:
        yield from file


def _edited(lines: Iterator[str], form: Form, edits: Iterable[Edit]) -> Iterator[str]:
    first = next(lines, "")
    bare = first.lstrip(_MARK)
    yield first[: len(first) - len(bare)]
    lines, done = itertools.chain([bare], lines), 0
    for line, replacements in edits:
        yield from itertools.islice(lines, line - 1 - done)
        taken: list[str] = []
        cells = next(form.reader(_noted(lines, taken)))
        done = line - 1 + len(taken)
        yield _replaced("".join(taken), cells, replacements, form)
    yield from lines


def _noted(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def _replaced(record: str, cells: list[str], replacements: dict[int, str], form: Form) -> str:
    text = record.rstrip("\r\n")
    # The reader has said how many separators each cell holds, so nothing is parsed twice.
    pieces, raw = iter(text.split(form.separator)), []
    for cell in cells:
        parts = [next(pieces, "")]
        while form.separator == " " and not parts[-1] and (more := next(pieces, None)) is not None:
            parts.append(more)
        parts += itertools.islice(pieces, cell.count(form.separator))
        raw.append(form.separator.join(parts))
    raw += [""] * (max(replacements) + 1 - len(raw))
    for place, new in replacements.items():
        old = raw[place].strip()
        cell = f'"{new}"' if old.startswith('"') or form.separator in new else new
        blank = raw[place] or (" " if form.padded and place > 0 else "")
        raw[place] = raw[place].replace(old, cell, 1) if old else blank + cell
    return form.separator.join(raw) + record[len(text) :]
