"""A Jacobian's two products, ``J J'`` and ``J'w``, both summed in float64."""

import functools

import numpy as np
import torch
from torch import Tensor

from thalweg._compiled import kernel

# Entries cast to float64 at once: on a CPU they should stay in the cache.
_CPU_BLOCK, _DEVICE_BLOCK = 2**17, 2**24
# With more rows than this, a cast and a matrix product are faster than the kernels.
_KERNEL_ROWS, _KERNEL_COLUMNS = 16, 2048


def gram_matrix(rows: Tensor) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the Gram matrix of the rows, each divided by its scale; and the scales, if any."""
    if _takes_kernels(rows):
        return _gram(rows.contiguous().numpy()), None
    # Only float64's squares can leave the range of float64.
    scales = None
    if rows.dtype == torch.float64:
        scales = rows.abs().amax(1, keepdim=True).clamp_(min=torch.finfo(rows.dtype).tiny)
    wide = (block.double() if scales is None else block / scales for block in _blocks(rows))
    gram = functools.reduce(torch.add, (block @ block.T for block in wide))
    return gram.cpu().numpy(), None if scales is None else scales.cpu().numpy()[:, 0]


def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """Return ``weights @ rows`` in the type of the rows."""
    if _takes_kernels(rows):
        return torch.from_numpy(_weighted_sum(rows.contiguous().numpy(), weights.numpy()))
    parts = [(weights @ block.double()).to(rows.dtype) for block in _blocks(rows)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _takes_kernels(rows: Tensor) -> bool:
    return rows.is_cpu and rows.dtype == torch.float32 and rows.shape[0] <= _KERNEL_ROWS


def _blocks(rows: Tensor) -> tuple[Tensor, ...]:
    return rows.split((_CPU_BLOCK if rows.is_cpu else _DEVICE_BLOCK) // len(rows) + 1, 1)


# A sum may be reordered, so that it is vectorised. NaN and infinity keep their meaning.
@kernel(fastmath={"reassoc"})
def _gram(rows: np.ndarray) -> np.ndarray:
    count, width = rows.shape
    gram = np.zeros((count, count))
    for start in range(0, width, _KERNEL_COLUMNS):
        stop = start + _KERNEL_COLUMNS
        for i in range(count):
            for j in range(i + 1):
                left, right, total = rows[i, start:stop], rows[j, start:stop], 0.0
                for k in range(len(left)):
                    total += np.float64(left[k]) * right[k]
                gram[i, j] = gram[j, i] = gram[i, j] + total
    return gram


@kernel()
def _weighted_sum(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    count, width = rows.shape
    out, sums = np.empty(width, np.float32), np.empty(_KERNEL_COLUMNS)
    for start in range(0, width, _KERNEL_COLUMNS):
        sums[:] = 0.0
        for i in range(count):
            row, weight = rows[i, start : start + _KERNEL_COLUMNS], weights[i]
            for k in range(len(row)):
                sums[k] += weight * row[k]
        part = out[start : start + _KERNEL_COLUMNS]
        for k in range(len(part)):
            part[k] = sums[k]
    return out
