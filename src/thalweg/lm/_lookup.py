"""Passing an embedding's gradient to its optimizer as only the rows that were looked up."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thalweg._torch import SparseRows, accumulates_gradients, is_sharded, sink_of
from thalweg.lm._passes import patched


@contextlib.contextmanager
def sparse_embeddings(model: nn.Module) -> Iterator[None]:
    """Avoid each embedding's dense gradient, if its optimizer accepts sparse rows."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, nn.Embedding) or module.scale_grad_by_freq:
                continue
            # FSDP2 averages what it finds in the .grad of its gathered copy, which must be dense.
            if sink_of(module.weight) is None or is_sharded(module.weight):
                continue
            if module.weight.is_cpu:
                stack.enter_context(patched(module, "sparse", True))
            else:
                # MPS has sparse tensors only in recent torch, and on CUDA making one forces a sync.
                forward = functools.partial(_look_up, module, module.forward)
                stack.enter_context(patched(module, "forward", forward))
        yield


def _look_up(module: nn.Embedding, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The module's own forward runs, since a subclass may shift the ids or scale the result.
    with _Deferring(module):
        return forward(*args, **kwargs)


class _Deferring(TorchFunctionMode):
    def __init__(self, module: nn.Embedding) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.embedding and args[1] is self._module.weight:
            return _Lookup.apply(args[1], args[0], self._module.padding_idx, kwargs)
        return func(*args, **kwargs)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, ids: Tensor, padding: int | None, options: dict[str, Any]
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.parameter, ctx.padding = weight, padding
        return nn.functional.embedding(ids, weight, **options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, values = ctx.saved_tensors[0].flatten(), grad.reshape(-1, grad.shape[-1])
        if ctx.padding is not None:
            values = values.masked_fill((rows == ctx.padding)[:, None], 0)
        gradient, dense = SparseRows(rows, values), None
        # Under autograd.grad, the gradient goes to the caller and not to the optimizer.
        if accumulates_gradients() and (sink := sink_of(ctx.parameter)) is not None:
            sink.defer(ctx.parameter, gradient)
        else:
            gradient.add_rows(dense := torch.zeros_like(ctx.parameter), 0)
        return dense, None, None, None
