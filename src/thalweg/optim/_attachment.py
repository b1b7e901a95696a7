"""The hooks that apply an embedding table's deferred weight decay before its rows are read."""

import copy
import warnings
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._torch import PRE_HOOK_DICTS, disable_compiler, is_replica
from thalweg.optim._table import Table

_STOCK_LOOKUPS = (nn.Embedding.forward, nn.EmbeddingBag.forward)


def attach_tables(model: nn.Module, tables: Mapping[Tensor, Table]) -> None:
    """Hook each of ``tables`` that the model reads only through standard sparse lookups."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"attach needs the model, an nn.Module, got {type(model).__name__}.")
    owners: dict[Tensor, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter in tables:
                owners[parameter].append(module)
    deferred = {p: found for p, found in owners.items() if all(_looks_up(m, p) for m in found)}
    if not deferred:
        warnings.warn(
            "attach found no table to defer, so each step decays all rows. It needs an "
            "nn.Embedding or nn.EmbeddingBag that this optimizer trains, with sparse=True, the "
            "standard forward, and a weight that no other kind of layer shares.",
            stacklevel=3,
        )
    for weight, modules in deferred.items():
        for module in modules:
            earlier = vars(module).get("__getstate__")
            if isinstance(earlier, _Attachment):
                if earlier.table is tables[weight]:
                    continue
                _release(earlier.table)
            tables[weight].hooks.append(_Attachment(module, tables[weight]).remove)


def release_tables(tables: Mapping[Tensor, Table]) -> None:
    """Flush the tables, and unhook their modules."""
    for table in tables.values():
        _release(table)


def _release(table: Table) -> None:
    table.flush()
    while table.hooks:
        table.hooks.pop()()


def _looks_up(module: nn.Module, weight: Tensor) -> bool:
    # A custom forward may shift or hash the IDs, and so read other rows than the hook sees.
    stock = getattr(module.forward, "__func__", None) in _STOCK_LOOKUPS
    return stock and bool(module.sparse) and module.weight is weight


class _Attachment:
    """The hooks of one module. It also serves as the module's ``__getstate__``.

    That is the only method that runs before the weight is copied or pickled, and it lets the copy
    leave out the hooks.
    """

    def __init__(self, module: nn.Module, table: Table) -> None:
        self.table, self._module = table, weakref.ref(module)
        self._handles = [
            module.register_forward_pre_hook(self._before_lookup, with_kwargs=True),
            module.register_state_dict_pre_hook(self._flush),
            module.register_load_state_dict_pre_hook(self._flush),
        ]
        vars(module)["__getstate__"] = self

    # This stays outside torch.compile, which would recompile for every step number.
    @disable_compiler
    def _before_lookup(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        ids = args[0] if args else (kwargs or {}).get("input")
        if not self.table.owes or not isinstance(ids, Tensor):
            return
        if torch.jit.is_tracing() or torch.compiler.is_compiling() or is_replica(module):
            raise RuntimeError(
                "This table has deferred decay, which a trace, an export or a DataParallel replica "
                "would miss: call the optimizer's flush() first."
            )
        self.table.catch_up(ids.values() if ids.is_nested else ids)
        self.table.announced = ids

    def _flush(self, *_: Any, **__: Any) -> None:
        self.table.flush()

    def __call__(self) -> dict[str, Any]:
        self.table.flush()
        module: Any = self._module()
        kind: Any = type(module)
        state = dict(kind.__getstate__(module))
        del state["__getstate__"]
        for name in PRE_HOOK_DICTS:
            state[name] = hooks = copy.copy(state[name])
            for handle in self._handles:
                hooks.pop(handle.id, None)
        return state

    def remove(self) -> None:
        """Remove the hooks, and leave the module as it was."""
        for handle in self._handles:
            handle.remove()
        if (module := self._module()) is not None:
            del vars(module)["__getstate__"]
