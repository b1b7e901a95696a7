"""The dense kernel of a layer, for many orbits, as on a game board: expand the full matrix.

The matrix is made a strip at a time, and again for the backward pass. A strip stays in the cache,
where fresh memory for the whole matrix would cost half as much again as the products.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from thalweg.equivariant._indexed import Indexed
from thalweg.equivariant._table import Table

# The number of elements in a strip. An accelerator is faster with a few large calls.
_STRIP_ON_CPU, _STRIP = 2**18, 2**26


def product_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Return the dtype that ``nn.Linear`` would give, under autocast too, or fail as it would."""
    return (x.detach()[:1, 0] @ weight.detach()[0]).dtype


def _strips(x: Tensor, blocks: Tensor, pairs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield runs of the source's entries: their inputs, channel by channel, and their orbits."""
    row = len(blocks) * pairs.shape[1] * blocks.shape[2]
    step = max(1, (_STRIP_ON_CPU if x.is_cpu else _STRIP) // row)
    for inputs, orbits in zip(x.split(step, dim=1), pairs.split(step), strict=True):
        yield inputs.transpose(1, 2).reshape(len(x), len(blocks) * len(orbits)), orbits.ravel()


class _Product(torch.autograd.Function):
    """Multiplies (batch, source, in) by blocks (in, orbits, out), placed by a table of pairs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, blocks: Tensor, pairs: Tensor) -> Tensor:
        out = None
        for inputs, orbits in _strips(x, blocks, pairs):
            # With the input's channels outermost, the gathered blocks already are the matrix.
            part = inputs @ blocks.index_select(1, orbits).view(inputs.shape[1], -1)
            # Accumulate in float32 or wider, since a 16-bit sum of many strips would round each
            # away.
            wide = torch.promote_types(part.dtype, torch.float32)
            out = part.to(wide) if out is None else out.add_(part)
        return out.to(x.dtype)  # type: ignore[union-attr]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        x, blocks, pairs = ctx.saved_tensors
        (ins, _, outs), to_x, to_blocks, slope = blocks.shape, [], None, slope.contiguous()
        for inputs, orbits in _strips(x, blocks, pairs):
            if ctx.needs_input_grad[0]:
                part = slope @ blocks.index_select(1, orbits).view(inputs.shape[1], -1).T
                to_x.append(part.view(len(x), ins, inputs.shape[1] // ins).transpose(1, 2))
            if ctx.needs_input_grad[1]:
                part = (inputs.T @ slope).view(ins, -1, outs)
                part = part.to(torch.promote_types(part.dtype, torch.float32))
                to_blocks = part.new_zeros(blocks.shape) if to_blocks is None else to_blocks
                to_blocks.index_add_(1, orbits, part)
        whole = torch.cat(to_x, dim=1) if len(to_x) > 1 else next(iter(to_x), None)
        return whole, to_blocks, None

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor, of_blocks: Tensor, _: None) -> Tensor:
        x, blocks, pairs = ctx.saved_tensors
        return _Product.apply(of_x, blocks, pairs) + _Product.apply(x, of_blocks, pairs)


def mean_weights(weight: Tensor, sizes: Tensor) -> Tensor:
    """Return each orbit's weight per input, in float32 or wider, as float16 can underflow."""
    return weight.to(torch.promote_types(weight.dtype, torch.float32)) / sizes[:, None, None]


def block_product(x: Tensor, blocks: Tensor, pairs: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply by blocks (kinds, in, out), which ``pairs`` (inputs, outputs) places."""
    out = _Product.apply(x.to(dtype), blocks.to(dtype).transpose(0, 1).contiguous(), pairs)
    return out.unflatten(1, (pairs.shape[1], blocks.shape[2]))


class DenseMixer(Indexed):
    """Does the products of an ``nn.Linear`` of the layer's size, without storing its matrix."""

    pairs: Tensor
    rows: Tensor
    sizes: Tensor

    def __init__(self, table: Table) -> None:
        super().__init__()
        self.keep(pairs=table.pairs.T.copy(), rows=table.rows, sizes=table.sizes)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Map (batch, source.size, in) to (batch, target.size, out)."""
        dtype = product_dtype(x, weight)
        out = block_product(x, mean_weights(weight, self.sizes), self.pairs, dtype)
        return out if bias is None else out + bias.to(dtype)[self.rows]
