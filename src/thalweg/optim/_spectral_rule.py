"""The mathematics of :class:`SpectralAdafactor`: Adafactor's scales and spectral clipping."""

import math

import torch
from torch import Tensor

RANK, BETA = 32, 0.99
# An embedding row gets a lower learning rate if it has less than this fraction of the gradient.
RARE_SHARE = 1 / 4096
# This is the lowest clipping level, as a fraction of the top singular value. The gradient of a few
# tokens has a low rank, and the rest of its spectrum is rounding error, which must not be
# amplified.
LEAST_LEVEL = 1e-3
TINY = 1e-30


def inverse_root(squares: Tensor) -> Tensor:
    """Return ``1 / sqrt(squares)``, which is finite at 0."""
    return squares.clamp(min=TINY).rsqrt_()


def relative(squares: Tensor) -> Tensor:
    """Return the mean squares divided by their own mean."""
    return squares / squares.mean().clamp(min=TINY)


def first_basis(columns: int, like: Tensor) -> Tensor:
    """Return the directions that the power iteration starts from, ``(columns, rank)``."""
    generator = torch.Generator().manual_seed(columns)
    return torch.randn(columns, min(RANK, columns // 4), generator=generator).to(like)


def cut_spectrum_(
    gradient: Tensor, row_scale: Tensor, column_scale: Tensor, energy: Tensor, basis: Tensor
) -> tuple[Tensor, Tensor]:
    """Clip the top singular values of ``u = row_scale * gradient * column_scale``, in place.

    They are lowered to the level of the rest, ``sqrt((|u|^2 - sum of s^2) / (columns - rank))``.
    The scales are folded into the low-rank factors, so ``u`` is never materialised.

    Args:
        gradient: ``(rows, columns)`` with no more columns than rows. It is overwritten with the
            clipped ``u`` divided by its scales.
        row_scale: ``(rows, 1)``.
        column_scale: ``(columns, 1)``.
        energy: ``|u|^2``.
        basis: ``(columns, rank)``, near the top right singular vectors.

    Returns:
        The factor that takes the level to ``sqrt(rows)``, which is a root mean square of 1 for a
        ``u`` of full rank; and the basis for the next step.
    """
    (rows, columns), rank = gradient.shape, basis.shape[1]
    if not rank:
        return inverse_root(energy / (rows * columns)), basis
    # One step of the power iteration is enough, since the basis is kept.
    image = (gradient @ (column_scale * basis)).mul_(row_scale).mul_(row_scale)
    basis = torch.linalg.qr((image.T @ gradient).T * column_scale).Q
    image = gradient @ (column_scale * basis)
    scaled = image * row_scale
    squares, turn = torch.linalg.eigh(scaled.T @ scaled)
    level = ((energy - squares.sum()) / (columns - rank)).clamp(min=LEAST_LEVEL**2 * squares[-1])
    excess = 1 - (level.sqrt() * inverse_root(squares)).clamp(max=1)
    basis = basis @ turn
    gradient.addmm_(image @ (turn * excess), (basis / column_scale).T, alpha=-1)
    return math.sqrt(rows) * inverse_root(level), basis
