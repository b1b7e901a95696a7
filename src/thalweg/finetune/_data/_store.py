"""Rows of tokens in a memory-mapped file, so that memory does not grow with the data."""

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from thalweg.finetune._data._encoder import token_ids

TOKENS, INDEX = "tokens.bin", "index.bin"
TOKEN = np.dtype("<i4")
ROW = np.dtype(
    [
        ("start", "<i8"),  # in the token file
        ("length", "<i4"),
        ("trained", "<i4"),
        ("end", "<i4"),  # of the last trained token
        ("content", "<u8"),  # a hash of the row
        ("document", "<u8"),  # a hash of its whole document, or of its chat's prompt
        ("file", "<i4"),
        ("line", "<i8"),
    ]
)
_PACKED = struct.Struct("<qiiiQQiq")


def measure(row: np.ndarray) -> tuple[int, int, int]:
    """Return a row's tokens, its trained tokens, and the end of the last trained one."""
    trained = np.flatnonzero(row >= 0)
    return len(row), len(trained), int(trained[-1]) + 1 if len(trained) else 0


class RowWriter:
    """Appends documents to a token file and an index."""

    def __init__(self, tokens: IO[bytes], index: IO[bytes]) -> None:
        self._tokens, self._index = tokens, index
        self._written = 0
        self.rows = 0

    def add(self, rows: Iterator[np.ndarray], file: int, line: int, prompt: int | None) -> int:
        """Write the rows of one document or chat, and return the largest token id in them."""
        entries, whole, largest = [], hashlib.blake2b(digest_size=8), 0
        for row in rows:
            content = row.astype(TOKEN).tobytes()
            self._tokens.write(content)
            whole.update(content)
            digest = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
            entries.append((self._written, *measure(row), digest))
            self._written += len(row)
            largest = max(largest, int(token_ids(row).max()))
        document = int.from_bytes(whole.digest(), "little") if prompt is None else prompt
        self._index.writelines(_PACKED.pack(*entry, document, file, line) for entry in entries)
        self.rows += len(entries)
        return largest


class Rows:
    """Some of a token file's rows."""

    def __init__(self, folder: Path, index: np.ndarray) -> None:
        self._path, self.index = folder / TOKENS, index

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int | np.integer) -> np.ndarray:
        # Mapped for this read alone, or the pages of a whole epoch would count as our memory.
        start, length = int(self.index["start"][number]), int(self.index["length"][number])
        return np.array(np.memmap(self._path, TOKEN, "r", start * TOKEN.itemsize, (length,)))

    def trained_ids(self) -> set[int]:
        """Return the ids that are trained anywhere in the token file."""
        found: set[int] = set()
        with self._path.open("rb") as file:
            while len(part := np.fromfile(file, TOKEN, count=2**20)):
                found.update(np.flatnonzero(np.bincount(part[part >= 0])).tolist())
        return found

    def take(self, which: np.ndarray | slice) -> "Rows":
        """Return some of these rows."""
        return Rows(self._path.parent, self.index[which])

    def followed_by(self, others: "Rows") -> "Rows":
        """Return these rows, and then others of the same file."""
        return Rows(self._path.parent, np.concatenate([self.index, others.index]))
