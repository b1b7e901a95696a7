"""Recomputing all the twins of a dataset, with the batches sharded across the ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import default_collate

from thalweg._ranks import place_or_alone
from thalweg.diffusion._ascent import Ascent
from thalweg.diffusion._items import on_device, sample_of
from thalweg.diffusion._model import evaluating, first_weight, without_ddp
from thalweg.diffusion._survey import Survey
from thalweg.errors import InputError


@dataclass(frozen=True)
class TwinMaker:
    """The part of a ``WildDataset`` that only the training process needs."""

    ascent: Ascent
    model: nn.Module | None
    batch_size: int
    group: dist.ProcessGroup | None

    def fill(self, twins: Tensor, dataset: Any, survey: Survey, seed: tuple[int, int]) -> Tensor:
        """Write every twin in place, and return each one's RMS shift.

        A batch's seed comes from its place in the data, so the number of ranks changes nothing.
        """
        rank, ranks = place_or_alone(self.group)
        peers = self._gather((survey.shape, survey.means, self.batch_size), ranks)
        if not all(survey.matches(*data) and size == self.batch_size for *data, size in peers):
            raise InputError(
                "The ranks differ in their samples or in batch_size, so they cannot share twins. "
                "Wrap the whole data set on every rank, and shard it with DistributedSampler."
            )
        batches = torch.arange(len(twins), device="cpu").split(self.batch_size)
        shifts = torch.empty(len(twins), dtype=torch.float64, device="cpu")
        with evaluating(self.model), without_ddp(self.model):
            for first in range(0, len(batches), ranks):
                # A rank with none left repeats the last, since a sharded model needs every rank.
                own = min(first + rank, len(batches) - 1)
                made = self._gather(
                    self._ascend_batch(dataset, batches[own].tolist(), (*seed, own)), ranks
                )
                for rows, part in zip(batches[first : first + ranks], made, strict=False):
                    twins[rows], shifts[rows] = part
        return shifts

    def _ascend_batch(
        self, dataset: Any, rows: list[int], seed: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        with torch.random.fork_rng(devices=[]):
            batch = default_collate([dataset[row] for row in rows])
        samples = sample_of(batch, self.ascent.key).detach().cpu()
        if (weight := first_weight(self.model)) is not None:
            batch = on_device(batch, weight.device)
        twins = self.ascent(batch, int(np.random.SeedSequence(seed).generate_state(1)[0])).cpu()
        moved = (twins.double() - samples.double()).reshape(len(rows), -1)
        return twins, moved.square().mean(1).sqrt()

    def _gather(self, own: Any, ranks: int) -> list[Any]:
        if ranks == 1:
            return [own]
        # As objects, which every backend takes from the CPU.
        parts = [None] * ranks
        dist.all_gather_object(parts, own, self.group)
        return parts
