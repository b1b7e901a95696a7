"""The strategy that splits the weights among the processes, with torch's FSDP2.

Rank 0 also keeps the unsharded model in a memory-mapped file, only partly in RAM. The shards are
filled from it a layer at a time, and are gathered back into it for the export.
"""

import copy
import dataclasses
from pathlib import Path

import torch
from torch import nn
from torch.distributed import broadcast
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from thalweg._torch import find_layers, sharded_modules
from thalweg.errors import InputError
from thalweg.finetune._model._load import check_passes
from thalweg.finetune._output._checkpoint import TrainerState, save_checkpoint, save_shards
from thalweg.finetune._planner._placement import Placement
from thalweg.finetune._strategies._resident import Resident
from thalweg.lm import batching_of


class Sharded(Resident):
    """A :class:`Strategy` for a model that one process cannot hold.

    ``model`` has its weights only on rank 0, and is on the ``meta`` device on the other ranks.
    """

    def _place(self, placement: Placement) -> Placement:
        model, name = self.model, self._config.model
        self._dist.run_on_main(lambda: check_passes(model, name, self._notify))
        if len({weight.dtype for weight in model.parameters()}) > 1:
            raise InputError(
                f"{name}: {type(model).__name__} keeps some weights in float32, and FSDP2 needs "
                "one type. Pass --dtype float32."
            )
        hollow = {id(p): nn.Parameter(p.detach().to("meta")) for p in model.parameters()}
        self._module = copy.deepcopy(model, hollow)
        self._buffers_from_main()
        sources, mesh = (
            dict(model.named_parameters()),
            init_device_mesh(self.device.type, (self._dist.size,)),
        )
        names = {id(weight): name for name, weight in self._module.named_parameters()}
        tables = [self._module.get_input_embeddings(), self._module.get_output_embeddings()]
        # Tied embeddings are needed throughout a pass, so the root module keeps them.
        tables = [] if tables[0].weight is tables[1].weight else tables
        for part in (*(find_layers(self._module) or []), *tables, self._module):
            for weight in [p for p in part.parameters() if p.is_meta]:
                values = self._from_main(sources[names[id(weight)]])
                torch.utils.swap_tensors(weight, nn.Parameter(values))
            fully_shard(part, mesh=mesh)
            self._heap.trim()
        workload = dataclasses.replace(placement.workload, batching=batching_of(self._module))
        return dataclasses.replace(placement, workload=workload)

    def save(self, path: Path, state: TrainerState) -> None:
        """Write each process's shards, and then the file that makes them the checkpoint."""
        shards = save_shards(path, self._weights(), self._dist)
        self._dist.run_on_main(lambda: save_checkpoint(path, state, shards, self._optimizer, []))

    @torch.no_grad()
    def finish(self) -> None:
        """Free the optimizer, and gather the weights into the plain model, a tensor at a time."""
        super().finish()
        plain = dict(self.model.named_parameters())
        for name, weight in self._weights().items():
            whole = weight.full_tensor()  # type: ignore[attr-defined]
            if self._dist.is_main:
                plain[name].copy_(whole)
            self._heap.check()

    def _weights(self) -> dict[str, torch.Tensor]:
        # After a pass without gradients, gathered copies may stand in the shards' places.
        for module in sharded_modules(self._module):
            module.reshard()
        return super()._weights()

    def _buffers_from_main(self) -> None:
        for buffer in self._module.buffers():
            buffer.data = self._from_main(buffer)

    def _from_main(self, source: torch.Tensor) -> torch.Tensor:
        values = torch.empty_like(source, device=self.device)
        if self._dist.is_main:
            values.copy_(source.detach())
        broadcast(values, src=0)
        return values
