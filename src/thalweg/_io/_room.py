"""Room for large arrays: refusing what cannot fit, and moving to the disk what need not."""

import math
import shutil
import tempfile

import numpy as np
import psutil

from thalweg.errors import InputError

_IN_MEMORY = 2**28


def check_memory(size: float, purpose: str, fix: str) -> None:
    """Refuse to allocate more bytes than the machine has."""
    if size > (total := psutil.virtual_memory().total):
        raise InputError(
            f"{purpose} needs {size / 2**30:,.1f} GiB, and this machine has "
            f"{total / 2**30:,.1f}. {fix}"
        )


def allocate(shape: tuple[int, int], dtype: np.dtype, *, spill: bool) -> np.ndarray:
    """Return an array. With ``spill``, one over 256 MiB lies in a file that has no name."""
    size = dtype.itemsize * math.prod(shape)
    # Twice the size, since a mapped file that meets a full disk ends the process.
    if spill and size > _IN_MEMORY and shutil.disk_usage(tempfile.gettempdir()).free > 2 * size:
        with tempfile.TemporaryFile() as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
    fix = "Pass a smaller rank, or set TMPDIR to a folder with room for twice that."
    check_memory(size, f"An array of {shape[0]:,} x {shape[1]:,}", fix)
    return np.empty(shape, dtype)
