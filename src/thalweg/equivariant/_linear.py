"""All equivariant affine maps between two actions."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from thalweg._checks import check_integer, check_version
from thalweg.equivariant._action import Action, check_actions
from thalweg.equivariant._circulant import CirculantMixer, longest_rings
from thalweg.equivariant._dense import DenseMixer
from thalweg.equivariant._mirrored import MirroredMixer, mirrors
from thalweg.equivariant._pooled import PooledMixer
from thalweg.equivariant._table import Table, table_of
from thalweg.equivariant._tuples import TupleMixer, Tuples, tuples_of
from thalweg.errors import InputError

# Below this many multiply-adds per input, the dense product beats kernels that need more calls.
_SMALL = 2**16
# The FFT is faster from this cycle length on, and its kernel may have this many elements.
_SHORTEST_RING, _LARGEST_KERNEL = 8, 2**26


class EquivariantLinear(nn.Module):
    """The most general affine layer that is equivariant to a permutation group.

    It has a weight matrix for each orbit o of pairs (y, x), and a bias for each orbit of the
    target. With ``N_o(y)`` the inputs x for which (y, x) is in o::

        out[y] = bias[orbit(y)] + sum over o of mean(in[N_o(y)]) @ weight[o]

    It maps (..., source.size, in_channels) to (..., target.size, out_channels). Between powers up
    to 2 of ``Action.symmetric(n)`` it takes time in proportion to the entries, at any n.

    Args:
        source: How the group permutes the input's entries.
        target: How it permutes the output's.
        in_channels: The number of channels of each input entry.
        out_channels: The number of channels of each output entry.
        bias: Whether to add a learned bias.

    Attributes:
        weight: (orbits, in_channels, out_channels). Orbits are numbered by their first pair, in
            the order ``y * source.size + x``.
        bias: (orbits of the target, out_channels), or None.

    Raises:
        ValueError: If the actions have unequally many generators, or need a table of more than
            2**26 pairs.

    Example:
        >>> edges = Action.symmetric(100) ** 2
        >>> layer = EquivariantLinear(edges, edges, 3, 8)
        >>> layer.weight.shape[0], layer(torch.ones(2, 10_000, 3)).shape
        (15, torch.Size([2, 10000, 8]))
    """

    _version = 1

    def __init__(
        self,
        source: Action,
        target: Action,
        in_channels: int,
        out_channels: int,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_actions(source=source, target=target)
        check_integer("in_channels", in_channels, least=1)
        check_integer("out_channels", out_channels, least=1)
        self.source, self.target = source, target
        self.in_channels, self.out_channels = channels = int(in_channels), int(out_channels)
        self.mixer: nn.Module
        if (tuples := tuples_of(source, target)) is not None:
            self.mixer, self._fans, rows = TupleMixer(tuples), tuples.fans, max(tuples.writes, 1)
        else:
            table = table_of(source, target)
            self.mixer = _fastest_mixer(table, source, target, *channels)
            self._fans, rows = table.fans, int(table.rows.max()) + 1
        self.weight = nn.Parameter(torch.empty(len(self._fans), *channels))
        self.bias = nn.Parameter(torch.empty(rows, self.out_channels)) if bias else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw weights of variance 1 / (in_channels · the entry's orbits), and zero the bias."""
        spread = self.weight.new_tensor((self.in_channels * self._fans) ** -0.5)
        self.weight.normal_().mul_(spread[:, None, None])
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """Apply the layer. ``mask`` is as in :meth:`EquivariantMLP.forward`."""
        if mask is not None:
            self.check_mask(x, mask, self.in_channels)
            batch, mixer = x.shape[:-2], cast(TupleMixer, self.mixer)
            x, mask = x.reshape(math.prod(batch), *x.shape[-2:]), mask.reshape(-1, mask.shape[-1])
            out = mixer.masked(x, self.weight, self.bias, mask)
            return out.reshape(*batch, *out.shape[1:])
        check_shape(x, self.source, self.in_channels)
        if x.ndim == 3:
            return self.mixer(x, self.weight, self.bias)
        batch = x.shape[:-2]
        out = self.mixer(x.reshape(math.prod(batch), *x.shape[-2:]), self.weight, self.bias)
        return out.reshape(*batch, *out.shape[1:])

    def check_mask(self, x: Tensor, mask: Tensor, channels: int) -> Tuples:
        """Raise if the mask does not fit this layer and input; else return the closed form."""
        tuples = self.closed_form()
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or not mask.shape[-1:].numel():
            raise InputError(
                "mask must be a boolean tensor of shape (..., n), True for a real node."
            )
        wanted = (*mask.shape[:-1], mask.shape[-1] ** tuples.reads, channels)
        if x.shape != wanted:
            raise InputError(
                f"With a mask of shape {tuple(mask.shape)}, the input must have shape {wanted}, "
                f"got {tuple(x.shape)}."
            )
        return tuples

    def closed_form(self) -> Tuples:
        """Return the layer's form for sets of any size, or raise ``ValueError`` if it has none."""
        if not isinstance(self.mixer, TupleMixer):
            raise InputError(
                "A mask needs layers between the powers 0, 1 and 2 of Action.symmetric(n), built "
                "with any n from 4 up. Other groups have no smaller sets."
            )
        return self.mixer.tuples

    def extra_repr(self) -> str:
        """Return the sizes, for ``print(layer)``."""
        return (
            f"({self.source.size}, {self.in_channels}) -> ({self.target.size}, "
            f"{self.out_channels}), orbits={len(self.weight)}, bias={self.bias is not None}"
        )

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        check_version(metadata.get("version", 1), self._version)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def _fastest_mixer(table: Table, source: Action, target: Action, ins: int, outs: int) -> nn.Module:
    """Return the fastest of four equivalent kernels. All use the same layout of weights."""
    dense = table.pairs.size * ins * outs
    if dense > _SMALL * (table.rows.max() + 1) and 2 * table.fans.max() <= source.size:
        pooled = PooledMixer(table, source)
        if pooled.cost(ins, outs) < dense:
            return pooled
    if dense > _SMALL and (rings := longest_rings(source, target)) is not None:
        length = len(rings[0])
        if length >= _SHORTEST_RING and dense <= _LARGEST_KERNEL * length:
            return CirculantMixer(table, rings)
    for mirror in mirrors(table, source, target) if dense > 4 * _SMALL else ():
        # This pays only if few entries are fixed points, and the blocks do not outnumber the
        # weights.
        if 3 * mirror.kinds.size <= table.pairs.size and mirror.orbits.shape[1] <= len(table.sizes):
            return MirroredMixer(table, mirror)
    return DenseMixer(table)


def check_shape(x: Tensor, source: Action, channels: int) -> None:
    """Raise ``InputError`` unless the input's last two axes are the entries and the channels."""
    if x.shape[-2:] != (source.size, channels):
        raise InputError(
            f"The input must have shape (..., {source.size}, {channels}), got {tuple(x.shape)}. "
            "The entries lie along one axis, and the channels come last. For sets of other sizes, "
            "pass a mask."
        )
