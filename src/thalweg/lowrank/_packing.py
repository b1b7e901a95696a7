"""Activation compression: storing the tensors that autograd saves for backward as int8."""

import contextlib
import contextvars
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from thalweg._torch import base_of, version_of

_SMALLEST, _LEVELS, _MASKED = 65_536, 127, -50.0
# Their outputs are exponentiated, so an error on the scale of the row's largest would ruin them.
_FRAGILE = "LogSoftmaxBackward"

# While a pass is measured, this holds each storage's size in bytes, and whether packing is on.
_METER: contextvars.ContextVar[tuple[dict[Any, int], bool] | None]
_METER = contextvars.ContextVar("meter", default=None)


@dataclass(eq=False)
class _Saved:
    """A tensor as it was, or as int8 with a scale for each row of its last axis."""

    values: Tensor
    scales: Tensor | None
    dtype: torch.dtype
    version: int

    def unpack(self) -> Tensor:
        if self.scales is not None:
            return (self.values * self.scales).to(self.dtype)
        # Under hooks autograd no longer makes this check itself.
        if version_of(self.values) != self.version:
            raise RuntimeError(
                "A tensor that the backward pass needs was modified by an inplace operation."
            )
        return self.values


@contextlib.contextmanager
def pack_saved(model: nn.Module) -> Iterator[None]:
    """Store the activations saved for backward in this context as int8, with a scale per row.

    The forward pass is exact, and the backward pass may run outside the context. The model's
    parameters and buffers, tensors under 65,536 elements, masks and log-softmax outputs are not
    compressed. Use it in eager mode, since a compiled graph unpacks everything at once.

    Example:
        >>> model = nn.Sequential(nn.Linear(256, 256), nn.GELU())
        >>> with pack_saved(model):
        ...     loss = model(torch.ones(256, 256)).sum()
        >>> loss.backward()
    """
    meter = _METER.get()
    with _hooks(model, _packed if meter is None or meter[1] else _kept):
        yield


@contextlib.contextmanager
def metered(model: nn.Module, *, packs: bool) -> Iterator[dict[Any, int]]:
    """Yield the bytes of each storage that is saved. ``packs`` lets :func:`pack_saved` work."""
    sizes: dict[Any, int] = {}
    token = _METER.set((sizes, packs))
    try:
        with _hooks(model, _kept):
            yield sizes
    finally:
        _METER.reset(token)


def _hooks(model: nn.Module, save: Callable[[Tensor], _Saved]) -> saved_tensors_hooks:
    own = {_storage(t) for t in itertools.chain(model.parameters(), model.buffers()) if _plain(t)}
    meter, known = _METER.get(), weakref.WeakValueDictionary[Any, _Saved]()

    def pack(tensor: Tensor) -> _Saved:
        if not _plain(tensor) or (storage := _storage(tensor)) in own:
            return _kept(tensor)
        # One tensor is often saved by several operations, and must be packed once.
        place = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if (saved := known.get(key := (storage, place, version_of(tensor)))) is None:
            known[key] = saved = save(tensor)
        if meter is not None:
            parts = (part for part in (saved.values, saved.scales) if part is not None)
            meter[0].update({_storage(part): part.untyped_storage().nbytes() for part in parts})
        return saved

    return saved_tensors_hooks(pack, _Saved.unpack)


def _plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _storage(tensor: Tensor) -> StorageWeakRef:
    # Unlike an address, this is not handed to another tensor once the storage is freed.
    return StorageWeakRef(tensor.untyped_storage())


def _kept(tensor: Tensor) -> _Saved:
    return _Saved(tensor.detach(), None, tensor.dtype, version_of(tensor))


def _packed(tensor: Tensor) -> _Saved:
    if not _suits(tensor):
        return _kept(tensor)
    values = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
    largest = torch.maximum(values.amax(-1, keepdim=True), -values.amin(-1, keepdim=True))
    # A row that is not finite gets a scale that is not finite, and so still shows in the gradient.
    scales = (largest / _LEVELS).clamp_(min=torch.finfo(values.dtype).tiny)
    return _Saved((values / scales).round_().to(torch.int8), scales, tensor.dtype, 0)


def _suits(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() < _SMALLEST:
        return False
    # An expanded tensor, or one with short rows, would take more room packed.
    held = min(tensor.nbytes, tensor.untyped_storage().nbytes())
    if tensor.numel() * (1 + 4 / tensor.shape[-1]) >= held:
        return False
    if not tensor.requires_grad:
        low, high = torch.stack(tensor.aminmax()).tolist()
        return low > _MASKED and high > 0
    node = base_of(tensor).grad_fn
    if node is None or node.name().startswith(_FRAGILE):
        return node is None
    # This detects autocast's copy of a parameter, which stays exact.
    source = node.next_functions[0][0] if node.name() == "ToCopyBackward0" else None
    return not isinstance(getattr(source, "variable", None), nn.Parameter)
