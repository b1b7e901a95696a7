"""Proximal operators: ``prox(z, t) = argmin_u t * psi(u) + |u - z|^2 / 2``, on one tensor."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from thalweg._checks import check_integer, check_number
from thalweg.errors import InputError

Prox = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class L1:
    """The penalty ``weight * |u|_1 + l2 * |u|^2 / 2``, which gives exact zeros.

    Raises:
        ValueError: If ``weight`` or ``l2`` is negative or not finite.

    Example:
        >>> L1(0.5)(torch.tensor([3.0, 0.5, -2.0]), 2.0).tolist()
        [2.0, 0.0, -1.0]
    """

    weight: float
    _: KW_ONLY
    l2: float = 0.0

    def __post_init__(self) -> None:
        _keep_numbers(self, "weight", "l2")

    def __call__(self, z: Tensor, t: float) -> Tensor:
        """Return ``soft(z, t * weight) / (1 + t * l2)``."""
        shrunk = torch.nn.functional.softshrink(z, t * self.weight)
        return shrunk / (1 + t * self.l2) if self.l2 else shrunk


@dataclass(frozen=True)
class GroupLasso:
    """The penalty ``weight * sum_i |u.select(dim, i)|``, which sets whole slices to zero.

    For a linear layer, ``dim=0`` removes outputs and ``dim=1`` inputs.

    Raises:
        ValueError: If ``weight`` is negative or not finite; on use, if a tensor has no ``dim``.

    Example:
        >>> GroupLasso(2.5)(torch.tensor([[3.0, 4.0], [1.0, 1.0]]), 1.0).tolist()
        [[1.5, 2.0], [0.0, 0.0]]
    """

    weight: float
    _: KW_ONLY
    dim: int = 0

    def __post_init__(self) -> None:
        _keep_numbers(self, "weight")
        check_integer("dim", self.dim, least=-64)
        object.__setattr__(self, "dim", int(self.dim))

    def __call__(self, z: Tensor, t: float) -> Tensor:
        """Return each slice times ``max(0, 1 - t * weight / |slice|)``."""
        if not -z.ndim <= self.dim < z.ndim:
            raise InputError(
                f"{self} needs a dimension {self.dim}, and got a tensor of shape "
                f"{tuple(z.shape)}. Put that parameter in a group with another prox."
            )
        others = [axis for axis in range(z.ndim) if axis != self.dim % z.ndim]
        # Over no axes, torch would reduce over all.
        norms = z.square().sum(others, keepdim=True).sqrt() if others else z.abs()
        return z * torch.where(norms > t * self.weight, 1 - t * self.weight / norms, 0)


@dataclass(frozen=True)
class Box:
    """The constraint ``low <= u <= high`` on every entry. A bound may be infinite.

    Raises:
        ValueError: If the bounds are not numbers with a finite value between them.

    Example:
        >>> Box(0, math.inf)(torch.tensor([3.0, -2.0]), 1.0).tolist()
        [3.0, 0.0]
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        real = isinstance(self.low, numbers.Real) and isinstance(self.high, numbers.Real)
        if not (real and self.low <= self.high and self.low < math.inf and self.high > -math.inf):
            raise InputError(f"Box needs numbers with low <= high, got {self}.")
        for name in ("low", "high"):
            object.__setattr__(self, name, float(getattr(self, name)))

    def __call__(self, z: Tensor, t: float) -> Tensor:
        """Return the nearest point of the box."""
        return z.clamp(self.low, self.high)


@dataclass(frozen=True)
class Ball:
    """The constraint ``|u| <= radius`` in the Euclidean norm, on each tensor by itself.

    Raises:
        ValueError: If ``radius`` is negative or not finite.

    Example:
        >>> Ball(2.5)(torch.tensor([3.0, 4.0]), 1.0).tolist()
        [1.5, 2.0]
    """

    radius: float

    def __post_init__(self) -> None:
        _keep_numbers(self, "radius")

    def __call__(self, z: Tensor, t: float) -> Tensor:
        """Return the nearest point of the ball."""
        # sum() adds in a cascade; norm() does not, and loses digits on a large float32 tensor.
        norm = z.square().sum().sqrt()
        return z * torch.where(norm > self.radius, self.radius / norm, 1)


_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (L1, GroupLasso, Box, Ball)}
_CUSTOM = "custom"


def is_custom(prox: Prox | None) -> bool:
    """Return whether this is the user's own function, which cannot be saved or trusted."""
    return prox is not None and type(prox) not in _KINDS.values()


def to_plain(prox: Any) -> dict[str, Any] | None:
    """Return a prox in types that load with ``weights_only=True``."""
    if prox is None:
        return None
    if is_custom(prox):
        return {"kind": _CUSTOM}
    fields = {field.name: getattr(prox, field.name) for field in dataclasses.fields(prox)}
    return {"kind": type(prox).__name__} | fields


def from_plain(plain: dict[str, Any] | None, current: Prox | None) -> Prox | None:
    """Undo :func:`to_plain`. Where the user's own function was saved, ``current`` stands in."""
    if plain is None:
        return None
    if plain["kind"] != _CUSTOM:
        return _KINDS[plain["kind"]](**{key: plain[key] for key in plain.keys() - {"kind"}})
    if not is_custom(current):
        raise InputError(
            "The state was saved with a prox of your own, which it cannot hold. Build the "
            "optimizer with that prox, then load the state."
        )
    return current


def _keep_numbers(prox: object, *names: str) -> None:
    for name in names:
        check_number(name, getattr(prox, name))
        object.__setattr__(prox, name, float(getattr(prox, name)))
