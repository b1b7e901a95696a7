"""Computing a layer's output only after its backward pass has saved what it needs.

Gradient checkpointing stops recomputing at the last saved tensor, and so skips a block's last
product. A custom ``autograd.Function`` loses that saving, since it saves tensors after its forward.
So the function returns a :func:`placeholder`, and the output is computed separately and put in its
place by :func:`attach_grad`.
"""

from typing import Any

import torch
from torch import Tensor


def placeholder(like: Tensor, *shape: int) -> Tensor:
    """Return a tensor of this shape that takes no memory."""
    return like.new_zeros(()).expand(shape)


def attach_grad(place: Tensor, value: Tensor) -> Tensor:
    """Return ``value``, which autograd does not track, with its gradient going to ``place``."""
    return _AttachGrad.apply(place, value)


class _AttachGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, place: Tensor, value: Tensor) -> Tensor:
        # Not the input itself: that would become a view, which cannot be changed in place.
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
