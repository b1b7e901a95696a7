"""The kernel of a layer whose group has an element that swaps entries in pairs, as on a board.

The layer commutes with that swap, so it maps the pairs' sums to sums and their differences to
differences: two matrices of a quarter of the size. An entry that stays put is paired with itself.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from thalweg.equivariant._action import Action
from thalweg.equivariant._dense import block_product, mean_weights, product_dtype
from thalweg.equivariant._indexed import Indexed
from thalweg.equivariant._labels import orbits_of
from thalweg.equivariant._table import Table


@dataclass(frozen=True)
class Mirror:
    """A swap, and the table that it leaves.

    Attributes:
        ins: (2, pairs): the source's entries that it swaps.
        outs: The same for the target.
        orbits: (2, kinds): the orbits that lead to an output from the two entries of an input pair.
        alone: (kinds,): whether that pair is one entry, twice.
        kinds: (source's pairs, target's pairs): a column of ``orbits``.
    """

    ins: np.ndarray
    outs: np.ndarray
    orbits: np.ndarray
    alone: np.ndarray
    kinds: np.ndarray


def mirrors(table: Table, source: Action, target: Action) -> Iterator[Mirror]:
    """Yield the swaps among the powers of each generator, and of its product with the next."""
    moves = list((source + target).generators)
    for move in [*moves, *(a[b] for a, b in itertools.pairwise(moves))]:
        cycles = orbits_of([move], len(move))
        if (order := math.lcm(*np.bincount(cycles).tolist())) % 2:
            continue
        swap = _power(move, order // 2)
        ins, outs = _pairs(swap[: source.size]), _pairs(swap[source.size :] - source.size)
        near, far = (table.pairs[outs[0]][:, side].T.astype(np.int64) for side in ins)
        alone = np.broadcast_to((ins[0] == ins[1])[:, None], near.shape)
        keys = 2 * (near * len(table.sizes) + far) + alone
        distinct, kinds = np.unique(keys, return_inverse=True)
        orbits = np.stack(np.divmod(distinct // 2, len(table.sizes)))
        yield Mirror(ins, outs, orbits, distinct % 2 == 1, kinds.reshape(near.shape))


def _power(move: np.ndarray, times: int) -> np.ndarray:
    result = np.arange(len(move))
    for bit in bin(times)[2:]:
        result = move[result[result]] if bit == "1" else result[result]
    return result


def _pairs(swap: np.ndarray) -> np.ndarray:
    first = np.flatnonzero(np.arange(len(swap)) <= swap)
    return np.stack([first, swap[first]])


class MirroredMixer(Indexed):
    """Applies the layer with half the multiplications of the dense kernel."""

    inputs: Tensor
    orbits: Tensor
    kinds: Tensor
    places: Tensor
    rows: Tensor
    sizes: Tensor

    def __init__(self, table: Table, mirror: Mirror) -> None:
        super().__init__()
        self.keep(
            inputs=mirror.ins.ravel(),
            orbits=mirror.orbits.ravel(),
            kinds=mirror.kinds,
            places=np.unique(mirror.outs, return_index=True)[1],
            rows=table.rows,
            # A sum or a difference counts each input twice, and four times one that is alone.
            sizes=(table.sizes[mirror.orbits] * np.where(mirror.alone, 4, 2)).ravel(),
        )

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Map (batch, source.size, in) to (batch, target.size, out)."""
        dtype = product_dtype(x, weight)
        near, far = mean_weights(weight.index_select(0, self.orbits), self.sizes).chunk(2)
        first, second = x.index_select(1, self.inputs).chunk(2, dim=1)
        even = block_product(first + second, near + far, self.kinds, dtype)
        odd = block_product(first - second, near - far, self.kinds, dtype)
        out = torch.cat([even + odd, even - odd], dim=1).index_select(1, self.places)
        return out if bias is None else out + bias.to(dtype)[self.rows]
