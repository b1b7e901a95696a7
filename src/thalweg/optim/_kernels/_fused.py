"""The passes of ``_plain.py``, each as one Triton kernel that reads the gradient once."""

from typing import Any

import torch
from torch import Tensor

from thalweg.optim._kernels import _plain, _triton
from thalweg.optim._rounding import seed_of
from thalweg.optim._spectral_rule import LEAST_LEVEL, RANK
from thalweg.optim._update import StepSize

# These are the tile sizes of the sums, a product and the step, and a product's column span.
_SUM_TILE, _PRODUCT_TILE, _STEP_TILE, _SPAN = 128, 64, (64, 64), 2048


def _blocks(length: int, size: int) -> int:
    return -(-length // size)


def _strided(tensor: Tensor, axes: int) -> tuple[Any, ...]:
    """Return a tensor and the strides of its first axes. The kernels know those of the others."""
    return tensor, *tensor.stride()[:axes]


def parts(length: int, *, product: bool = False) -> int:
    """Return how many partial sums a pass makes along an axis of this length."""
    return _blocks(length, _SPAN if product else _SUM_TILE)


def square_sums_(gradient: Tensor, scale: Tensor | None, rows: Tensor, columns: Tensor) -> None:
    """Sum the squares of each row, with the columns under ``scale``, and of each column."""
    count, height, width = gradient.shape
    with torch.cuda.device_of(gradient):
        _triton.square_sums[parts(height), parts(width), count](
            *_strided(gradient, 3),
            *((None, 0) if scale is None else _strided(scale, 1)),
            *(*_strided(rows, 2), *_strided(columns, 2), height, width),
            SCALED=scale is not None,
            TILE=_SUM_TILE,
            num_warps=8,
        )


def project_(
    gradient: Tensor,
    row_scale: Tensor,
    column_scale: Tensor,
    thin: Tensor,
    out: Tensor,
    energy: Tensor | None = None,
) -> None:
    """Write ``u @ thin``, and if asked the sum of the squares of each row of ``u``."""
    count, height, width = gradient.shape
    with torch.cuda.device_of(gradient):
        _triton.project[_blocks(height, _PRODUCT_TILE), parts(width, product=True), count](
            *(*_strided(gradient, 3), *_strided(row_scale, 1), *_strided(column_scale, 1)),
            *(*_strided(thin, 3), *_strided(out, 2)),
            *((None, 0, 0) if energy is None else _strided(energy, 2)),
            *(height, width, thin.shape[2]),
            ENERGY=energy is not None,
            TILE=_PRODUCT_TILE,
            SPAN=min(_SPAN, max(_PRODUCT_TILE, 1 << (width - 1).bit_length())),
            RANK=RANK,
        )


def step_(
    weights: Tensor,
    gradient: Tensor,
    scales: tuple[Tensor, Tensor] | None,
    cut: tuple[Tensor, Tensor] | None,
    factor: Tensor,
    size: StepSize,
    start: int,
) -> None:
    """Decay the weights, and move them by ``-lr * factor * (u - cut[0] @ cut[1].mT)``."""
    count, height, width = gradient.shape
    rows, columns = _STEP_TILE
    with torch.cuda.device_of(gradient):
        _triton.step[_blocks(width, columns), _blocks(height, rows), count](
            None if size.residual is None else size.residual.of(weights),
            *(*_strided(weights, 3), *_strided(gradient, 3)),
            *([None, 0] * 2 if scales is None else [x for s in scales for x in _strided(s, 1)]),
            *([None, 0, 0, 0] * 2 if cut is None else [x for c in cut for x in _strided(c, 3)]),
            *(factor, height, width, 0 if cut is None else cut[0].shape[2]),
            *(size.lr, 1 - size.lr * size.weight_decay, seed_of((*size.key, start))),
            SCALED=scales is not None,
            CUT=cut is not None,
            RESIDUAL=size.residual is not None,
            ROWS=rows,
            COLUMNS=columns,
            RANK=RANK,
        )
    # So that autograd still notices a graph that saved the weights before they moved.
    torch.autograd.graph.increment_version(weights)


def clip(lower: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fraction of each direction above the clipping level, and the squared level."""
    share, level = lower.new_empty(lower.shape), rest.new_empty(rest.shape)
    with torch.cuda.device_of(lower):
        _triton.clip[(len(lower),)](
            *(*_strided(lower, 3), rest.contiguous(), share, level, lower.shape[1]),
            *(LEAST_LEVEL**2, _plain.POLAR_LEAST, _plain.POLAR_GAIN),
            STEPS=_plain.STEPS,
            RANK=RANK,
        )
    return share, level
