"""The spectral cut's small factorisations, for a layer's matrices at once.

A device's eigensolver makes the host wait, and MPS has none. So a device takes Cholesky factors and
Newton-Schulz steps, which give the same cut from a fixed list of launches. A CPU takes LAPACK.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from thalweg._torch._devices import KERNEL_DEVICES
from thalweg.optim._spectral_rule import LEAST_LEVEL, TINY, inverse_root

# The share by which a Gram matrix's diagonal is raised, in roundings, so that it has a factor.
_SHIFT = 256
_GRAM_ROWS = 256


def orthonormal(thin: Tensor) -> Tensor:
    """Return an orthonormal basis of the columns of each matrix in ``(count, side, rank)``."""
    if thin.is_cpu:
        return torch.linalg.qr(thin.nan_to_num(0.0, 0.0, 0.0)).Q
    basis = _widened(thin)
    # Shifted CholeskyQR (Fukaya et al., 2020). A round in float32 gains two digits of the seven.
    for _ in range(1 if basis.dtype == torch.float64 else 3):
        basis = basis @ _inverse(_factor(_gram(basis))).mT
    return basis.to(thin.dtype)


def excess(
    image: Tensor, basis: Tensor, energy: Tensor, others: Tensor, polar: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what ``u`` has above the level of the rest of its spectrum, as two thin factors.

    Args:
        image: ``u @ basis``, as ``(count, rows, rank)``.
        basis: Orthonormal, ``(count, columns, rank)``.
        energy: ``|u|^2``, as ``(count,)``.
        others: How many singular values the basis leaves out.
        polar: Raises each singular value of a small matrix to 1.

    Returns:
        ``left`` and ``right``, so that ``u - left @ right.mT`` is cut; and the square of the level,
        which is NaN if the factorisation failed.
    """
    if image.is_cpu:
        squares, turn = torch.linalg.eigh((image.mT @ image).nan_to_num_(0.0, 0.0, 0.0))
        level = ((energy - squares.sum(1)) / others).clamp(min=LEAST_LEVEL**2 * squares[:, -1])
        share = 1 - (level.sqrt()[:, None] * inverse_root(squares)).clamp(max=1)
        return image @ (turn * share[:, None]), basis @ turn, level
    wide = _widened(image)
    gram = _gram(wide)
    # All that follows is over the trace, so that no singular value is above 1.
    trace = _trace(gram).clamp_(min=TINY)
    gram = gram / trace
    rest = (energy[:, None, None] / trace - 1) / others[:, None, None]
    level = torch.maximum(rest, LEAST_LEVEL**2 * _largest(gram)).clamp_(min=LEAST_LEVEL**4)
    eye = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    lower, floor = _factor(gram), level.sqrt().clamp_(max=1) * eye
    above = torch.baddbmm(floor, lower, polar(lower).mT, beta=-1)
    # The singular values, each raised to the level: max(s, l) = l + (d + |d|) / 2 for d = s - l.
    raised = torch.baddbmm(floor.add(above, alpha=0.5), above, polar(above), alpha=0.5)
    inverse = _inverse(_cholesky(raised))
    share = torch.baddbmm(eye, floor @ inverse.mT, inverse, alpha=-1)
    level = share.sum((1, 2), keepdim=True).mul_(0).addcmul_(level, trace)
    return (wide @ share).to(image.dtype), basis, level.flatten().to(image.dtype)


def _widened(thin: Tensor) -> Tensor:
    # Where there is float64, it saves rounds, and a user's choice of TF32 does not reach it.
    return thin.double() if thin.device.type in KERNEL_DEVICES else thin


def _gram(thin: Tensor) -> Tensor:
    # In pieces, since a batched product gives each small result to a single multiprocessor.
    pieces = thin.unflatten(1, (-1, math.gcd(thin.shape[1], _GRAM_ROWS)))
    return (pieces.mT @ pieces).sum(1)


def _trace(square: Tensor) -> Tensor:
    return square.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]


def _largest(gram: Tensor) -> Tensor:
    """Return about the top eigenvalue, for a trace of 1. It only sets the level's floor."""
    power = gram
    for _ in range(3):
        power = power @ power
    return _trace(power @ gram) / _trace(power).clamp_(min=TINY)


def _factor(gram: Tensor) -> Tensor:
    """Return the Cholesky factor of a Gram matrix that may be singular, which is used up."""
    shift = _SHIFT * torch.finfo(gram.dtype).eps
    gram.diagonal(dim1=1, dim2=2).mul_(1 + shift).add_(TINY)
    return _cholesky(gram.div_(1 + shift))


def _cholesky(square: Tensor) -> Tensor:
    lower, failed = torch.linalg.cholesky_ex(square)
    return lower.masked_fill_(failed.bool()[:, None, None], torch.nan)


def _inverse(lower: Tensor) -> Tensor:
    eye = torch.eye(lower.shape[1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, eye, upper=False)
