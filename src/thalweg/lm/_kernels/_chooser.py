"""Replacing a model's own code with a faster kernel, if a check shows that the two agree."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._torch import is_sharded
from thalweg.lm._kernels._cpu import rms_norm, rotary
from thalweg.lm._kernels._gpu import has_liger, liger_for
from thalweg.lm._passes import patched

_ROTARY = "apply_rotary_pos_emb"
# For each norm, what it adds to its weight; None if the kernel does not reproduce it.
_OFFSETS: "weakref.WeakKeyDictionary[nn.Module, float | None]" = weakref.WeakKeyDictionary()
_GATED: "weakref.WeakKeyDictionary[nn.Module, bool]" = weakref.WeakKeyDictionary()
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# For each rotary function and head size: whether the second half of its angles repeats the first.
_REPEATS: dict[tuple[Callable[..., Any], int], bool] = {}


@contextlib.contextmanager
def fast_kernels(root: nn.Module) -> Iterator[None]:
    """Use the fast kernels in ``root``'s modules. Each call chooses by its tensors' device."""
    with contextlib.ExitStack() as stack:
        sources = set()
        for module in root.modules():
            sources.add(type(module).__module__)
            if (offset := _offset_of(module)) is not None:
                forward = functools.partial(_norm, module, module.forward, offset)
                stack.enter_context(patched(module, "forward", forward))
            elif has_liger() and _is_swiglu(module):
                forward = functools.partial(_gate, module, module.forward)
                stack.enter_context(patched(module, "forward", forward))
        for source in (sys.modules[n] for n in sources if n.startswith("transformers.models.")):
            own = getattr(source, _ROTARY, None)
            # A partial is this function's own patch, from a pass that is still running.
            if own is not None and not isinstance(own, functools.partial) and _is_rotary(own):
                stack.enter_context(patched(source, _ROTARY, functools.partial(_rotate, own)))
        yield


def _on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.is_autocast_enabled("cpu")


def _eps(module: nn.Module) -> Any:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def _offset_of(module: Any) -> float | None:
    if not type(module).__name__.endswith("RMSNorm") or "forward" in vars(module):
        return None
    weight: Any = getattr(module, "weight", None)
    # A sharded weight is gathered before the norm runs.
    plain = type(weight) is nn.Parameter or is_sharded(weight)
    if not plain or weight.ndim != 1 or not isinstance(_eps(module), float):
        return None
    if module not in _OFFSETS:
        # Rows of very different sizes, so that epsilon shows. The weight is not the module's own,
        # which may be all ones or all zeros.
        x = _numbers(3, len(weight)) * torch.tensor([[1e-4], [1e-2], [10.0]])
        other, found = _numbers(len(weight)), None
        with contextlib.suppress(RuntimeError, TypeError, ValueError), torch.no_grad():
            with patched(module, "weight", other), torch.autocast("cpu", enabled=False):
                theirs = module.forward(x)
            alike = (n for n in (0.0, 1.0) if _agree(rms_norm(x, other, _eps(module), n), theirs))
            found = next(alike, None)
        _OFFSETS[module] = found
    return _OFFSETS[module]


def _norm(module: Any, own: Callable[..., Any], offset: float, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or args[0].shape[-1] != len(module.weight) or not args[0].numel():
        return own(*args, **kwargs)
    if _on_cpu(args[0]):
        return rms_norm(args[0], module.weight, _eps(module), offset)
    if liger := liger_for(args[0], module.weight):
        return liger.rms_norm(args[0], module.weight, _eps(module), offset)
    return own(*args)


def _is_swiglu(module: nn.Module) -> bool:
    """Whether a module is ``down_proj(silu(gate_proj(x)) * up_proj(x))``, and nothing more."""
    if "forward" in vars(module) or dict(module.named_children()).keys() != {
        *_PROJECTIONS,
        "act_fn",
    }:
        return False
    if module not in _GATED:
        # Large enough that a clamp would show.
        x, found = _numbers(2, 3, 16) * 20, False
        stand_ins = (torch.clone, torch.neg, lambda hidden: 2 * hidden)
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(RuntimeError, TypeError, AttributeError))
            for name, stand_in in zip(_PROJECTIONS, stand_ins, strict=True):
                stack.enter_context(patched(module, name, stand_in))
            found = _agree(-2 * x * nn.functional.silu(x), module.forward(x))
        _GATED[module] = found
    return _GATED[module]


def _gate(module: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or not liger_for(args[0]):
        return own(*args, **kwargs)
    gate, up = module.gate_proj(args[0]), module.up_proj(args[0])
    liger = liger_for(gate, up)
    return module.down_proj(liger.swiglu(gate, up) if liger else module.act_fn(gate) * up)


@functools.cache
def _is_rotary(own: Callable[..., Any]) -> bool:
    query, key = _numbers(2, 2, 4, 3, 8)
    cos, sin = _numbers(2, 2, 3, 8)
    try:
        theirs = own(query, key, cos, sin)
    except (RuntimeError, TypeError, ValueError, LookupError):
        return False
    ours = rotary(query, key, cos, sin)
    return isinstance(theirs, tuple) and len(theirs) == 2 and all(map(_agree, ours, theirs))


def _rotate(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Use the rotary kernel for calls like the one that was checked, and ``own`` for the rest."""
    plain = not kwargs and len(args) == 4 and all(isinstance(part, Tensor) for part in args)
    if plain and [part.ndim for part in args] == [4, 4, 3, 3]:
        alike = len({(part.shape[-1], part.dtype, part.device) for part in args}) == 1
        if alike and not (args[2].requires_grad or args[3].requires_grad):
            if _on_cpu(args[0]):
                return rotary(*args)
            if (liger := liger_for(*args)) and _suits_liger(own, *args):
                return liger.rotary(*args)
    return own(*args, **kwargs)


def _suits_liger(own: Callable[..., Any], query: Tensor, key: Tensor, *angles: Tensor) -> bool:
    """Whether there is an angle for each position, and the halves were seen to repeat."""
    rows, length, width = angles[0].shape
    fits = query.shape[::2] == key.shape[::2] and rows in (1, len(query))
    if not fits or length != query.shape[2] or length == 1:
        return False
    if (own, width) not in _REPEATS:
        _REPEATS[own, width] = all(torch.equal(*part.chunk(2, -1)) for part in angles)
    return _REPEATS[own, width]


def _numbers(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _agree(ours: Tensor, theirs: Any) -> bool:
    alike = isinstance(theirs, Tensor) and ours.shape == theirs.shape
    return alike and torch.allclose(ours, theirs.to(ours.dtype), rtol=1e-4, atol=1e-6)
