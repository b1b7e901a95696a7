"""The cosines between classification heads that the label correlations predict."""

from collections.abc import Iterable

import numpy as np
import scipy.sparse
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from thalweg.errors import InputError
from thalweg.probes._task_labels import check_classes, check_labels


def expected_alignment(
    labels: ArrayLike | Tensor, num_classes: Iterable[int], *, ignore_index: int = -100
) -> Tensor:
    """Return the cosines to expect between all heads' centred rows, once training has collapsed.

    They are the matrix square root of the covariance of the concatenated one-hot labels, scaled
    to a unit diagonal. As weight decay vanishes, that is exact for balanced independent tasks,
    and for two balanced binary tasks that agree on a share p, where it is
    ``(√p - √(1 - p)) / (√p + √(1 - p))``. Otherwise it is a heuristic, and it runs low at finite
    decay.

    Args:
        labels: Integers of shape (samples, tasks). Only samples with every label are used.
        num_classes: The number of classes of each task.
        ignore_index: The value that marks a missing label.

    Returns:
        A float64 square matrix with a row for each class, task after task. The row and the column
        of a class that no sample has, or that all have, are NaN.

    Raises:
        ValueError: If a label is out of range, or no sample has all labels.

    Example:
        >>> labels = torch.tensor([[0, 0], [1, 1]] * 9 + [[0, 1], [1, 0]])
        >>> expected_alignment(labels, [2, 2])[0].round(decimals=3).tolist()
        [1.0, -1.0, 0.5, -0.5]
    """
    classes = check_classes(num_classes)
    known = check_labels(labels, classes, ignore_index)
    known = known[(known >= 0).all(axis=1)]
    if not len(known):
        raise InputError("labels must have samples with a label for every task, got none.")
    columns = (known + np.cumsum([0, *classes[:-1]])).ravel()
    rows = np.arange(len(known)).repeat(len(classes))
    shape = len(known), sum(classes)
    one_hot = scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=shape)
    together = (one_hot.T @ one_hot).toarray() / len(known)
    shares = together.diagonal()
    values, vectors = np.linalg.eigh(together - np.outer(shares, shares))
    # The root would turn the rounding in a zero eigenvalue into 1e-8.
    root = (vectors * np.sqrt(np.where(values > 1e-13 * values[-1], values, 0))) @ vectors.T
    norms = np.sqrt(np.where((shares > 0) & (shares < 1), root.diagonal(), np.nan))
    device = labels.device if isinstance(labels, Tensor) else None
    return torch.as_tensor((root / np.outer(norms, norms)).clip(-1, 1), device=device)
