"""Choosing Liger's kernels, if they match the CPU kernels' results on this device."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thalweg._torch import KERNEL_DEVICES, agrees, close, sample
from thalweg.lm._kernels import _cpu


@functools.cache
def has_liger() -> bool:
    """Whether Liger and Triton are installed."""
    return all(importlib.util.find_spec(name) for name in ("liger_kernel", "triton"))


def liger_for(*tensors: Tensor) -> Any:
    """Return the module of Liger's kernels if it supports these tensors, and else None."""
    first = tensors[0]
    if first.device.type not in KERNEL_DEVICES or not has_liger() or not first.numel():
        return None
    if any((type(t), t.dtype) not in _plain_kinds(first.dtype) for t in tensors):
        return None
    if first.dtype == torch.float64 or torch.is_autocast_enabled(first.device.type):
        return None
    return _checked(first.device, first.dtype)


def _plain_kinds(dtype: torch.dtype) -> tuple[tuple[type, torch.dtype], ...]:
    return (Tensor, dtype), (torch.nn.Parameter, dtype)


@functools.cache
def _checked(device: torch.device, dtype: torch.dtype) -> Any:
    like = torch.empty(0, device=device, dtype=dtype)
    return _import() if agrees("Liger", device, lambda: _same(_import(), like)) else None


def _import() -> Any:
    from thalweg.lm._kernels import _liger

    return _liger


def _same(liger: Any, like: Tensor) -> bool:
    def results(kernel: Callable[..., Any], inputs: list[Tensor], rest: Any) -> list[Tensor]:
        inputs = [part.clone().requires_grad_() for part in inputs]
        outputs = kernel(*inputs, *rest)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        upstream = [sample(*out.shape, like=out).flip(-1) for out in outputs]
        return [part.cpu() for part in (*outputs, *torch.autograd.grad(outputs, inputs, upstream))]

    def same(name: str, plain: Callable[..., Any], inputs: list[Tensor], rest: list[Any]) -> bool:
        ours = results(getattr(liger, name), inputs, rest)
        wide = [p.cpu().float() if isinstance(p, Tensor) else p for p in (*inputs, *rest)]
        theirs = results(plain, wide[: len(inputs)], wide[len(inputs) :])
        tolerance = 2e-2 if like.itemsize < 4 else 1e-4
        return all(close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True))

    x, weight = sample(2, 5, 96, like=like), sample(96, like=like)
    query, key = (sample(2, 5, heads, 16, like=like).transpose(1, 2) for heads in (6, 2))
    angles = sample(2, 5, 8, like=like).repeat(1, 1, 2)
    return (
        same("rms_norm", _cpu.rms_norm, [x, weight], [0.1, 1.0])
        and same("rotary", _cpu.rotary, [query, key], [angles.cos(), angles.sin()])
        and same("swiglu", lambda a, b: torch.nn.functional.silu(a) * b, [x, x.flip(1)], [])
    )
