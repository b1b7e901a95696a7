"""Who may read a new file: those who could read the old one, and the data that it quotes."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import IO

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO


def create_file(path: Path, *, like: os.stat_result | None, no_wider_than: list[Path]) -> IO[bytes]:
    """Open a file that must not exist yet, with its final permissions before it holds a byte.

    Args:
        path: The new file.
        like: The file that it will replace, whose mode, owner and group it takes.
        no_wider_than: Whoever cannot read one of these gets no access.
    """
    folder = path.parent.stat()
    group = folder.st_gid if folder.st_mode & stat.S_ISGID else getattr(os, "getegid", int)()
    first = 0o600 if like else 0o666 & _allowed(no_wider_than, path, group)
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, first))  # noqa: SIM115
    # Windows, FAT and some network file systems have no owners or modes to set.
    if like:
        for owner in ((-1, like.st_gid), (like.st_uid, -1)):
            with contextlib.suppress(OSError, AttributeError):
                os.fchown(file.fileno(), *owner)
    with contextlib.suppress(OSError, AttributeError):
        made = os.fstat(file.fileno())
        mode = (like or made).st_mode & 0o777 & _allowed(no_wider_than, path, made.st_gid)
        if like and like.st_gid != made.st_gid:
            mode &= ~_GROUP | mode << 3
        os.fchmod(file.fileno(), mode)
    return file


def _allowed(inputs: Iterable[Path], path: Path, group: int) -> int:
    """Return the permission bits that a file of this group may have at ``path``."""
    allowed, shared = 0o777, set(path.parents)
    for source in (Path(os.path.realpath(source)) for source in inputs):
        # A closed folder hides an input too, unless it also hides the output.
        gates = [(folder, stat.S_IXOTH) for folder in source.parents if folder not in shared]
        for gate, bit in [(source, stat.S_IROTH), *gates] if source.exists() else []:
            status = gate.stat()
            by_group, by_others = status.st_mode & bit << 3, status.st_mode & bit
            if not (by_group and by_others):
                allowed &= ~_OTHERS
                if not (by_group and status.st_gid == group):
                    allowed &= ~_GROUP
    return allowed
