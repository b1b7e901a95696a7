"""A list of entries that survives a kill: JSON Lines under a header with the format's version."""

import json
import os
from pathlib import Path
from typing import Any

from thalweg._io._atomic import atomic_write, storage_errors
from thalweg._io._versioned import check_content
from thalweg.errors import InputError


class Journal:
    """Opens a journal, or begins it with ``header``. The caller keeps other writers away.

    Attributes:
        header: The first line, as it is in the file.
        entries: The later lines as they were on opening, by line number.
    """

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path = path
        if not path.exists():
            with atomic_write(path) as file:
                file.write(_encode(header))
        try:
            *lines, last = path.read_bytes().split(b"\n")
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
        # A last line that does not parse was cut short by a kill or a full disk, and is written
        # over. One that only lacks its line end is whole.
        self._unended = _decode(last) is not None
        lines += [last] if self._unended else []
        self._end = len(b"\n".join(lines)) + (not self._unended)
        decoded = {n: _decode(line) for n, line in enumerate(lines, 1) if line.strip()}
        check_content(path, decoded.get(1), header["version"])
        self.entries: dict[int, dict[str, Any]] = {}
        for number, entry in decoded.items():
            if entry is None:
                raise self.damaged(number)
            self.entries[number] = entry
        self.header = self.entries.pop(1)

    def append(self, entry: dict[str, Any]) -> None:
        """Add an entry, and return once it is on the disk."""
        line = (b"\n" if self._unended else b"") + _encode(entry)
        with storage_errors(self.path), self.path.open("r+b") as file:
            file.truncate(self._end)
            file.seek(self._end)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._end, self._unended = self._end + len(line), False

    def damaged(self, line: int) -> InputError:
        """Return the error for a line that cannot be used."""
        return InputError(
            f"{self.path}, line {line}: is damaged. Delete the line, and its work is done again."
        )


def _encode(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, allow_nan=False).encode() + b"\n"


def _decode(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None
