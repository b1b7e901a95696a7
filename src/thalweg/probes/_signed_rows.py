"""The rows ``z_i = y_i x_i`` that the margin tools work on: the user's, or the paper's sets."""

from typing import Any

import numpy as np
from scipy import sparse

from thalweg._checks import check_choice, check_integer
from thalweg.errors import InputError


def as_array(value: Any) -> np.ndarray:
    """Return an array, also for a tensor of any type on any device, or a sparse matrix."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu().to_dense()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    return value.toarray() if sparse.issparse(value) else np.asarray(value)


def as_numbers(name: str, value: Any) -> np.ndarray:
    """Return finite float64 numbers, or say what is wrong with them."""
    try:
        array = as_array(value)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its type is {array.dtype}")
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers, but {error}.") from error
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0].tolist()
        raise InputError(f"{name} must be finite, but {name}{place} is not.")
    return array


def signed_rows(X: Any, y: Any) -> np.ndarray:
    """Return ``X`` with the rows of the smaller label negated. Do not write to it."""
    rows, signs = rows_and_signs(X, y)
    return rows if y is None else rows * signs[:, None]


def rows_and_signs(X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return ``X``, and -1 for the rows of the smaller label and 1 for the others."""
    rows = as_numbers("X", X)
    if rows.ndim != 2 or not rows.size:
        raise InputError(f"X must have the shape (samples, features), got {rows.shape}.")
    if y is None:
        return rows, np.ones(len(rows))
    labels = as_array(y)
    if labels.shape not in ((len(rows),), (len(rows), 1)):
        raise InputError(f"y must have a label for each of {len(rows)} rows, got {labels.shape}.")
    try:
        classes, which = np.unique(labels.reshape(-1), return_inverse=True)
        missing = any(label is None or label != label for label in classes)
    except TypeError as error:
        raise InputError(f"y has missing labels, or ones of mixed types: {error}.") from error
    if missing:
        raise InputError("y has missing labels: drop those rows.")
    if len(classes) != 2:
        raise InputError(f"y must have exactly two classes, got {len(classes)}.")
    return rows, 2.0 * which - 1


def separable_data(kind: str, *, seed: int = 0) -> np.ndarray:
    """Return signed rows from one of the paper's families.

    Args:
        kind: The family. With batch size 1, Adam converges to the l2 solution on ``"rademacher"``
            (equal magnitudes within each row), to the l-infinity one on ``"shifted_diagonal"``, and
            to neither on ``"gaussian"`` (10 x 50, standard normal).
        seed: The random seed of ``"gaussian"``; the other families are fixed.

    Example:
        >>> separable_data("rademacher")[1].tolist()
        [2.0, 2.0, 2.0, -2.0]
    """
    check_choice("kind", kind, ("rademacher", "shifted_diagonal", "gaussian"))
    check_integer("seed", seed, least=0)
    if kind == "rademacher":
        return np.array([[1.0, 1, 1, 1], [2, 2, 2, -2], [3, 3, -3, -3], [4, -4, 4, -4]])
    if kind == "shifted_diagonal":
        return np.where(np.eye(4, dtype=bool), [1.0, 2.0, 4.0, 8.0], 0.1)
    return np.random.default_rng(seed).standard_normal((10, 50))
