"""Fitting a low-rank basis to the leading eigenvectors of a Gram matrix."""

import torch
from torch import Tensor

_DENSE_UP_TO, _FIRST_BLOCK, _ROUNDS = 512, 48, 4


def fit_basis(gram: Tensor, energy: float, oversample: int) -> Tensor | None:
    """Return the leading eigenvectors as rows, or None if the matrix is zero.

    Let ``e(r)`` be the fraction of the squared eigenvalues in the first ``r``. The rank is the
    smallest ``r`` with ``e(r) >= energy``, plus ``oversample``. The vectors are divided by
    ``sqrt(e(rank))``.

    Example:
        >>> fit_basis(torch.diag(torch.tensor([1.0, 3.0, 0.0])), 0.8, 0).abs().round(decimals=2)
        tensor([[0.0000, 1.0500, 0.0000]])
    """
    if not 0 < (largest := float(gram.abs().max())) < float("inf"):
        return None
    # Apple's GPUs have no eigensolver.
    matrix = (gram.cpu() if gram.is_mps else gram) / largest
    # The squared eigenvalues add up to this, so the leading ones are all that is needed.
    total, block = matrix.square().sum(), _FIRST_BLOCK
    while True:
        whole = len(matrix) <= max(_DENSE_UP_TO, 2 * block)
        values, vectors = torch.linalg.eigh(matrix) if whole else _leading(matrix, block)
        shares = values.flip(0).square().cumsum(0) / total
        rank = min(int((shares < energy).sum()) + 1 + oversample, len(matrix))
        if whole or rank <= block // 2:
            return (vectors.flip(1)[:, :rank].T / shares[rank - 1].sqrt()).contiguous().to(gram)
        block *= 2


def _leading(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return approximately the ``count`` largest eigenpairs, ascending, by subspace iteration."""
    span = torch.randn(len(matrix), count, generator=torch.Generator().manual_seed(0)).to(matrix)
    for _ in range(_ROUNDS):
        span = torch.linalg.qr(matrix @ span).Q
    values, turn = torch.linalg.eigh(span.T @ matrix @ span)
    return values, span @ turn
