"""The processes of a run: one, or several under ``torchrun``."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from thalweg._ranks import launched
from thalweg.errors import ThalwegError

T = TypeVar("T")
# The other ranks wait this long for rank 0 to tokenise or to save.
_PATIENCE = datetime.timedelta(days=7)


class DistContext:
    """This process's rank and the collectives between ranks. Rank 0 does all the writing."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.size = 1 if group is None else dist.get_world_size()
        self.rank = 0 if group is None else dist.get_rank()
        self.is_main = self.rank == 0

    def run_on_main(self, task: Callable[[], T]) -> T:
        """Run a task on rank 0 only. Every rank returns its result, or raises its error."""
        if self._group is None:
            return task()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = task()
            except ThalwegError as error:
                outcome[1] = error
        result, failure = outcome
        dist.broadcast_object_list(outcome, src=0, group=self._group)
        result, failure = (result, failure) if self.is_main else outcome
        if failure is not None:
            raise failure
        return result

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the other ranks."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values if self.is_main else None, dst=0, group=self._group)
        return values

    def all_reduce_sum(self, *values: float) -> list[float]:
        """Return each value summed over the processes."""
        if self._group is None:
            return list(values)
        sums = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(sums, group=self._group)
        return sums.tolist()


def local_rank() -> int:
    """Return this process's rank on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def world_size() -> int:
    """Return the number of processes, even before the process group is initialised."""
    return dist.get_world_size() if dist.is_initialized() else launched()


@contextlib.contextmanager
def dist_context(device: torch.device) -> Iterator[DistContext]:
    """Join the default process group, and initialise it if needed under ``torchrun``."""
    if device.type != "cpu" and device.type != "mps":
        torch.get_device_module(device).set_device(device)
    if world_size() == 1:
        yield DistContext()
        return
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    # Waiting uses a separate group, so that gradient collectives keep their usual timeout.
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield DistContext(group)
    finally:
        dist.destroy_process_group(None if ours else group)
