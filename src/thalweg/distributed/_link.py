"""The exchange of messages, whose status header lets all ranks reach the same decision."""

import contextlib
import enum
import zlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from thalweg._ranks import place_or_alone
from thalweg.errors import TrainingError

HEADER_BYTES = 8


class Status(enum.IntEnum):
    """The status that a rank sends with its message."""

    FINE = 0
    NOT_FINITE = 1
    FAILED = 2


class Link:
    """A process group, or this process alone."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group, self._device = group, device
        self.rank, self.ranks = place_or_alone(group)

    def exchange(
        self, messages: Tensor | None, status: Status, settings: object
    ) -> tuple[list[Tensor], list[Status], bool]:
        """Return each rank's messages and status, and whether all have the same ``settings``.

        It is one all-gather of bytes. Every rank's ``messages`` must have the same shape.
        """
        if messages is None:
            messages = torch.empty(0, dtype=torch.uint8, device=self._device)
        if self.ranks == 1:
            return [messages], [status], True
        digest = zlib.crc32(repr(settings).encode()) >> 1
        header = torch.tensor([status, digest], dtype=torch.int32, device=self._device)
        mine = torch.cat([header.view(torch.uint8), messages.flatten()])
        everyone = mine.new_empty(self.ranks, len(mine))
        with _clear_errors():
            dist.all_gather(list(everyone), mine, group=self._group)
        headers = everyone[:, :HEADER_BYTES].contiguous().view(torch.int32).tolist()
        received = [row.view(messages.shape) for row in everyone[:, HEADER_BYTES:]]
        agreed = all(theirs == digest for _, theirs in headers)
        return received, [Status(code) for code, _ in headers], agreed

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a tensor with its value on rank 0 of the group."""
        if self.ranks > 1 and tensor.numel():
            first = dist.get_process_group_ranks(self._group or dist.group.WORLD)[0]
            dense = tensor.contiguous()
            with _clear_errors():
                dist.broadcast(dense, first, group=self._group)
            tensor.copy_(dense)

    def add_up(self, tensor: Tensor) -> None:
        """Overwrite a tensor with its sum over the ranks."""
        if self.ranks > 1:
            with _clear_errors():
                dist.all_reduce(tensor, group=self._group)


@contextlib.contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TrainingError(
            "The exchange with the other ranks failed: one has probably died, or did not answer "
            f"within the process group's timeout. This rank's state is as it was. ({error})"
        ) from error
