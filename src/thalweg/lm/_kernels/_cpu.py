"""RMSNorm and rotary embeddings for a CPU, where their cost is the number of memory passes."""

from typing import Any

import torch
from torch import Tensor


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=weight.dtype)
        scale = norm.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        x, grad = (part.to(weight.dtype).contiguous() for part in (x, grad))
        # LayerNorm's fused kernel with a mean of 0 gives the gradient, except for the mean's term.
        for_x, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            *(grad, x, weight.shape, torch.zeros_like(scale), scale.contiguous(), weight, None),
            [*ctx.needs_input_grad[:2], False],
        )
        if for_x is not None:
            for_x += (grad @ weight)[..., None].mul_(scale).div_(len(weight))
        return for_x, for_weight, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Return ``x / sqrt(mean(x^2) + eps) * (offset + weight)``, computed in float32 or wider."""
    weight = weight.to(torch.promote_types(x.dtype, torch.float32))
    return _RMSNorm.apply(x, weight + offset if offset else weight, eps)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _mix(x, cos, first, second, -1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _mix(grad, cos, second, first, 1), None, None


def _mix(x: Tensor, cos: Tensor, to_first: Tensor, to_second: Tensor, sign: int) -> Tensor:
    out = x * cos
    (first, second), (out_first, out_second) = x.chunk(2, -1), out.chunk(2, -1)
    out_first.addcmul_(second, to_first, value=sign)
    out_second.addcmul_(first, to_second, value=-sign)
    return out


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate ``(batch, heads, length, dim)`` by ``(batch, length, dim)``, pairing the halves."""
    cos, sin = cos[:, None], sin[:, None]
    return _Rotary.apply(query, cos, sin), _Rotary.apply(key, cos, sin)
