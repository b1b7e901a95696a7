"""Skipping a CPU's matrix products at positions that no trained token attends to.

In a causal model, nothing after a row's last trained token reaches the loss. The linear layers skip
those positions, and everything else runs at the batch's full shape.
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

# If less than this fraction can be skipped, gathering the other positions costs what it saves.
_LEAST_SHARE = 0.15


@dataclass(frozen=True)
class Padding:
    """The positions that affect the loss (``live``), and the source of each position's output.

    A skipped position copies a live one, since zeros could become NaN in a normalisation.
    """

    shape: torch.Size
    live: Tensor
    sources: Tensor

    @classmethod
    def of(cls, targets: Tensor) -> "Padding | None":
        """Return the padding of shifted labels ``(rows, length)``, if skipping it saves time."""
        needed = ((targets != IGNORED).flip(1).cumsum(1) > 0).flip(1).flatten()
        live = needed.nonzero()[:, 0]
        if not 0 < len(live) <= (1 - _LEAST_SHARE) * len(needed):
            return None
        return cls(targets.shape, live, (needed.cumsum(0) - 1).clamp_(min=0))


# Neither function saves a tensor, so gradient checkpointing still skips a layer's last product.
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
        # The gradient at a skipped position is 0.
        return grad.index_select(0, ctx.padding.live), None


def plain_linear_layers(root: nn.Module) -> list[nn.Module]:
    """Return the linear layers in ``root`` that are neither subclassed nor patched."""
    kinds = (m for m in root.modules() if type(m) is nn.Linear or is_conv1d(type(m)))
    return [module for module in kinds if "forward" not in vars(module)]


@contextlib.contextmanager
def skipping(root: nn.Module, padding: Padding, able: Container[nn.Module]) -> Iterator[None]:
    """Make the ``able`` linear layers in ``root`` compute only at the live positions."""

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
