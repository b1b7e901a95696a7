"""Rays of the cone ``{p >= 0, C p >= 0}``, for a matrix C of cosines. Each sums to 1."""

import numpy as np

from thalweg._compiled import kernel

# A ray's 2 m constraints are the bits of one word.
MOST_ROWS = 32


@kernel()
def _bits(word: int) -> int:
    """Count the set bits, in the form that the compiler turns into one instruction."""
    count = 0
    while word:
        count, word = count + 1, word & (word - 1)
    return count


@kernel()
def _held_by_two(tight: np.ndarray, shared: int) -> bool:
    """Whether no third ray has all the tight constraints that two of them share."""
    holders = 0
    for ray in range(len(tight)):
        holders += (tight[ray] & shared) == shared
    return holders <= 2


@kernel()
def _cut(
    rays: np.ndarray, tight: np.ndarray, row: np.ndarray, bit: int, tol: float, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rays that are left under ``row . p >= 0``; none if there are over ``most``."""
    count, size = rays.shape
    slack, below, n_below = np.zeros(count), np.empty(count, np.int64), 0
    for a in range(count):
        for j in range(size):
            slack[a] += row[j] * rays[a, j]
        if slack[a] < -tol:
            below[n_below], n_below = a, n_below + 1
    # A ray that stays is its own pair.
    pairs = [(a, a) for a in range(count) if slack[a] >= -tol]
    for a in range(count):
        # Any m - 2 of just m - 1 tight constraints span a face, which then has no third ray.
        simple = _bits(tight[a]) == size - 1
        for i in range(n_below if slack[a] > tol and len(pairs) <= most else 0):
            shared = tight[a] & tight[below[i]]
            if _bits(shared) >= size - 2 and (simple or _held_by_two(tight, shared)):
                pairs.append((a, below[i]))
    total = len(pairs) if len(pairs) <= most else 0
    new_rays, new_tight = np.empty((total, size)), np.empty(total, np.int64)
    for i in range(total):
        a, b = pairs[i]
        share = 0.0 if a == b else slack[a] / (slack[a] - slack[b])
        other = 1.0 if a == b else -slack[b] / (slack[a] - slack[b])
        for j in range(size):
            new_rays[i, j] = share * rays[b, j] + other * rays[a, j]
        new_tight[i] = tight[a] & tight[b] | (bit if a != b or slack[a] <= tol else 0)
    return new_rays, new_tight if len(pairs) <= most else tight


@kernel()
def extreme_rays(cosines: np.ndarray, tol: float, most: int) -> tuple[np.ndarray, bool]:
    """Return the extreme rays by Double Description, and whether no stage exceeded ``most``."""
    size = len(cosines)
    rays, tight = np.zeros((size, size)), np.empty(size, np.int64)
    for i in range(size):
        rays[i, i], tight[i] = 1.0, ((1 << size) - 1) ^ (1 << i)
    for k in range(size):
        rays, tight = _cut(rays, tight, cosines[k], 1 << (size + k), tol, most)
        if len(rays) != len(tight):
            return rays, False
    return rays, size <= most


@kernel()
def mean_direction(rays: np.ndarray, cosines: np.ndarray, tol: float, out: np.ndarray) -> bool:
    """Sum into ``out`` the unit-length rays that do not map to 0. Return whether any exist."""
    alive = False
    for ray in range(len(rays)):
        square = 0.0
        for i in range(len(out)):
            overlap = 0.0
            for j in range(len(out)):
                overlap += cosines[i, j] * rays[ray, j]
            square += overlap * rays[ray, i]
        if square > tol:
            alive, scale = True, 1 / np.sqrt(square)
            for i in range(len(out)):
                out[i] += scale * rays[ray, i]
    return alive


def projected_rays(cosines: np.ndarray, tol: float) -> np.ndarray:
    """Return one ray for each gradient: its projection on the dual cone, by least squares."""
    from scipy.optimize import nnls

    values, vectors = np.linalg.eigh(cosines)
    # Adding tol here allows C p >= -tol p, as the same tolerance does in Double Description.
    root = np.sqrt(values.clip(0) + tol)[:, None] * vectors.T
    size = len(cosines)
    rays = np.eye(size) + [nnls(root, -column, maxiter=100 * size)[0] for column in root.T]
    return rays / rays.sum(1, keepdims=True)
