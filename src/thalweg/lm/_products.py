"""Matrix products on a CPU: float32 arithmetic on bf16 or fp16 weights, by MKL or oneDNN."""

import contextlib
import functools
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from thalweg._torch import attach_grad, cpu_has_bf16_products, onednn_linear, placeholder

HALF_TYPES = (torch.bfloat16, torch.float16)
# This many elements of a bf16 or fp16 matrix are upcast at once, or this many rows if that is more.
_UPCAST_ELEMENTS, _UPCAST_ROWS = 2**20, 512
# Below this many multiplications, oneDNN's set-up costs more than it gains.
_ONEDNN_LEAST = 2**24
# Operations that do not promote mixed types by themselves.
_STRICT = frozenset(
    {
        *(functional.linear, functional.layer_norm, functional.rms_norm, functional.group_norm),
        *(functional.conv1d, torch.addmm, torch.baddbmm, torch.bmm, torch.mm, torch.matmul),
        *(torch.einsum, Tensor.matmul, Tensor.__matmul__),
    }
)


@functools.cache
def prefers_onednn() -> bool:
    """Whether float32 products should go to oneDNN rather than to torch's default, MKL.

    MKL does not use AVX-512 on AMD processors; on those without it, MKL is as fast or faster. The
    choice goes by the processor and not by a timing, because the two round differently and a
    resumed run must repeat itself.
    """
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    try:
        with Path("/proc/cpuinfo").open() as file:
            description = file.read(512)
    except OSError:
        description = platform.processor()
    return "AuthenticAMD" in description


if prefers_onednn() or cpu_has_bf16_products():
    # oneDNN caches the kernels of 1,024 shapes, at almost a megabyte each, and every new sequence
    # length adds a dozen shapes. These variables are the only control, and are read at its first
    # use.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right.T`` in ``left``'s dtype, for matrices that autograd does not track."""
    if right.dtype != left.dtype:
        rows = max(_UPCAST_ROWS, _UPCAST_ELEMENTS // max(1, right.shape[1]))
        if len(right) <= rows:
            return product(left, right.to(left.dtype))
        out = left.new_empty(len(left), len(right))
        buffer = torch.empty_like(right[:rows], dtype=left.dtype)
        for part, columns in zip(right.split(rows), out.split(rows, dim=1), strict=True):
            columns.copy_(product(left, buffer[: len(part)].copy_(part)))
        return out
    if _suits_onednn(left, len(right)) and (right.is_contiguous() or right.T.is_contiguous()):
        return onednn_linear(left, right)
    return left @ right.T


def add_product_(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Add :func:`product` to ``out``, with no temporary matrix if the library allows."""
    if out.dtype == left.dtype == right.dtype and not _suits_onednn(left, len(right)):
        out.addmm_(left, right.T)
    else:
        out += product(left, right)


def _suits_onednn(left: Tensor, outputs: int) -> bool:
    return (
        left.is_cpu
        and left.dtype == torch.float32
        and left.numel() * outputs >= _ONEDNN_LEAST
        and bool(torch.backends.mkldnn.enabled)
        and prefers_onednn()
    )


class _LinearBackward(torch.autograd.Function):
    """A linear layer's backward pass. It saves the weight as stored, not a float32 copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return placeholder(inputs, len(inputs), len(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        grad = grad.contiguous()
        for_inputs = product(grad, weight.T) if ctx.needs_input_grad[0] else None
        if inputs is None:
            return for_inputs, None
        # In the weight's own layout, or autograd would copy it there.
        if weight.is_contiguous():
            return for_inputs, product(grad.T, inputs.T).to(weight.dtype)
        return for_inputs, product(inputs.T, grad.T).to(weight.dtype).T


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    flat = _upcast(inputs).reshape(-1, inputs.shape[-1])
    out = attach_grad(_LinearBackward.apply(flat, weight), product(flat.detach(), weight.detach()))
    if bias is not None:
        out += bias
    return out.reshape(*inputs.shape[:-1], len(weight))


def _takes_over(inputs: Tensor, weight: Tensor) -> bool:
    # Tensor subclasses (quantised or sharded weights) bring their own products.
    plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.is_cpu and weight.ndim == 2
    return plain and (weight.dtype in HALF_TYPES or _suits_onednn(inputs, len(weight)))


def _upcast(value: Any) -> Any:
    half = isinstance(value, Tensor) and value.dtype in HALF_TYPES and value.is_cpu
    return value.float() if half else value


class _Float32Compute(TorchFunctionMode):
    """Reroutes the calls that read weights, so that no module has to be replaced."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding:
            return _upcast(func(*args, **kwargs))
        if func not in _STRICT or torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        if func is functional.linear and not kwargs and _takes_over(args[0], args[1]):
            return _linear(*args)
        # GPT-2 and similar models store their matrices transposed, and call addmm.
        if func is torch.addmm and not kwargs and _takes_over(args[1], args[2].T):
            return _linear(args[1], args[2].T, args[0])
        return func(*map(_upcast, args), **{key: _upcast(value) for key, value in kwargs.items()})


def float32_compute(model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a model on a CPU computes in float32, whatever its dtype.

    Weights stay stored in bfloat16 or float16, and are upcast one matrix at a time, because many
    CPUs have no fast matrix product in those dtypes. :func:`causal_lm_loss` does this
    automatically. Use it for other calls, such as ``generate``. It does nothing on other devices or
    under autocast.

    Example:
        >>> layer = torch.nn.Linear(4, 2, dtype=torch.bfloat16)
        >>> with float32_compute(layer):
        ...     layer(torch.ones(1, 4)).dtype
        torch.float32
    """
    first = next(model.parameters(), None)
    if first is None or not first.is_cpu or torch.is_autocast_enabled("cpu"):
        return contextlib.nullcontext()
    return _Float32Compute()
