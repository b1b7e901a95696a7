"""A linear layer and a convolution whose backward passes work in low rank.

``P`` is the basis of the input, and ``Q`` is the basis of the output's gradient. None means exact.
``kept`` is what the backward pass has of the input: ``P x``, all of ``x``, or None if the weight is
frozen.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional, grad

from thalweg._torch import attach_grad, placeholder
from thalweg.errors import InputError
from thalweg.lowrank._side import Basis


class Recipe(NamedTuple):
    """The bases of one call, and an optional callback that observes the output's gradient."""

    p: Basis | None
    q: Basis | None
    observe: Callable[[Tensor], None] | None


def project(values: Tensor, basis: Basis) -> Tensor:
    """Return ``(batch, tokens, channels)`` with one of the two axes cut down to the rank."""
    return _on_tokens(basis.rows, values) if basis.tokens else values @ basis.rows.T


def _on_tokens(matrix: Tensor, values: Tensor) -> Tensor:
    # matmul would fold the batch in by a transposed copy of the large operand.
    return torch.bmm(matrix.expand(len(values), -1, -1), values)


def on_channels(matrix: Tensor, images: Tensor) -> Tensor:
    """Return ``(batch, channels, height, width)`` with its channels mixed by a matrix."""
    return _on_tokens(matrix, images.flatten(2)).unflatten(2, images.shape[2:])


def low_rank_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, kept: Tensor | None, recipe: Recipe
) -> Tensor:
    """Map ``(batch, tokens, inputs)`` exactly to ``(batch * tokens, outputs)``."""
    place = _LinearBackward.apply(x, weight, bias, kept, recipe)
    offset = None if bias is None else bias.detach()
    return attach_grad(place, functional.linear(x.detach().flatten(0, 1), weight.detach(), offset))


class _LinearBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kept: Tensor | None,
        recipe: Recipe,
    ) -> Tensor:
        ctx.save_for_backward(kept, weight)
        ctx.recipe, ctx.shape = recipe, x.shape
        return placeholder(x, x.shape[0] * x.shape[1], len(weight))

    @staticmethod
    def backward(ctx: Any, flat: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients for the input, the weight and, exactly, the bias."""
        _refuse_second_order()
        (kept, weight), (p, q, observe) = ctx.saved_tensors, ctx.recipe
        g = flat.reshape(*ctx.shape[:2], flat.shape[1])
        if observe is not None:
            observe(g)
        by_p, by_q, summed = _token_products(g, p, q, with_sum=ctx.needs_input_grad[2])
        for_x = for_weight = None
        if ctx.needs_input_grad[0]:
            matrix = weight.to(g.dtype)
            if q is None:
                for_x = g @ matrix
            elif by_q is not None:
                for_x = _on_tokens(
                    q.rows.T, (by_q.flatten(0, 1) @ matrix).unflatten(0, by_q.shape[:2])
                )
            else:
                for_x = (g @ q.rows.T) @ (q.rows @ matrix)
        if ctx.needs_input_grad[1]:
            left, right = (g if by_p is None else by_p).flatten(0, 1), kept.flatten(0, 1)
            if p is not None and not p.tokens:
                left, right = right.T @ left, p.rows
            # In the weight's own layout, or autograd would copy it there.
            for_weight = left.T @ right if weight.is_contiguous() else (right.T @ left).T
        return for_x, for_weight, summed, None, None


def _refuse_second_order() -> None:
    # Inside a backward pass, gradients are on only under create_graph.
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise InputError(
            "INSTANT cannot run a backward pass with create_graph=True: a penalty or a residual "
            "made from its approximate gradient would be wrong. Compute that term with the model "
            "in eval mode, where it is exact, or exclude the layers."
        )


def _token_products(
    g: Tensor, p: Basis | None, q: Basis | None, *, with_sum: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return ``P g`` and ``Q g`` where they are on tokens, and g's sum, from one read of g."""
    wanted = [basis.rows if basis is not None and basis.tokens else None for basis in (p, q)]
    if wanted[0] is None and wanted[1] is None:
        return None, None, g.sum((0, 1)) if with_sum else None
    wanted.append(g.new_ones(1, g.shape[1]) if with_sum else None)
    given = [rows for rows in wanted if rows is not None]
    parts = list(_on_tokens(torch.cat(given), g).split([len(rows) for rows in given], dim=1))
    by_p, by_q, sums = [None if rows is None else parts.pop(0) for rows in wanted]
    return by_p, by_q, None if sums is None else sums.sum((0, 1))


class LowRankConv(torch.autograd.Function):
    """A convolution whose bases are on the channels. ``geometry``: stride, padding, dilation."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        kept: Tensor | None,
        recipe: Recipe,
        geometry: tuple[Any, Any, Any],
    ) -> Tensor:
        """Return the exact convolution."""
        ctx.save_for_backward(kept, weight)
        ctx.recipe, ctx.shape, ctx.geometry = recipe, x.shape, geometry
        return functional.conv2d(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients for the input, the kernel and, exactly, the bias."""
        _refuse_second_order()
        (kept, weight), (p, q, observe) = ctx.saved_tensors, ctx.recipe
        if observe is not None:
            observe(g.flatten(2).mT)
        for_x = for_weight = None
        if ctx.needs_input_grad[0]:
            kernel = (
                weight if q is None else (q.rows @ weight.flatten(1)).unflatten(1, weight.shape[1:])
            )
            narrow = g if q is None else on_channels(q.rows, g)
            for_x = grad.conv2d_input(ctx.shape, kernel, narrow, *ctx.geometry)
        if ctx.needs_input_grad[1]:
            shape = (len(weight), kept.shape[1], *weight.shape[2:])
            for_weight = grad.conv2d_weight(kept, shape, g, *ctx.geometry)
            for_weight = for_weight if p is None else on_channels(p.rows.T, for_weight)
        return (
            for_x,
            for_weight,
            g.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None,
            None,
            None,
            None,
        )
