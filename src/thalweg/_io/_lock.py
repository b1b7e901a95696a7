"""Holding a folder against other processes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from thalweg._io._atomic import CLAIMED, storage_errors
from thalweg.errors import InputError

LOCK = ".lock"


@contextlib.contextmanager
def claim_folder(path: Path, work: Path) -> Iterator[None]:
    """Create and lock a folder. One that is new and still empty at the end is removed again.

    The lock's file stays while ``work`` exists, and so does one that no run of ours made.
    """
    if path.exists() and not path.is_dir():
        raise InputError(f"{path}: is a file. Give a folder.")
    file = path / LOCK
    # Taking the lock would empty the file.
    if file.is_symlink() or (file.exists() and (not file.is_file() or file.stat().st_size)):
        raise InputError(f"{file}: is not a run's lock, and is in the way. Move it.")
    created, ours = not path.exists(), work.exists() or not file.exists()
    lock = filelock.FileLock(file)
    with storage_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"{path}: another run is using it. Wait for it, or give another folder."
            ) from None
    CLAIMED.add(folder := path.resolve())
    try:
        yield
    finally:
        CLAIMED.discard(folder)
        # Removed while it is held: afterwards it could be the next run's, and let a third one in.
        with contextlib.suppress(OSError):
            if ours and not work.exists():
                file.unlink()
        lock.release()
        with contextlib.suppress(OSError):
            if created:
                path.rmdir()
