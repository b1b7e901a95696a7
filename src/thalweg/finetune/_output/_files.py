"""Tell thalweg's files from the user's, and keep files that contain training data private."""

import contextlib
import json
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from thalweg._io import atomic_write, storage_errors
from thalweg.errors import InputError

MARKER = ".gitignore"
_MARK = b"# Written by thalweg. This folder holds the training data, as tokens.\n*\n"
# All that a run writes into a working folder, but for the result. The first is removed first, since
# it says that there is a run to resume, and the last two last, since they show the rest to be ours.
_WORKING = (
    "state.pt",
    "best.pt",
    "tokens.bin",
    "index.bin",
    "pairs.bin",
    "metrics.jsonl",
    "eval.jsonl",
    "plan.json",
    MARKER,
)
_RESULT, SHARDS = "result", "shards"


def read_ours(path: Path) -> dict[str, Any] | None:
    """Return the content of a plan or record that thalweg wrote, in any version; else None."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(content, dict) or not isinstance(content.get("version"), int):
        return None
    identity = content.get("identity")
    hashed = isinstance(identity, dict) and {"model", "data", "processes"} <= identity.keys()
    return content if hashed and isinstance(content.get("data"), dict) else None


def is_output_folder(path: Path) -> bool:
    """Whether a run or a comparison writes to this folder."""
    names = ("run.json", "checkpoint/plan.json", "plan.json")
    return any(read_ours(path / name) is not None for name in names)


def is_plain_file(path: Path) -> bool:
    """Whether this is an ordinary file, and no link to one."""
    return path.is_file() and not path.is_symlink()


def refuse_special(paths: Iterable[Path]) -> None:
    """Refuse a link, a pipe or a folder where a run must write a file."""
    for path in paths:
        if (path.is_symlink() or path.exists()) and not is_plain_file(path):
            raise InputError(f"{path}: is not an ordinary file, and is in the way. Move it.")


class WorkingFolder:
    """A folder for tokens and checkpoints, which is no more readable than the data."""

    def __init__(self, path: Path) -> None:
        self.path, self._marker = path, path / MARKER

    def check_free(self) -> None:
        """Raise if the folder holds files that :meth:`clear` would not remove."""
        if not self.path.exists() and not self.path.is_symlink():
            return
        plain = self.path.is_dir() and not self.path.is_symlink()
        others = sorted(set(self.path.iterdir()) - set(self._ours())) if plain else [self.path]
        if others:
            raise InputError(f"{others[0]}: was not written by a run, and is in the way. Move it.")

    def create(self, data: list[Path]) -> None:
        """Recreate the folder, with no access for users who cannot read ``data``."""
        self.check_free()
        with storage_errors(self.path):
            self.clear()
            self.path.mkdir()
            with atomic_write(self._marker, no_wider_than=data) as file:
                file.write(_MARK)
            mode, closed = self._marker.stat().st_mode, 0
            for reads, bits in ((stat.S_IRGRP, stat.S_IRWXG), (stat.S_IROTH, stat.S_IRWXO)):
                closed |= 0 if mode & reads else bits
            # Some file systems have no modes.
            with contextlib.suppress(OSError):
                self.path.chmod(stat.S_IMODE(self.path.stat().st_mode) & ~closed)

    def restrict(self) -> None:
        """Give the files the folder's permissions, so that a copy of one stays private too."""
        for path in filter(is_plain_file, self._ours()):
            with contextlib.suppress(OSError):
                shutil.copymode(self._marker, path)

    def clear(self) -> None:
        """Remove what we wrote, and the folder if that leaves it empty."""
        if ours := self._ours():
            for path in ours:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            with contextlib.suppress(OSError):
                self.path.rmdir()
        elif self.path.name.startswith("."):
            with contextlib.suppress(OSError):
                self.path.rmdir()

    def _ours(self) -> list[Path]:
        marked = is_plain_file(self._marker) and self._marker.read_bytes() == _MARK
        # Version 1 wrote no mark, and a kill could leave its tokens without a plan.
        hidden = self.path.name.startswith(".") and (self.path / "tokens.bin").is_file()
        if not (marked or hidden or read_ours(self.path / "plan.json") is not None):
            return []
        names = [_WORKING[0], _RESULT, SHARDS, *(f".{n}.partial" for n in _WORKING), *_WORKING[1:]]
        found = (self.path / name for name in names if name != MARKER or marked)
        return [path for path in found if path.exists()]


def ignore_in_git(folder: Path, names: Iterable[str]) -> bytes | None:
    """Have git and ``hf upload`` leave these out. Return what ``.gitignore`` held before.

    The Hub honours only the ``.gitignore`` at the top of what is uploaded.
    """
    path = folder / MARKER
    refuse_special([path])
    with storage_errors(path):
        before = path.read_bytes() if path.exists() else None
    had = before or b""
    if missing := [line for name in names if (line := f"/{name}".encode()) not in had.splitlines()]:
        start = b"\n" if had and not had.endswith(b"\n") else b""
        with atomic_write(path) as file:
            file.write(had + start + b"# thalweg: these quote the training data.\n")
            file.write(b"\n".join(missing) + b"\n")
    return before


def restore_gitignore(folder: Path, before: bytes | None) -> None:
    """Undo :func:`ignore_in_git`."""
    path = folder / MARKER
    with contextlib.suppress(OSError):
        if before is None:
            path.unlink()
        elif path.read_bytes() != before:
            path.write_bytes(before)
