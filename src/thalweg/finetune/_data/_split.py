"""Choosing the held-out rows."""

import numpy as np

from thalweg.errors import InputError


def default_count(rows: int) -> int:
    """Return 2% of the rows, from 4 to 256, and never more than half."""
    return min(max(4, min(256, round(0.02 * rows))), rows // 2)


def hold_out(
    index: np.ndarray, wanted: int, *, divisible: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the rows withheld from training, and the indices of those to score.

    The choice goes by a hash of the content, so it does not depend on the seed or on the order of
    the file, and copies of a row fall on one side. A document, or all the rows of a prompt, is held
    out whole if that takes at most twice the rows wanted. Larger documents, which are
    ``divisible``, give single rows. Prompts do so only if each has over a tenth of the data.
    """
    if wanted >= len(index):
        raise InputError(
            f"--eval-rows {wanted} leaves nothing to train on: the data has {len(index)} rows."
        )
    most = min(2 * wanted, len(index) - 1)
    held = _whole_groups(index["document"], wanted, most)
    if wanted and not divisible and not held.any():
        groups, sizes = np.unique(index["document"], return_counts=True)
        if sizes.min() <= len(index) // 10:
            held = index["document"] == groups[sizes.argmin()]
    if (lacking := wanted - int(held.sum())) > 0 and (divisible or not held.any()):
        held[~held] = _whole_groups(index["content"][~held], lacking, most - int(held.sum()))
    if wanted and not held.any():
        rows, copies = np.unique(index["content"], return_counts=True)
        held = (index["content"] == rows[copies.argmin()]) & (len(rows) > 1)
    with_copies = np.isin(index["content"], index["content"][held])
    held = held if with_copies.all() else with_copies
    numbers = np.flatnonzero(held)
    by_content = numbers[np.argsort(index["content"][numbers], kind="stable")]
    return held, np.sort(by_content[:wanted])


def _whole_groups(keys: np.ndarray, wanted: int, most: int) -> np.ndarray:
    """Choose the rows of the lowest keys, until there are ``wanted`` and never over ``most``."""
    chosen, count = [], 0
    for group, size in zip(*np.unique(keys, return_counts=True), strict=True):
        if count >= wanted:
            break
        if count + size <= most:
            chosen.append(group)
            count += int(size)
    return np.isin(keys, np.array(chosen, dtype=keys.dtype))
