"""A process's place among those that train together."""

import os
import sys
import warnings
from typing import Any

from thalweg.errors import InputError


def launched() -> int:
    """Return how many processes the launcher says that it started, with a group or without."""
    return int(os.environ.get("WORLD_SIZE") or 1)


def place_in(process_group: Any = None) -> tuple[int, int] | None:
    """Return the rank and the number of ranks, or None where no group is initialised."""
    # Whoever has made a group has imported torch, and nobody else should have to.
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return None
    if (rank := dist.get_rank(process_group)) < 0:
        raise InputError("This process is not a member of process_group.")
    return rank, dist.get_world_size(process_group)


def place_or_alone(process_group: Any) -> tuple[int, int]:
    """Return the rank and the number of ranks. Warn if others were started, and cannot be met."""
    place = place_in(process_group)
    if place is None and launched() > 1:
        warnings.warn(
            "WORLD_SIZE is set but there is no process group, so this process works alone. "
            "Call torch.distributed.init_process_group() first.",
            stacklevel=3,
        )
    return place or (0, 1)
