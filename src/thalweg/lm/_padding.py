"""Sparing a CPU the products at positions that no trained token can see.

In a causal model, nothing after a row's last trained token reaches the loss. The linear layers
leave those positions out, and all else runs at the batch's full shape.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._torch import is_conv1d
from thalweg.lm._passes import IGNORED, patched

# Below this share of a batch, moving the other positions costs what the products save.
_LEAST_SHARE = 0.15


@dataclass(frozen=True)
class Padding:
    """A batch's live positions, and for each position the live one whose output it gets.

    An idle position repeats a live one, since zeros could become NaN in a normalisation.
    """

    shape: torch.Size
    live: Tensor
    sources: Tensor

    @classmethod
    def of(cls, targets: Tensor) -> "Padding | None":
        """Return the padding of shifted labels ``(rows, length)``, if leaving it out pays."""
        needed = ((targets != IGNORED).flip(1).cumsum(1) > 0).flip(1).flatten()
        live = needed.nonzero()[:, 0]
        if not 0 < len(live) <= (1 - _LEAST_SHARE) * len(needed):
            return None
        return cls(targets.shape, live, (needed.cumsum(0) - 1).clamp_(min=0))


# Neither function saves a tensor, so recomputation still stops before a layer's last product.
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, padding: Padding) -> Tensor:
        ctx.padding = padding
        return whole.index_select(0, padding.live)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        whole = grad.new_zeros(len(ctx.padding.sources), grad.shape[1])
        return whole.index_copy_(0, ctx.padding.live, grad), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, padding: Padding) -> Tensor:
        ctx.padding = padding
        return part.index_select(0, padding.sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # The gradient at an idle position is 0.
        return grad.index_select(0, ctx.padding.live), None


def plain_linear_layers(root: nn.Module) -> list[nn.Module]:
    """Return the linear layers below ``root`` that are no subclass, and have their own forward."""
    kinds = (m for m in root.modules() if type(m) is nn.Linear or is_conv1d(type(m)))
    return [module for module in kinds if "forward" not in vars(module)]


@contextlib.contextmanager
def skipping(root: nn.Module, padding: Padding, able: Container[nn.Module]) -> Iterator[None]:
    """Have the ``able`` linear layers below ``root`` compute at the live positions alone."""

    def call(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or args[0].shape[:-1] != padding.shape or not args[0].is_cpu:
            return forward(*args, **kwargs)
        part = forward(_Gather.apply(args[0].flatten(0, 1), padding), **kwargs)
        return _Spread.apply(part, padding).unflatten(0, padding.shape)

    with contextlib.ExitStack() as stack:
        for module in plain_linear_layers(root):
            if module in able:
                lean = functools.partial(call, module.forward)
                stack.enter_context(patched(module, "forward", lean))
        yield
