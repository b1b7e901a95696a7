"""Metrics for generated samples: the rate of copied training data, and the Frechet distance."""

import hashlib
import warnings

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from thalweg._checks import check_number
from thalweg.errors import InputError

# The maximum number of float64 values in a block of rows, and so in a block of distances.
_BLOCK = 2**24


def copy_rate(
    samples: Tensor | ArrayLike, train: Tensor | ArrayLike, *, ratio: float = 1 / 3
) -> float:
    """Return the fraction of samples that are far nearer to one training sample than to others.

    A sample is a copy if its Euclidean distance to the nearest training sample is under ``ratio``
    times that to the second nearest. Duplicates in ``train`` count once. A low rate is no
    guarantee of privacy: a flipped or shifted copy is not found.

    Args:
        samples: ``[n, ...]``, on the same scale and with the same axes as ``train``.
        train: ``[m, ...]``, with at least two distinct rows.
        ratio: Above 0, and at most 1.

    Raises:
        ValueError: If the shapes differ, or a value is not finite.

    Example:
        >>> copy_rate([[0.1], [0.5]], [[0.0], [1.0], [0.0]])
        0.5
    """
    check_number("ratio", ratio, positive=True)
    if ratio > 1:
        raise InputError(f"ratio must be at most 1, got {ratio!r}.")
    made, real = _array("samples", samples, least=1), _array("train", train, least=2)
    _check_alike(made, real)
    made, real = made.reshape(len(made), -1), real.reshape(len(real), -1)
    # Adding 0 gives -0.0 the bytes of 0.0.
    distinct = list(
        {hashlib.sha256((row + 0).tobytes()).digest(): i for i, row in enumerate(real)}.values()
    )
    if len(distinct) < 2:
        raise InputError("train must have at least 2 distinct rows, got 1.")
    # Centre the data, or a common offset would swamp the distances in the inner products.
    centre, copies = real.mean(0, dtype=np.float64), 0
    step = max(1, min(_BLOCK // real.shape[1], int(_BLOCK**0.5)))
    for start in range(0, len(made), step):
        block = torch.from_numpy(made[start : start + step] - centre)
        nearest = block.new_full((len(block), 2), torch.inf)
        for first in range(0, len(distinct), step):
            others = torch.from_numpy(real[distinct[first : first + step]] - centre)
            nearest = torch.cat([nearest, torch.cdist(block, others)], 1).topk(2, largest=False)[0]
        copies += int((nearest[:, 0] < ratio * nearest[:, 1]).sum())
    return copies / len(made)


def frechet_distance(a: Tensor | ArrayLike, b: Tensor | ArrayLike) -> float:
    """Return ``|mean_a - mean_b|^2 + tr(C_a + C_b - 2 (C_a C_b)^(1/2))`` of two sets of features.

    The covariances are unbiased, and all is in float64. It is exact with fewer rows than columns.
    Copies of the training data score well on it, so report :func:`copy_rate` beside it.

    Args:
        a: ``[n, d]``, with ``n`` at least 2.
        b: ``[m, d]``, with ``m`` at least 2.

    Raises:
        ValueError: If the shapes are not those, or a value is not finite.

    Example:
        >>> round(frechet_distance([[0.0], [2.0]], [[3.0], [5.0]]), 9)
        9.0
    """
    sets = [_array("a", a, least=2), _array("b", b, least=2)]
    if sets[0].ndim != 2 or sets[0].shape[1:] != sets[1].shape[1:]:
        shapes = " and ".join(str(list(one.shape)) for one in sets)
        raise InputError(f"a and b must be features of shapes [n, d] and [m, d], got {shapes}.")
    means = [one.mean(0, dtype=np.float64) for one in sets]
    # C = R^T R, and the root's trace is the sum of the singular values of R_a R_b^T.
    r_a, r_b = (
        np.asarray(np.linalg.qr((one - mean) / (len(one) - 1) ** 0.5, mode="r"))
        for one, mean in zip(sets, means, strict=True)
    )
    traces = np.square(r_a).sum() + np.square(r_b).sum() - 2 * np.linalg.norm(r_a @ r_b.T, "nuc")
    return float(np.square(means[0] - means[1]).sum() + max(traces, 0))


def _array(name: str, values: Tensor | ArrayLike, *, least: int) -> np.ndarray:
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = torch.stack(list(values))
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim < 2 or len(array) < least or not array.size:
        raise InputError(
            f"{name} must be numbers of shape [n, ...] with n at least {least}, got "
            f"{array.dtype} of shape {list(array.shape)}."
        )
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite, got NaN or infinity.")
    return array


def _check_alike(made: np.ndarray, real: np.ndarray) -> None:
    """Check the axes and the scale, since a mismatch in either would hide every copy."""
    axes = [[size for size in one.shape[1:] if size > 1] for one in (made, real)]
    flat = 2 in (made.ndim, real.ndim) and made[0].size == real[0].size
    if axes[0] != axes[1] and not flat:
        raise InputError(
            f"samples must have the axes of train, {list(real.shape[1:])}, got "
            f"{list(made.shape[1:])}. A pipeline's arrays have their channels last."
        )
    ranges = [(float(one.min()), float(one.max())) for one in (made, real)]
    scales = {_pixel_scale(*one) for one in ranges}
    if len(scales) > 1 and None not in scales:
        warnings.warn(
            "samples lie from {:g} to {:g}, and train from {:g} to {:g}. On another scale no copy "
            "is found.".format(*ranges[0], *ranges[1]),
            stacklevel=3,
        )


def _pixel_scale(low: float, high: float) -> tuple[int, int] | None:
    """Return the standard pixel range that these values nearly fill, or None."""
    for least, most in ((0, 1), (-1, 1), (0, 255)):
        if max(abs(low - least), abs(high - most)) <= 0.15 * (most - least):
            return least, most
    return None
