"""Writes that leave either the old file or the new one, whenever the process or the disk fails."""

import contextlib
import json
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from thalweg._io._access import create_file
from thalweg.errors import InputError, StorageError, ThalwegError

# The levels are quick ones.
_COMPRESSIONS = {".gz": 4, ".xz": 1, ".bz2": 9, ".zst": 3}
# The folders that this process has locked.
CLAIMED: set[Path] = set()


def check_target(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> Path:
    """Refuse, before any work is done, a place for a result that would lose something or fail."""
    status = _status(path)
    if status is not None and _is_stream(status):
        return path
    if status is not None:
        if any(os.path.exists(source) and path.samefile(source) for source in inputs):  # noqa: PTH110
            raise InputError(f"{path}: is also an input. Name another file to write.")
        if not force:
            raise _taken(path)
    folder = (path.resolve() if path.is_symlink() else path).parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{folder}: is not a folder that can be written to.")
    return path


def _status(path: Path) -> os.stat_result | None:
    """Return what is at the end of ``path``'s links, if anything. It must be fit to write to."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{path}: cannot be used ({error.strerror}). Name another file.") from None
    if not (stat.S_ISREG(status.st_mode) or _is_stream(status)):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a disk or a socket"
        raise InputError(f"{path}: is {kind}. Name a file to write.")
    return status


def _is_stream(status: os.stat_result) -> bool:
    return stat.S_ISFIFO(status.st_mode) or stat.S_ISCHR(status.st_mode)


def _taken(path: Path) -> InputError:
    return InputError(f"{path}: exists. Name another file, or pass --force to replace it.")


@contextlib.contextmanager
def storage_errors(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Turn a failed write into a :class:`StorageError`; ``also`` are a library's own errors."""
    kinds: tuple[type[Exception], ...] = (OSError, *also)
    try:
        yield
    except ThalwegError:
        raise
    except kinds as error:
        # torch.save answers a failed write with an error of its own, which hides the reason.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise StorageError(
            f"{path}: cannot be written ({reason}). What was saved before is whole: make room or "
            "mend the permissions, then run the same command again."
        ) from error


@contextlib.contextmanager
def atomic_write(
    path: Path, *also: type[Exception], no_wider_than: Iterable[Path] = (), force: bool = True
) -> Iterator[IO[bytes]]:
    """Open a file beside ``path`` that takes its place once the block ends without an error.

    A symbolic link is followed, and a file that is replaced hands on its mode and owner. A pipe
    or a device stays what it is, and receives the content once that is whole.

    Args:
        path: The file to write.
        *also: A library's own errors for a failed write.
        no_wider_than: Inputs that the file quotes. From its creation on, it is closed to whoever
            cannot read them.
        force: Whether to replace a file that is there by the end, such as another command's.
    """
    status = _status(path)
    with storage_errors(path, *also):
        if status is not None and _is_stream(status):
            with (
                tempfile.TemporaryFile() as spool,
                open(spool.fileno(), "wb", closefd=False) as file,
            ):
                yield file
                file.close()
                spool.seek(0)
                with path.open("wb") as stream:
                    shutil.copyfileobj(spool, stream)
            return
        target = path.resolve()
        partial = _partial_name(target)
        created = create_file(partial, like=status, no_wider_than=list(no_wider_than))
        try:
            with created, open(created.fileno(), "wb", closefd=False) as file:
                yield file
                file.close()
                os.fsync(created.fileno())
            if force:
                partial.replace(target)
            elif not _rename_if_free(partial, target):
                raise _taken(path)
            _sync_folder(target.parent)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def _partial_name(target: Path) -> Path:
    if CLAIMED.isdisjoint(target.parents):
        # Short enough for any file system, whatever the length of the target's name.
        return target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.partial")
    # The lock keeps other writers out, so a file of this name is a killed run's leftover. With a
    # fixed name, half-written checkpoints do not pile up.
    partial = target.with_name(f".{target.name}.partial")
    partial.unlink(missing_ok=True)
    return partial


def _rename_if_free(finished: Path, path: Path) -> bool:
    try:
        # Unlike a rename, this fails if the name is taken. The caller removes the old name.
        os.link(finished, path)
    except OSError:
        if path.exists():
            return False
        # The file system has no hard links.
        finished.replace(path)
    return True


@contextlib.contextmanager
def compressed_write(
    path: Path, *, no_wider_than: Iterable[Path] = (), force: bool = True
) -> Iterator[IO[bytes]]:
    """Open a file as :func:`atomic_write` does, compressed if its name says so."""
    suffix: Any = path.suffix.lower()
    with atomic_write(path, no_wider_than=no_wider_than, force=force) as file:
        kind = suffix[1:] if suffix in _COMPRESSIONS else None
        with xopen(file, "wb", _COMPRESSIONS.get(suffix), threads=0, format=kind) as packed:
            yield packed


def unpacked_suffix(path: Path) -> str:
    """Return a name's ending in lower case, without that of any compression."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


def publish(finished: Path, path: Path) -> None:
    """Rename a finished file to ``path``, so that it also survives a loss of power.

    A link at ``path`` is replaced and not followed, since it may lead to a base model's file.
    """
    with finished.open("r+b") as file:
        os.fsync(file.fileno())
    finished.replace(path)
    _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_json(path: Path, value: Any, *, no_wider_than: Iterable[Path] = ()) -> None:
    """Write standard JSON, as :func:`atomic_write` does."""
    with atomic_write(path, no_wider_than=no_wider_than) as file:
        file.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")
