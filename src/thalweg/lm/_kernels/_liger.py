"""RMSNorm, rotary embeddings and SwiGLU on a GPU, by Liger's Triton kernels.

Liger overwrites its inputs without telling autograd. So it gets copies of any tensor that the model
or a second backward pass could still need.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

from typing import Any

import torch
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import rope_backward, rope_forward
from liger_kernel.ops.swiglu import swiglu_backward, swiglu_forward
from torch import Tensor

from thalweg._torch import keeps_graph


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Return ``x / sqrt(mean(x^2) + eps) * (offset + weight)``, computed in float32."""
    with torch.cuda.device_of(x):
        return LigerRMSNormFunction.apply(x, weight, eps, offset, "gemma", False)


def _copy(heads: Tensor) -> Tensor:
    """Return a copy in the layout that Liger rotates in place."""
    return heads.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        query, key, *angles = rope_forward(_copy(query), _copy(key), cos, sin)
        ctx.save_for_backward(*angles)
        return query, key

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, query: Tensor, key: Tensor) -> Any:
        return *rope_backward(_copy(query), _copy(key), *ctx.saved_tensors), None, None


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate ``(batch, heads, length, dim)`` by ``(batch, length, dim)``, pairing the halves.

    Only the first half of ``cos`` and ``sin`` is read, so the second must repeat it.
    """
    with torch.cuda.device_of(query):
        return _Rotary.apply(query, key, cos, sin)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        return swiglu_forward(gate, up)[2]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = [part.clone() if keeps_graph() else part for part in ctx.saved_tensors]
        return swiglu_backward(*saved, grad.contiguous())


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return ``silu(gate) * up``. The backward pass overwrites both with their gradients."""
    with torch.cuda.device_of(gate):
        return _SwiGLU.apply(gate, up)
