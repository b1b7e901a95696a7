"""Recognising a model that FSDP2's ``fully_shard`` has sharded, and a process's part of it."""

import sys
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from thalweg.errors import InputError


def sharded_modules(model: nn.Module) -> list[Any]:
    """Return the modules that ``fully_shard`` was called on."""
    # A program that has sharded a model has already imported this, and others should not have to.
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [] if kind is None else [m for m in model.modules() if isinstance(m, kind)]


def own_class(module: object) -> type:
    """Return a module's class, without the subclass that ``fully_shard`` gives it."""
    sharded = isinstance(module, nn.Module) and module in sharded_modules(module)
    return type(module).__bases__[1] if sharded else type(module)


def is_sharded(tensor: Tensor) -> bool:
    """Whether a tensor is a ``DTensor``."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """Return this process's part of a tensor, detached."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


@dataclass(frozen=True)
class Shard:
    """The first row of this process's shard, and the group that holds the shards, if any."""

    start: int = 0
    group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, name: str, parameter: Any) -> "Shard":
        """Return a parameter's local shard. Raises unless it is sharded by rows."""
        if not is_sharded(parameter):
            return cls()
        split = [(n, p) for n, p in enumerate(parameter.placements) if not p.is_replicate()]
        if len(split) != 1 or not split[0][1].is_shard(0):
            raise InputError(
                f"{name!r} is placed as {parameter.placements}, but this optimizer needs the "
                "default of fully_shard, which splits the first axis over one mesh dimension."
            )
        mesh, axis = parameter.device_mesh, split[0][0]
        rows = -(-len(parameter) // mesh.size(axis))
        return cls(min(len(parameter), rows * mesh.get_local_rank(axis)), mesh.get_group(axis))

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the shards, in place."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor
