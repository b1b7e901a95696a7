"""Validation of the class counts and labels of several tasks."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike

from thalweg._checks import check_integer
from thalweg.errors import InputError


def check_classes(num_classes: Iterable[int]) -> tuple[int, ...]:
    """Return the number of classes of each task."""
    counts = tuple(num_classes) if isinstance(num_classes, Iterable) else ()
    if not counts:
        raise InputError(
            f"num_classes must list a number for each task, such as [10], got {num_classes!r}."
        )
    for task, count in enumerate(counts):
        check_integer(f"num_classes[{task}]", count, least=2)
    return tuple(map(int, counts))


def check_labels(
    labels: ArrayLike | torch.Tensor, classes: tuple[int, ...], ignore_index: int
) -> np.ndarray:
    """Return (samples, tasks) labels, with -1 where there is none."""
    check_integer("ignore_index", ignore_index, least=-(2**63))
    if isinstance(labels, list | tuple) and any(isinstance(one, torch.Tensor) for one in labels):
        # A loader gives one tensor a task. Taken for rows, a square batch would be transposed.
        raise InputError(
            "labels must be one tensor of shape (samples, tasks), got a list of tensors. If there "
            "is one for each task, pass torch.stack(labels, dim=1)."
        )
    given = torch.as_tensor(labels)
    if given.numel() and (given.is_floating_point() or given.is_complex()):
        raise InputError(f"labels must be whole numbers, got {given.dtype}. Pass labels.long().")
    rows = given.long().cpu().numpy()
    if rows.ndim == 1 and len(classes) == 1:
        rows = rows[:, None]
    if rows.shape[1:] != (len(classes),):
        raise InputError(
            f"labels must have shape (samples, {len(classes)}), a column for each task, got "
            f"{tuple(given.shape)}."
        )
    present = rows != ignore_index
    if (wrong := present & ((rows < 0) | (rows >= classes))).any():
        sample, task = np.argwhere(wrong)[0]
        raise InputError(
            f"The labels of task {task} must be from 0 to {classes[task] - 1}, or {ignore_index} "
            f"for none, got {rows[sample, task]} in row {sample}."
        )
    return np.where(present, rows, -1)
