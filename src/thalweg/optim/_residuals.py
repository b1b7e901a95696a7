"""Eight more bits beside each bf16 weight, so that rounding adds no noise to a long run.

Stochastic rounding is unbiased, but its noise adds up over the steps. With a residual, a weight is
the top 24 bits of a float32: the model computes with the nearest bf16 value, and the residual is
the signed rest. The variance that a small step adds is then 256 times lower.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thalweg.optim._rounding import noise_for


@dataclass(frozen=True)
class Residual:
    """A parameter's residuals in int8, and the ``offset`` of the parameter in its storage."""

    values: Tensor
    offset: int

    def of(self, weights: Tensor) -> Tensor:
        """Return the residuals of a view of the parameter, with the same strides."""
        first = int(weights.storage_offset()) - self.offset
        return self.values.as_strided(weights.shape, weights.stride(), first)

    def exact(self, weights: Tensor) -> Tensor:
        """Return a view of the parameter in float32, with its residuals added."""
        exact = weights.float()
        exact.view(torch.int32).add_(self.of(weights), alpha=256)
        return exact

    def store_(self, weights: Tensor, exact: Tensor, key: tuple[int, ...]) -> None:
        """Round ``exact`` stochastically into a view of the parameter and its residuals.

        ``exact`` is used up.
        """
        flat = exact.reshape(-1)
        for part, noise in noise_for(flat, key):
            part.view(torch.int32).add_(noise.bitwise_and_(0xFF).add_(0x8000))
        bits = flat.view(torch.int32).view(weights.shape)
        self.of(weights).copy_((bits >> 8).bitwise_and_(0xFF).sub_(128))
        weights.copy_(bits.bitwise_and_(-0x10000).view(torch.float32))


def keep_residuals(optimizer: Any) -> list[Tensor]:
    """Give an optimizer's bf16 parameters residuals, and return those for a checkpoint.

    Whoever overwrites the weights from then on must restore the residuals too, or zero them.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.dtype == torch.bfloat16 and parameter.is_contiguous():
                values = parameter.new_zeros(parameter.numel(), dtype=torch.int8)
                optimizer._residuals[parameter] = Residual(values, parameter.storage_offset())
    return [residual.values for residual in optimizer._residuals.values()]


def exact_weights(optimizer: Any, parameter: Tensor, view: Tensor) -> Tensor:
    """Return a view of a parameter in float32, with any residuals that the optimizer keeps."""
    residual = optimizer._residuals.get(parameter)
    return view.float() if residual is None else residual.exact(view)
