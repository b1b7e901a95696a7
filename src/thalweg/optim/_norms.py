"""Norms and inner products over many tensors, in float32 or wider, kept on the device."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from thalweg._torch import foreach_norm, sparse_values
from thalweg.optim._state import state_dtype


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """Return the 2-norm of all entries together. The tensors may be sparse or sharded."""
    squares, kinds = [], defaultdict(list)
    for tensor in tensors:
        tensor = sparse_values(tensor.coalesce()) if tensor.is_sparse else tensor
        if _suits_blas(tensor):
            squares.append(inner(tensor, tensor))
        else:
            kinds[tensor.device, tensor.dtype].append(tensor)
    for alike in kinds.values():
        norms = foreach_norm(alike, 2, dtype=state_dtype(alike[0]))
        squares += [norm.square() for norm in norms]
    return total(squares).sqrt()


def inner(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum of the products of two tensors' entries."""
    if _suits_blas(first) and _suits_blas(second):
        return torch.dot(first.view(-1), second.view(-1))
    product = first.to(state_dtype(first)).conj() * second
    return (sparse_values(product) if product.is_sparse else product).sum().real


def total(scalars: list[Tensor]) -> Tensor:
    """Return the sum, as a plain tensor. Sharded scalars cost one reduction for each mesh."""
    places: dict[Any, list[Tensor]] = defaultdict(list)
    for scalar in scalars:
        places[getattr(scalar, "device_mesh", scalar.device)].append(scalar)
    sums: list[Any] = [torch.stack(alike).sum() for alike in places.values()]
    sums = [part.full_tensor() if hasattr(part, "full_tensor") else part for part in sums]
    return sum((part.to(sums[0].device) for part in sums[1:]), sums[0]) if sums else torch.zeros(())


def _suits_blas(tensor: Tensor) -> bool:
    # On a CPU, BLAS is both faster and more accurate than torch's own norm.
    plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided
    return plain and tensor.dtype in (torch.float32, torch.float64) and tensor.is_contiguous()
