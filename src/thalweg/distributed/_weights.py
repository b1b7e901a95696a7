"""A model's weights as a function of one flat vector: ``x = prox(z, t)``."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.distributed._prox import is_custom
from thalweg.errors import InputError, TrainingError


class FlatWeights:
    """The trained parameters of some groups, concatenated into the flat vector ``z``.

    Attributes:
        everyone: All parameters in group order, the frozen ones too.
        trained: The indices of the trained parameters in that list.
        z: The flat vector. It is at least float32, since it grows with the threshold that the
            proximal step then subtracts.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.everyone: list[Tensor] = [p for group in groups for p in group["params"]]
        self.trained = [place for place, p in enumerate(self.everyone) if not _frozen(p)]
        self._parameters = [self.everyone[place] for place in self.trained]
        _check(self._parameters)
        owners = [number for number, group in enumerate(groups) for _ in group["params"]]
        self._owners = [owners[place] for place in self.trained]
        self._sizes = [p.numel() for p in self._parameters]
        self._group_sizes = [sum(p.numel() for p in g["params"] if not _frozen(p)) for g in groups]
        wide = any(p.dtype == torch.float64 for p in self._parameters)
        dtype = torch.float64 if wide else torch.float32
        self.z = torch.cat([p.detach().flatten().to(dtype) for p in self._parameters])
        self._parts = self.split(self.z)
        self._written: list[Tensor] = []

    def layout(self) -> list[list[Any]]:
        """Return the index, the group and the shape of each trained parameter."""
        shapes = (list(p.shape) for p in self._parameters)
        return [list(row) for row in zip(self.trained, self._owners, shapes, strict=True)]

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return views of a tensor ``(..., d)`` in the shapes of the trained parameters."""
        parts = zip(flat.split(self._sizes, -1), self._parameters, strict=True)
        return [part.view(flat.shape[:-1] + p.shape) for part, p in parts]

    def move(self, direction: Tensor, rates: Sequence[float]) -> None:
        """Subtract ``direction`` times each group's learning rate from its part of ``z``."""
        parts = (flat.split(self._group_sizes) for flat in (self.z, direction))
        for z, part, rate in zip(*parts, rates, strict=True):
            z.sub_(part, alpha=rate)

    def write(self, groups: list[dict[str, Any]]) -> None:
        """Set the parameters to ``prox(z, t)``, and remember them."""
        self._written = []
        for p, z, owner in zip(self._parameters, self._parts, self._owners, strict=True):
            prox, t = groups[owner]["prox"], groups[owner]["t"]
            if is_custom(prox):
                # Copies, in case it works in place or returns a buffer that it uses again.
                x = prox(z.clone(), t)
                if not isinstance(x, Tensor) or x.shape != z.shape:
                    raise InputError(f"prox must return a tensor of shape {tuple(z.shape)}.")
                x = x.clone()
            else:
                x = z if prox is None else prox(z, t)
            self._written.append(x.to(p.dtype))
            p.copy_(self._written[-1])

    def check_untouched(self) -> None:
        """Raise if the weights were changed from outside, since the next write would lose that."""
        if [place for place, p in enumerate(self.everyone) if not _frozen(p)] != self.trained:
            raise TrainingError(
                "A parameter was frozen or unfrozen after EControl was built. Build a new one."
            )
        # Values are compared, because a write through .data leaves no other trace, and loading the
        # model's checkpoint after the optimizer's must not count as a change.
        for place, p, x in zip(self.trained, self._parameters, self._written, strict=True):
            alike = (p.dtype, p.device, p.shape) == (x.dtype, x.device, x.shape)
            if not (alike and (torch.equal(p, x) or torch.allclose(p, x, 0, 0, equal_nan=True))):
                raise TrainingError(
                    f"Parameter {place} was changed outside EControl, which would overwrite it. "
                    "Load or move the model before you build the optimizer, or load the "
                    "optimizer's state too. Give a constraint as prox=."
                )

    def gradients(self, given: Sequence[Tensor | None] | None, workers: int) -> list[Tensor | None]:
        """Return the gradient of each trained parameter, from ``given`` or from ``.grad``."""
        if given is None:
            if workers > 1:
                raise InputError(f"With local_workers={workers}, call step(grads=...).")
            return [p.grad for p in self._parameters]
        if len(given := list(given)) != len(self.everyone):
            raise InputError(
                f"grads must have a tensor for each of the {len(self.everyone)} parameters, got "
                f"{len(given)}."
            )
        for place, (grad, p) in enumerate(zip(given, self.everyone, strict=True)):
            if grad is not None and grad.shape != (workers, *p.shape):
                raise InputError(
                    f"grads[{place}] must have shape {(workers, *p.shape)}, a row for each local "
                    f"worker, got {tuple(grad.shape)}."
                )
        return [given[place] for place in self.trained]


def _frozen(parameter: Tensor) -> bool:
    # A plain tensor is never frozen: its gradients are passed in, so it need not require them.
    return isinstance(parameter, nn.Parameter) and not parameter.requires_grad


def _check(parameters: list[Tensor]) -> None:
    if not any(p.numel() for p in parameters):
        raise InputError("params has no weight to train.")
    if odd := [p.dtype for p in parameters if not p.is_floating_point()]:
        raise InputError(f"params must be real floats, got {odd[0]}.")
    if len(set(map(id, parameters))) < len(parameters):
        raise InputError("params lists a parameter twice.")
    for one, other in itertools.pairwise(p.device for p in parameters):
        if one != other:
            raise InputError(f"params must be on one device, got {one} and {other}.")
