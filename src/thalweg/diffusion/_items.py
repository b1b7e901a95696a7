"""Reading and replacing the perturbed field of an item or batch: a tensor, tuple or dict."""

import copy
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from thalweg.errors import InputError

Key = Hashable | None


def sample_of(item: Any, key: Key) -> Tensor:
    """Return the field that ``key`` names, which must be a floating-point tensor."""
    place = _place(item, key)
    sample = item if place is None else item[place]
    if not isinstance(sample, Tensor) or not sample.is_floating_point():
        got = sample.dtype if isinstance(sample, Tensor) else type(sample).__name__
        raise TypeError(
            f"The samples must be floating-point tensors, got {got}. Convert 8-bit pixels with "
            "x / 127.5 - 1, or name another field with key."
        )
    return sample


def with_sample(item: Any, key: Key, sample: Tensor) -> Any:
    """Return an item of the same kind that has ``sample`` in that field."""
    place = _place(item, key)
    return sample if place is None else _replaced(item, {place: sample})


def on_device(batch: Any, device: torch.device) -> Any:
    """Return a batch with all its tensors, at any depth, on ``device``."""
    if isinstance(batch, Mapping | tuple | list):
        fields = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
        return _replaced(batch, {place: on_device(value, device) for place, value in fields})
    return batch.to(device) if isinstance(batch, Tensor) else batch


def _place(item: Any, key: Key) -> Any:
    if isinstance(item, Mapping):
        if key is None or key not in item:
            raise InputError(f"key must be one of the fields {list(item)}, got {key!r}.")
        return key
    if not isinstance(item, tuple | list):
        if key is not None:
            raise InputError(f"key must be None for items that have no fields, got {key!r}.")
        return None
    names = getattr(item, "_fields", ())
    place = 0 if key is None else names.index(key) if key in names else key
    if not isinstance(place, int) or not -len(item) <= place < len(item):
        raise InputError(f"key must be a position among {len(item)} fields, got {key!r}.")
    return place


def _replaced(item: Any, changes: dict[Any, Any]) -> Any:
    fields: Any
    if isinstance(item, Mapping):
        fields = copy.copy(item) if isinstance(item, MutableMapping) else dict(item)
    else:
        fields = list(item)
    for place, value in changes.items():
        fields[place] = value
    return getattr(item, "_make", tuple)(fields) if isinstance(item, tuple) else fields
