"""The class of an embedding weight with pending weight decay, which is applied on any read."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from thalweg._torch import plain_tensors, tree_leaves

# These properties expose a tensor's values, and these methods do not.
_SHOW_VALUES = {"data", "T", "mT", "H", "mH", "real"}
_BLIND = {"numel", "nelement", "size", "dim", "stride", "element_size", "is_floating_point"}
_BLIND |= {"__len__", "is_complex", "is_contiguous", "requires_grad_", "register_hook"}
_LOOKUPS = (F.embedding, F.embedding_bag)


class LazyTable(Protocol):
    """A table with pending decay. ``announced`` holds the ids whose rows it has just updated."""

    announced: Tensor | None

    def flush(self) -> None:
        """Apply all pending decay."""


# The keys are the weights' ids. An attribute on the tensor itself would be saved with it.
_TABLES: "weakref.WeakValueDictionary[int, LazyTable]" = weakref.WeakValueDictionary()


class LazyDecayParameter(nn.Parameter):
    """A parameter that is flushed before any function reads it, except an announced lookup."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_compiling() and _reads(func, args):
            for value in tree_leaves((args, kwargs)):
                _flush(value)
        with plain_tensors():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _flush(self)
        return copy.deepcopy(self, memo)


def mark(weight: Tensor, table: LazyTable) -> None:
    """Make a plain parameter apply its pending decay when it is read."""
    if type(weight) is nn.Parameter:
        _TABLES[id(weight)], weight.__class__ = table, LazyDecayParameter


def unmark(weight: Tensor) -> None:
    """Turn the weight back into a plain parameter."""
    if type(weight) is LazyDecayParameter:
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
        _TABLES.pop(id(weight), None)


def _flush(value: Any) -> None:
    if type(value) is LazyDecayParameter:
        if (table := _TABLES.get(id(value))) is not None:
            table.flush()
        unmark(value)


def _reads(func: Any, args: Any) -> bool:
    if func in _LOOKUPS and (table := _TABLES.get(id(args[1]))) is not None:
        announced, table.announced = table.announced, None
        return announced is not args[0]
    if (name := getattr(func, "__name__", "")) in ("__get__", "__set__", "__delete__"):
        return func.__self__.__name__ in _SHOW_VALUES
    return name not in _BLIND
