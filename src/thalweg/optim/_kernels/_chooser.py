"""Choosing the fused Triton passes, if they match the plain torch passes on this device."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from thalweg._torch import KERNEL_DEVICES, agrees, close, sample
from thalweg.optim._kernels import _plain
from thalweg.optim._residuals import Residual
from thalweg.optim._spectral_rule import RANK
from thalweg.optim._update import StepSize

# These sizes are not multiples of a tile, so that the check covers the edges.
_ROWS, _COLUMNS = 208, 144


def passes_for(weights: Tensor) -> Any:
    """Return the module of passes for these weights: ``_fused``, or else ``_plain``."""
    if weights.device.type not in KERNEL_DEVICES or weights.dtype == torch.float64:
        return _plain
    return _checked(weights.device, weights.dtype)


@functools.cache
def _checked(device: torch.device, dtype: torch.dtype) -> Any:
    if importlib.util.find_spec("triton") is None:
        return _plain
    like = torch.empty(0, device=device, dtype=dtype)
    if agrees("The fused update", device, lambda: _same(_import_fused(), like)):
        return _import_fused()
    return _plain


def _import_fused() -> Any:
    from thalweg.optim._kernels import _fused

    return _fused


def _same(fused: Any, like: Tensor) -> bool:
    gradient = sample(2, _ROWS, _COLUMNS, like=like)
    for turned in (gradient, gradient.mT):
        pairs = zip(_results(fused, turned), _results(_plain, turned), strict=True)
        # The plain products may use TF32, and bf16 and fp16 weights get other rounding noise.
        if not all(close(a, b, 2e-2 if b.itemsize < 4 else 2e-3) for a, b in pairs):
            return False
    # Steps far below the float spacing must add up, and a NaN must leave its matrix unchanged.
    weights, factor = torch.ones_like(gradient), like.new_tensor([1, torch.nan]).float()
    fused.step_(weights, gradient.abs(), None, None, factor, StepSize(2e-4, 0.0, (0,)), 0)
    moved, still = (1 - weights.float()).mean((1, 2)).tolist()
    kept = like.dtype != torch.bfloat16 or _keeps_residuals(fused, gradient)
    return abs(moved - 2e-4) < 3e-5 and still == 0 and kept


def _keeps_residuals(fused: Any, gradient: Tensor) -> bool:
    """Whether two small steps move each weight by their sum, to within its residual's last bit."""
    weights, factor = torch.full_like(gradient, 1.5), gradient.new_ones(len(gradient)).float()
    residual = Residual(weights.new_zeros(weights.numel(), dtype=torch.int8), 0)
    for step in range(2):
        fused.step_(weights, gradient, None, None, factor, StepSize(3e-3, 0, (step,), residual), 0)
    wanted = 1.5 - 6e-3 * gradient.sign().float()
    return float((residual.exact(weights) - wanted).abs().max()) < 1e-4


def _results(passes: Any, gradient: Tensor) -> list[Tensor]:
    """Return the result of each pass on a gradient."""
    (count, height, width), like = gradient.shape, gradient.new_empty(0, dtype=torch.float32)
    scales = sample(count, height, like=like), sample(count, width, like=like)
    cut = sample(count, height, RANK, like=like) / RANK, sample(count, width, RANK, like=like)
    rows, energy = like.new_zeros(2, passes.parts(width), count, height)
    columns = like.new_zeros(passes.parts(height), count, width)
    image = like.new_zeros(passes.parts(width, product=True), count, height, RANK)
    passes.square_sums_(gradient, scales[1], rows, columns)
    passes.project_(gradient, *scales, cut[1], image, energy)
    weights = gradient.flip(0)
    passes.step_(weights, gradient, scales, cut, like.new_ones(count), StepSize(0.5, 0.5, (0,)), 0)
    lower = sample(count, RANK, RANK, like=like) * torch.logspace(0, -1, RANK).to(like.device)
    lower /= torch.linalg.vector_norm(lower, dim=(1, 2), keepdim=True)
    clipped = passes.clip(lower, like.new_full((count,), 0.01))
    return [*(part.sum(0) for part in (rows, columns, image, energy)), weights, *clipped]
