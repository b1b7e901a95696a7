"""A process's rank and world size."""

import os
import sys
import warnings
from typing import Any

from thalweg.errors import InputError


def launched() -> int:
    """Return the launcher's ``WORLD_SIZE``, whether or not a process group exists."""
    return int(os.environ.get("WORLD_SIZE") or 1)


def place_in(process_group: Any = None) -> tuple[int, int] | None:
    """Return the rank and the number of ranks, or None where no group is initialised."""
    # A program with a process group has already imported torch, and others should not have to.
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return None
    if (rank := dist.get_rank(process_group)) < 0:
        raise InputError("This process is not a member of process_group.")
    return rank, dist.get_world_size(process_group)


def place_or_alone(process_group: Any) -> tuple[int, int]:
    """Return the rank and the world size. Warn if ``WORLD_SIZE`` is set but there is no group."""
    place = place_in(process_group)
    if place is None and launched() > 1:
        warnings.warn(
            "WORLD_SIZE is set but there is no process group, so this process works alone. "
            "Call torch.distributed.init_process_group() first.",
            stacklevel=3,
        )
    return place or (0, 1)
