"""Partitions, held as arrays of labels from 0 up."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components


def first_places(labels: np.ndarray) -> np.ndarray:
    """Return where in the flattened array each label first stands."""
    places = np.full(int(labels.max()) + 1, labels.size)
    np.minimum.at(places, labels.ravel(), np.arange(labels.size))
    return places


def in_order(labels: np.ndarray) -> np.ndarray:
    """Return the same partition, numbered in order of first appearance."""
    return first_places(labels).argsort().argsort().astype(labels.dtype)[labels]


def orbits_of(permutations: Iterable[np.ndarray], size: int) -> np.ndarray:
    """Return each point's orbit. One permutation is held at a time, however many there are."""
    labels, count = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64), size
    for images in permutations:
        reached = labels[images]
        if (apart := reached != labels).any():
            ends = labels[apart], reached[apart]
            graph = coo_matrix((np.ones(len(ends[0]), bool), ends), shape=(count, count))
            # The same as "strong" for permutations, which can hang on repeated edges.
            count, merged = connected_components(graph, connection="weak")
            labels = merged[labels]
    return in_order(labels)


def distinct(values: np.ndarray) -> np.ndarray:
    """Return labels that are equal where the values are."""
    return np.unique(values, return_inverse=True)[1].reshape(values.shape)


def close(values: np.ndarray, tol: float) -> np.ndarray:
    """Return labels that change only at gaps above ``tol``.

    Rounding to a grid would split close neighbours.
    """
    levels, labels = np.unique(values, return_inverse=True)
    return np.concatenate([[0], np.cumsum(np.diff(levels) > tol)])[labels].reshape(values.shape)


def joined(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Return labels that are equal where all columns are. The others broadcast to the first."""
    rest = iter(columns)
    labels = distinct(next(rest))
    for column in rest:
        # Most columns split no class further, which can be seen without a sort.
        sample = np.empty(int(labels.max()) + 1, column.dtype)
        sample[labels] = column
        if (sample[labels] != column).any():
            other = distinct(column)
            labels = distinct(labels * (int(other.max()) + 1) + other)
    return labels
