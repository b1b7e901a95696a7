"""The pooling kernel of a layer, for few orbits: pool the neighbourhoods, then mix the channels."""

import collections

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.equivariant._action import Action
from thalweg.equivariant._dense import mean_weights
from thalweg.equivariant._indexed import Indexed
from thalweg.equivariant._labels import first_places, in_order
from thalweg.equivariant._table import Table

# Costs in multiply-adds per input: of moving one element, and of the calls that one pool makes.
_MOVE, _CALLS = 40, 40_000


class _Pool(Indexed):
    """Orbits of one band whose distinct neighbourhoods are equally many and equally large."""

    inputs: Tensor
    owners: Tensor

    def __init__(self, band: int, inputs: np.ndarray, owners: np.ndarray) -> None:
        """Take (orbits, sets, size) inputs, and (orbits, entries): the set that each entry has."""
        super().__init__()
        self.band, self.shape, self.entries = band, inputs.shape, owners.shape[1]
        starts = np.arange(len(owners))[:, None] * inputs.shape[1]
        self.keep(inputs=inputs.ravel(), owners=(owners + starts).ravel())

    def cost(self, ins: int, outs: int) -> int:
        orbits, sets, size = self.shape
        moved = orbits * (sets * size * ins + self.entries * outs)
        return orbits * sets * ins * outs + _MOVE * moved + _CALLS

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        """Map (source.size, batch, in) to (entries or 1, batch, out)."""
        orbits, sets, size = self.shape
        pooled = x.index_select(0, self.inputs)
        if size > 1:
            pooled = pooled.unflatten(0, (orbits * sets, size)).mean(1)
        mixed = pooled.view(orbits, sets * x.shape[1], x.shape[2]) @ weight
        mixed = mixed.view(orbits * sets, x.shape[1], weight.shape[2])
        if 1 < sets < self.entries:
            mixed = mixed.index_select(0, self.owners)
        return mixed.unflatten(0, (orbits, -1)).sum(0) if orbits > 1 else mixed


class PooledMixer(Indexed):
    """Averages each distinct neighbourhood once, and then mixes channels.

    Between two orbits of entries, the largest orbit of pairs is taken as the total less the rest.
    """

    orbits: Tensor
    largest: Tensor
    sizes: Tensor
    pooled: Tensor
    places: Tensor

    def __init__(self, table: Table, source: Action) -> None:
        super().__init__()
        columns, alike = source.orbits(), collections.defaultdict(list)
        self.widths = np.bincount(table.rows).tolist()
        for number, band in enumerate(table.bands()):
            blocks = columns[[inputs[0, 0] for inputs in band.neighbours]]
            for orbit, block, inputs in zip(band.orbits, blocks, band.neighbours, strict=True):
                rivals = band.orbits[blocks == block]
                largest = rivals[table.sizes[rivals].argmax()]
                if orbit == largest:
                    sets, owners = np.flatnonzero(columns == block)[None], 0 * band.entries
                else:
                    sets, owners = _distinct_rows(inputs)
                alike[number, sets.shape].append((orbit, largest, sets.shape[1], sets, owners))
        self.pools = nn.ModuleList(
            _Pool(band, np.stack([one[3] for one in terms]), np.stack([one[4] for one in terms]))
            for (band, _), terms in alike.items()
        )
        self.counts = [len(terms) for terms in alike.values()]
        orbits, largest, pooled = np.array([one[:3] for terms in alike.values() for one in terms]).T
        places = table.rows.argsort(kind="stable").argsort()
        self.keep(orbits=orbits, largest=largest, pooled=pooled, sizes=table.sizes, places=places)

    def cost(self, ins: int, outs: int) -> int:
        """Return the estimated time per input at these channel counts, in multiply-adds."""
        return sum(pool.cost(ins, outs) for pool in self.pools if isinstance(pool, _Pool))

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Map (batch, source.size, in) to (batch, target.size, out)."""
        sums = mean_weights(weight, self.sizes)
        less = sums[self.largest] * (self.largest != self.orbits)[:, None, None]
        means = ((sums[self.orbits] - less) * self.pooled[:, None, None]).to(weight.dtype)
        x = x.transpose(0, 1).contiguous()
        parts: dict[object, list[Tensor]] = collections.defaultdict(list)
        for pool, own in zip(self.pools, means.split(self.counts), strict=True):
            parts[pool.band].append(pool(x, own))
        bands = []
        for number, width in enumerate(self.widths):
            first, *rest = sorted(parts[number], key=len)
            first = first if bias is None else first + bias[number].to(first.dtype)
            bands.append(sum(rest, first).expand(width, -1, -1))
        out = torch.cat(bands).index_select(0, self.places) if len(bands) > 1 else bands[0]
        return out.transpose(0, 1).contiguous()


def _distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows in order of first appearance, and which of them each row is."""
    whole = np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}")
    owners = in_order(np.unique(whole.ravel(), return_inverse=True)[1])
    return rows[first_places(owners)], owners
