"""Layers between a point, a set and a graph in closed form, with no table of pairs.

Under all permutations of n nodes, an orbit of (output tuple, input tuple) is a pattern of equal
and unequal indices: 15 of them from pairs to pairs (Maron et al., 2019, arXiv:1812.09902). A
*term* asks only for the equalities, so it is an entry, a diagonal, a row, a column or a total.
Inclusion and exclusion turn the weights of the orbits into weights of the terms.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from thalweg.equivariant._action import Action
from thalweg.equivariant._indexed import Indexed

# By the order of the tuples, then by how many indices pass from input to output. Those are a and
# b; s and t are averaged over, and the result is repeated over u and v.
_READ = ((("",), (), ()), (("s",), ("a",), ()), (("ss", "st"), ("aa", "as", "sa"), ("ab", "ba")))
_WRITE = ((("",), (), ()), (("u",), ("a",), ()), (("uu", "uv"), ("aa", "au", "ua"), ("ab",)))
# With fewer nodes some patterns have no member.
_FEWEST = 4


@dataclass(frozen=True)
class Tuples:
    """A layer from tuples of order ``reads`` over ``n`` nodes to tuples of order ``writes``."""

    n: int
    reads: int
    writes: int

    @property
    def patterns(self) -> list[tuple[int, ...]]:
        """The first member of each orbit, output indices first, in the order of the table."""
        places = self.writes + self.reads
        return [
            one
            for one in itertools.product(range(places), repeat=places)
            if all(index <= max(one[:place], default=-1) + 1 for place, index in enumerate(one))
        ]

    @property
    def indices(self) -> list[tuple[int, int]]:
        """For each orbit, the distinct indices of its output, and those of all its pattern."""
        return [(len(set(one[: self.writes])), len(set(one))) for one in self.patterns]

    @property
    def sizes(self) -> np.ndarray:
        """For each orbit, how many inputs it gives an entry that it meets."""
        return np.array([math.perm(self.n - taken, used - taken) for taken, used in self.indices])

    @property
    def fans(self) -> np.ndarray:
        """For each orbit, how many orbits meet the same entries."""
        outputs = [one[: self.writes] for one in self.patterns]
        return np.array([outputs.count(one) for one in outputs])

    def shares(self) -> np.ndarray:
        """Return integers (terms, orbits): how often a term's mean is in an orbit's sum."""
        terms = [
            write + read
            for reads, writes in zip(_READ[self.reads], _WRITE[self.writes], strict=True)
            for read, write in itertools.product(reads, writes)
        ]
        covers = [
            [len(set(zip(term, one, strict=True))) == len(set(term)) for term in terms]
            for one in self.patterns
        ]
        summed = np.array([self.n ** len(set(term) & set("st")) for term in terms])
        return np.linalg.inv(np.array(covers, float)).round().astype(np.int64) * summed[:, None]


@functools.lru_cache(maxsize=8)
def tuples_of(source: Action, target: Action) -> Tuples | None:
    """Return the closed form, if both are powers up to 2 of one ``Action.symmetric``."""
    largest = max(source.size, target.size)
    for n in (math.isqrt(largest), largest):
        sizes = [1, n, n * n]
        if n >= _FEWEST and source.size in sizes and target.size in sizes:
            nodes = Action.symmetric(n)
            reads, writes = sizes.index(source.size), sizes.index(target.size)
            if source == nodes**reads and target == nodes**writes:
                return Tuples(n, reads, writes)
    return None


@functools.lru_cache(maxsize=256)
def _at_size(tuples: Tuples, n: int) -> tuple[list[list[int]], list[tuple[int, int]]]:
    return Tuples(n, tuples.reads, tuples.writes).shares().tolist(), tuples.indices


def entry_mask(mask: Tensor, order: int) -> Tensor:
    """Return which tuples of this order have only marked nodes, in the shape (..., n**order, 1)."""
    if order == 2:
        mask = (mask[..., :, None] & mask[..., None, :]).flatten(-2)
    return (mask if order else torch.ones_like(mask[..., :1]))[..., None]


class TupleMixer(Indexed):
    """The layer's arithmetic, in time proportional to the number of entries."""

    shares: Tensor
    sizes: Tensor

    def __init__(self, tuples: Tuples) -> None:
        super().__init__()
        self.tuples = tuples
        self.keep(shares=tuples.shares(), sizes=tuples.sizes)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Map (batch, source.size, in) to (batch, target.size, out)."""
        wide = torch.promote_types(weight.dtype, torch.float32)
        return self._mix(x, self.shares.to(wide) / self.sizes, weight, bias, self.tuples.n)

    def masked(self, x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
        """Do the same for each input's own nodes, which ``mask`` (batch, any n) marks."""
        n, wide = mask.shape[1], torch.promote_types(weight.dtype, torch.float32)
        shares, indices = _at_size(self.tuples, n)
        # The number of nodes that remain for a tuple's first index, its second, and so on.
        left = (
            (mask.sum(1, keepdim=True) - torch.arange(4, device=mask.device)).clamp(min=0).to(wide)
        )
        sizes = torch.stack([left[:, taken:used].prod(1) for taken, used in indices], dim=1)
        # With too few nodes an orbit is empty, and adds nothing.
        inverse = torch.where(sizes > 0, 1 / sizes, 0)[:, None]
        kept = torch.where(entry_mask(mask, self.tuples.reads), x, 0)
        out = self._mix(kept, left.new_tensor(shares) * inverse, weight, bias, n)
        return torch.where(entry_mask(mask, self.tuples.writes), out, 0)

    def _mix(
        self, x: Tensor, shares: Tensor, weight: Tensor, bias: Tensor | None, n: int
    ) -> Tensor:
        """Apply the layer, given each term's share of each orbit's weight; for all, or by input."""
        writes, channels = self.tuples.writes, weight.shape[2]
        pairs = zip(self._features(x, n), self._matrices(shares, weight), strict=False)
        # Under a mask each input has a matrix of its own, for all rows of its pairs.
        found = [f @ (m[:, None] if (f.ndim, m.ndim) == (4, 3) else m) for f, m in pairs]
        if writes < 2:
            out = found[0] if bias is None else found[0] + bias.to(found[0].dtype)
            return found[1] + out if len(found) > 1 else out.repeat(1, n**writes, 1)
        diagonal, rows = found[0].expand(-1, n, -1).split(channels, dim=-1)
        columns = torch.zeros_like(rows)
        if bias is not None:
            bias = bias.to(rows.dtype)
            diagonal, rows = diagonal + (bias[0] - bias[1]), rows + bias[1]
        if len(found) > 1:
            on_diagonal, on_rows, columns = found[1].split(channels, dim=-1)
            diagonal, rows = diagonal + on_diagonal, rows + on_rows
        out = rows[:, :, None] + columns[:, None]
        if len(found) > 2:
            out += found[2]
        places = torch.arange(0, n * n, n + 1, device=x.device)
        return out.flatten(1, 2).index_add(1, places, diagonal)

    def _features(self, x: Tensor, n: int) -> list[Tensor]:
        """Return what ``_READ`` lists, side by side in the channels: per input, node and pair."""
        reads = self.tuples.reads
        if reads < 2:
            return [x.mean(1, keepdim=True), x] if reads else [x]
        square = x.unflatten(1, (n, n))
        by_node = [x[:, :: n + 1], square.mean(2)]
        features = [torch.cat(by_node, -1).mean(1, keepdim=True)]
        if self.tuples.writes > 0:
            features.append(torch.cat([*by_node, square.mean(1)], -1))
        if self.tuples.writes > 1:
            features.append(torch.cat([square, square.transpose(1, 2)], -1))
        return features

    def _matrices(self, shares: Tensor, weight: Tensor) -> list[Tensor]:
        """Return for each of the features a matrix to the channels of all that ``_WRITE`` lists."""
        terms = (shares.to(weight.dtype) @ weight.flatten(1)).unflatten(-1, weight.shape[1:])
        listed = zip(_READ[self.tuples.reads], _WRITE[self.tuples.writes], strict=True)
        shapes = [(len(reads), len(writes)) for reads, writes in listed if reads and writes]
        if len(shapes) == len(weight):
            # Each feature has one term, as between sets. Further views would cost measurable time
            # there.
            return list(terms.unbind(-3))
        parts = terms.split([reads * writes for reads, writes in shapes], dim=-3)
        return [
            part.unflatten(-3, shape).transpose(-3, -2).flatten(-2).flatten(-3, -2)
            for part, shape in zip(parts, shapes, strict=True)
        ]
