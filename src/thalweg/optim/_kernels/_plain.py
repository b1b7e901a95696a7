"""The update's passes in plain torch: they run anywhere, and are the fused passes' reference.

A gradient is a stack ``(count, rows, columns)``, in any layout. Its scales are ``(count, rows)``
and ``(count, columns)``, and ``u = row_scale * gradient * column_scale``. A sum is written as
partial sums along a first axis, into zeros: a fused pass fills as many as :func:`parts` says.
"""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from thalweg.optim._spectral_rule import LEAST_LEVEL, TINY
from thalweg.optim._update import StepSize, chunk_size

# These are the number of Newton-Schulz steps, and the least singular value that they take to 1.
STEPS, POLAR_LEAST = 17, 2e-5
# Below the square root of 3, at which a singular value of 1 would fall to 0.
POLAR_GAIN = 1.69


def parts(length: int, *, product: bool = False) -> int:
    """Return how many partial sums a pass makes along an axis of this length."""
    return 1


def _chunks(stack: Tensor) -> Iterator[tuple[slice, slice]]:
    count, rows, columns = stack.shape
    some_rows = max(1, chunk_size(stack) // columns)
    some = max(1, some_rows // rows)
    for first in range(0, count, some):
        for start in range(0, rows, some_rows):
            yield slice(first, first + some), slice(start, start + some_rows)


def square_sums_(gradient: Tensor, scale: Tensor | None, rows: Tensor, columns: Tensor) -> None:
    """Sum the squares of each row, with the columns under ``scale``, and of each column."""
    for some, span in _chunks(gradient):
        squares = gradient[some, span].to(rows.dtype, copy=True).square_()
        columns[0, some] += squares.sum(1)
        if scale is not None:
            squares *= scale[some, None].square()
        rows[0, some, span] = squares.sum(2)


def project_(
    gradient: Tensor,
    row_scale: Tensor,
    column_scale: Tensor,
    thin: Tensor,
    out: Tensor,
    energy: Tensor | None = None,
) -> None:
    """Write ``u @ thin``, and if asked the sum of the squares of each row of ``u``."""
    for some, span in _chunks(gradient):
        u = (gradient[some, span] * row_scale[some, span, None]).mul_(column_scale[some, None])
        out[0, some, span] = u @ thin[some]
        if energy is not None:
            energy[0, some, span] = u.square_().sum(2)


def step_(
    weights: Tensor,
    gradient: Tensor,
    scales: tuple[Tensor, Tensor] | None,
    cut: tuple[Tensor, Tensor] | None,
    factor: Tensor,
    size: StepSize,
    start: int,
) -> None:
    """Decay the weights, and move them by ``-lr * factor * (u - cut[0] @ cut[1].mT)``.

    Without ``scales``, ``u`` is the gradient's sign. A matrix whose ``factor`` is NaN is left
    unchanged. ``start`` gives this part of the parameter its own rounding noise.
    """
    for some, span in _chunks(gradient):
        times = factor[some, None, None]
        if scales is None:
            u = gradient[some, span].sign().to(factor.dtype)
        else:
            u = (gradient[some, span] * scales[0][some, span, None]).mul_(scales[1][some, None])
        if cut is not None:
            u.baddbmm_(cut[0][some, span], cut[1][some].mT, alpha=-1)
        keyed = dataclasses.replace(size, key=(*size.key, start, some.start))
        with keyed.moving(weights[some, span], span.start, times == times) as moved:
            moved.addcmul_(u, times, value=-size.lr)


def clip(lower: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fraction of each direction above the clipping level, and the squared level.

    With ``s`` the square root of ``lower @ lower.mT``, whose trace is 1, the fraction is
    ``1 - level / max(s, level)``. The squared level is ``rest``, or its lower bound if that is
    larger. It is NaN if the fraction is not finite.
    """
    power = gram = lower @ lower.mT
    for _ in range(3):
        power = power @ power
    top = _trace(power @ gram) / _trace(power).clamp_(min=TINY)
    level = torch.maximum(rest, LEAST_LEVEL**2 * top).clamp_(min=LEAST_LEVEL**4)
    inverse = eye = torch.eye(lower.shape[1], dtype=lower.dtype, device=lower.device)
    floor = level.sqrt().clamp_(max=1)[:, None, None]
    above = lower @ _polar(lower).mT - floor * eye
    # max(s, l) = l + (d + |d|) / 2 for d = s - l.
    raised = floor * eye + (above + above @ _polar(above)) / 2
    for _ in range(STEPS):
        inverse = inverse @ torch.baddbmm(eye, raised, inverse.expand_as(raised), beta=2, alpha=-1)
    share = eye - floor * inverse
    return share, level + 0 * share.sum((1, 2))


def _trace(square: Tensor) -> Tensor:
    return square.diagonal(dim1=1, dim2=2).sum(1)


def _polar(square: Tensor) -> Tensor:
    """Raise each singular value, which is at most 1, to 1.

    Each Newton-Schulz step is scaled for the least value that remains (Chen and Chow, 2014).
    """
    least = POLAR_LEAST
    for _ in range(STEPS):
        gain = min(POLAR_GAIN, (3 / (1 + least + least**2)) ** 0.5)
        linear, cubic = 1.5 * gain, -0.5 * gain**3
        square = torch.baddbmm(square, square, square.mT @ square, beta=linear, alpha=cubic)
        least = linear * least + cubic * least**3
    return square
