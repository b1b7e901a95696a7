"""Compressed gradients with error feedback, as a communication hook of DDP."""

import dataclasses
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from thalweg.distributed._compressors import (
    Compressor,
    ScaledSign,
    check_compressor,
    warn_if_dense_is_cheaper,
)
from thalweg.distributed._feedback import add_entries
from thalweg.distributed._state import check_state
from thalweg.errors import InputError

STATE_VERSION = 1
_DEFAULT = ScaledSign()


class GradientCompression:
    """Makes ``DistributedDataParallel`` send compressed gradients, under any optimizer.

    Constructing it registers a communication hook. For each of DDP's buckets, a rank sends
    ``C(g + r)``, and keeps the residual ``r`` for the next step (error feedback). Every rank's
    gradient becomes the mean of what was sent. If any rank's bucket is not finite, it becomes NaN
    on all ranks and ``r`` is unchanged, so ``GradScaler`` skips the step everywhere.

    Args:
        model: The wrapped model, before its first backward pass.
        compressor: :class:`ScaledSign`, :class:`TopK` or :class:`RandK`.

    Attributes:
        bytes_sent: The number of bytes that this rank has sent.

    Raises:
        ValueError: If ``model`` is not wrapped, or ``compressor`` is none of those.
    """

    def __init__(
        self, model: DistributedDataParallel, *, compressor: Compressor = _DEFAULT
    ) -> None:
        if not isinstance(model, DistributedDataParallel):
            raise InputError(
                f"model must be wrapped in DistributedDataParallel, got {type(model).__name__}."
            )
        check_compressor(compressor)
        self._compressor, self._group = compressor, model.process_group
        self._ranks, self._steps, self.bytes_sent = dist.get_world_size(self._group), 0, 0
        # Residuals are stored per parameter, since DDP rebuilds its buckets after the first step.
        self._owed: dict[Tensor, Tensor] = {
            p: p.new_zeros(p.numel(), dtype=torch.promote_types(p.dtype, torch.float32))
            for p in model.parameters()
            if p.requires_grad
        }
        self._build = {
            "compressor": {"kind": type(compressor).__name__} | dataclasses.asdict(compressor),
            "sizes": [len(owed) for owed in self._owed.values()],
            "world_size": self._ranks,
            "rank": dist.get_rank(self._group),
        }
        warn_if_dense_is_cheaper(compressor, sum(map(len, self._owed.values())), self._ranks, 1)
        model.register_comm_hook(self, GradientCompression._reduce)

    def _reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        gradient, compressor, step = bucket.buffer(), self._compressor, self._steps
        self._steps += bucket.is_last()
        if gradient.is_sparse:
            gradient = gradient / self._ranks
            work = dist.all_reduce(gradient, group=self._group, async_op=True)
            return work.get_future().then(lambda done: done.value()[0])
        parts = [self._owed[p] for p in bucket.parameters()]
        wanted = torch.cat(parts).add_(gradient)
        # Below this, neither a value in bfloat16 nor a sum in float32 can overflow.
        finite = wanted.abs().max() < 1e38 / len(wanted)
        message = compressor.pack(torch.where(finite, wanted, 0)[None], step)[0]
        mine = torch.cat([message, finite[None].to(torch.uint8)])
        everyone = mine.new_empty(self._ranks, len(mine))
        self.bytes_sent += len(mine)

        def receive(done: torch.futures.Future[Any]) -> Tensor:
            done.value()  # raises if the exchange failed
            positions, values = compressor.unpack(everyone[:, :-1], len(wanted), step, wanted.dtype)
            mean, sound = torch.zeros_like(wanted), everyone[:, -1].bool().all()
            # One rank at a time: the order of the additions is then the same on every rank.
            for rank, row in enumerate(values):
                places = None if positions is None else positions[rank]
                add_entries(mean, places, row, 1 / self._ranks)
                if rank == self._build["rank"]:
                    add_entries(wanted, places, row, -1.0)
            for owed, rest in zip(parts, wanted.split(list(map(len, parts))), strict=True):
                torch.where(sound, rest, owed, out=owed)
            return gradient.copy_(torch.where(sound, mean, math.nan))

        work = dist.all_gather(list(everyone), mine, group=self._group, async_op=True)
        return work.get_future().then(receive)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of this rank's residuals and counters. Each rank saves its own."""
        own = {"kind": "GradientCompression", "version": STATE_VERSION, **self._build}
        counts = {"steps": self._steps, "bytes_sent": self.bytes_sent}
        return own | counts | {"owed": [owed.clone() for owed in self._owed.values()]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's :meth:`state_dict`.

        Raises:
            ValueError: If it was saved by another rank, or with another model or compressor.
        """
        check_state(state_dict, "GradientCompression", STATE_VERSION, self._build)
        for owed, saved in zip(self._owed.values(), state_dict["owed"], strict=True):
            owed.copy_(saved)
        self._steps, self.bytes_sent = state_dict["steps"], state_dict["bytes_sent"]
