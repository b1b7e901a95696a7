"""The small factorisations of spectral clipping, batched over a layer's matrices.

A GPU's eigensolver forces a host-device synchronisation, and MPS has none. So accelerators use
Cholesky factors and Newton-Schulz steps, which give the same result from a fixed list of kernel
launches. A CPU uses LAPACK.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from thalweg._torch import KERNEL_DEVICES
from thalweg.optim._spectral_rule import LEAST_LEVEL, TINY, inverse_root

# A Gram matrix's off-diagonal entries shrink by this many epsilons, so that Cholesky succeeds.
_SHIFT = 256
_GRAM_ROWS = 256


def orthonormal(thin: Tensor) -> Tensor:
    """Return an orthonormal basis of the columns of each matrix in ``(count, side, rank)``."""
    if thin.is_cpu:
        return torch.linalg.qr(thin.nan_to_num(0.0, 0.0, 0.0)).Q
    basis = _widened(thin)
    eye = _constants(basis.shape[2], basis.device, basis.dtype)[0]
    # Shifted CholeskyQR (Fukaya et al., 2020). A round in float32 gains two digits of the seven.
    for _ in range(1 if basis.dtype == torch.float64 else 3):
        inverse = torch.linalg.solve_triangular(_factor(_gram(basis)), eye, upper=False)
        basis = basis @ inverse.mT
    return basis.to(thin.dtype)


def excess(
    image: Tensor,
    basis: Tensor,
    energy: Tensor,
    others: Tensor,
    clip: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the part of ``u`` above the level of the rest of its spectrum, as low-rank factors.

    Args:
        image: ``u @ basis``, as ``(count, rows, rank)``.
        basis: Orthonormal, ``(count, columns, rank)``.
        energy: ``|u|^2``, as ``(count,)``.
        others: How many singular values the basis leaves out.
        clip: The pass of that name, plain or fused.

    Returns:
        ``left`` and ``right``, so that ``u - left @ right.mT`` is the clipped update, and the
        squared level, which is NaN if the factorisation failed.
    """
    if image.is_cpu:
        squares, turn = torch.linalg.eigh((image.mT @ image).nan_to_num_(0.0, 0.0, 0.0))
        level = ((energy - squares.sum(1)) / others).clamp(min=LEAST_LEVEL**2 * squares[:, -1])
        share = 1 - (level.sqrt()[:, None] * inverse_root(squares)).clamp(max=1)
        return image @ (turn * share[:, None]), basis @ turn, level
    wide = _widened(image)
    gram = _gram(wide)
    trace = gram.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=TINY)
    share, level = clip(_factor(gram / trace[:, None, None]), (energy / trace - 1) / others)
    return (wide @ share).to(image.dtype), basis, (level * trace).to(image.dtype)


def _widened(thin: Tensor) -> Tensor:
    # float64, where it exists, needs fewer rounds and is not affected by the user's TF32 setting.
    return thin.double() if thin.device.type in KERNEL_DEVICES else thin


def _gram(thin: Tensor) -> Tensor:
    # The rows are split, since a batched product gives each small result to one multiprocessor.
    pieces = thin.unflatten(1, (-1, math.gcd(thin.shape[1], _GRAM_ROWS)))
    return (pieces.mT @ pieces).sum(1)


def _factor(gram: Tensor) -> Tensor:
    """Return the Cholesky factor of a Gram matrix that may be singular; NaN if that fails."""
    _, tiny, shrink = _constants(gram.shape[1], gram.device, gram.dtype)
    lower, failed = torch.linalg.cholesky_ex(torch.addcmul(tiny, gram, shrink))
    return lower.masked_fill_(failed.bool()[:, None, None], torch.nan)


@functools.cache
def _constants(rank: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    eye = torch.eye(rank, dtype=dtype, device=device)
    return eye, TINY * eye, 1 - _SHIFT * torch.finfo(dtype).eps * (1 - eye)
