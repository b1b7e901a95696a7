"""Records out of any supported file, in constant memory."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from thalweg._io._atomic import unpacked_suffix
from thalweg._io._json import read_json
from thalweg._io._table import column_name, read_table
from thalweg._io._text import Source

_KINDS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".txt", ".text", ".md", ".markdown"), "text"),
    ".parquet": "parquet",
}
_PIECE = 2**16
# Just before a space between two words: tokenizers break there anyway.
_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)


class Record(NamedTuple):
    """A row's fields by lower-case name, and its line (in Parquet, its row number)."""

    line: int
    fields: dict[str, Any]


def kind_of(path: Path) -> str | None:
    """Return ``json``, ``table``, ``parquet`` or ``text`` by the file's name, or None."""
    return _KINDS.get(unpacked_suffix(path))


def read_records(source: Source, is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
    """Yield the rows of a JSON, table or Parquet file. ``is_header`` finds a table's header."""
    kind = kind_of(source.path)
    rows: Iterator[tuple[int, dict[str, Any]]]
    if kind == "table":
        rows = read_table(source, is_header)
    else:
        rows = _read_parquet(source) if kind == "parquet" else read_json(source)
    for line, raw in rows:
        fields: dict[str, Any] = {}
        for key, value in raw.items():
            if fields.setdefault(column_name(key), value) != value:
                raise source.error(line, f"two fields are named {column_name(key)!r}. Rename one.")
        yield Record(line, fields)


def in_pieces(text: Source | str) -> Iterator[str]:
    """Yield a file's text, or a string, in small pieces that end between words."""
    if isinstance(text, str):
        blocks: Iterator[str] = (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
    else:
        blocks = text.blocks()
    rest = ""
    for block in blocks:
        if len(rest) >= _PIECE:
            found = _LAST_WORD_BREAK.match(rest)
            cut = found.end() if found else rest.rfind("\n") + 1 or len(rest)
            yield rest[:cut]
            rest = rest[cut:]
        rest += block
    if rest:
        yield rest


def _read_parquet(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(source.path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            yield from enumerate(map(without_nulls, rows), 1)
    except (ArrowException, OSError, UnicodeError) as error:
        raise source.error(None, f"cannot be read as Parquet ({error}).") from error


def without_nulls(value: Any, *, nested: bool = False) -> Any:
    """Drop the null fields that Parquet adds to give all nested objects the same keys."""
    if isinstance(value, list):
        return [without_nulls(item, nested=True) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not nested or item is not None}
        return {key: without_nulls(item, nested=True) for key, item in kept.items()}
    return value
