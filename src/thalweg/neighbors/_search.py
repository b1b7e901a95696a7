"""Exact Euclidean search among the codes."""

import functools
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import threadpoolctl

from thalweg._checks import import_extra
from thalweg.neighbors._scan import scan

# The number of queries that share one pass over the points, and the fewest that justify a thread.
_GROUP, _FEWEST = 1024, 64
# The number of values that one call of the kernel scans. Ctrl-C is handled between calls.
_SLAB = 2**21
# The number of points that are sampled to detect duplicates.
_SAMPLE = 256

Found = tuple[np.ndarray, np.ndarray]


def nearest(points: np.ndarray, queries: np.ndarray, count: int, skip: np.ndarray) -> Found:
    """Return each query's squared distances and indices, nearest first, ties by index.

    Args:
        points: (n, r), float32 or float64.
        queries: (m, r), of the same type.
        count: How many to find. Places that cannot be filled have infinity and -1.
        skip: For each query, a point to leave out, or -1.
    """
    if len(queries) >= _GROUP and (kept := _without_spare_copies(points, count + 1)) is not None:
        local = np.where(np.isin(skip, kept), np.searchsorted(kept, skip), -1)
        best, ids = _scan_all(points[kept], queries, count, local)
        return best, np.where(ids < 0, -1, kept[ids])
    return _scan_all(points, queries, count, skip)


def _without_spare_copies(points: np.ndarray, most: int) -> np.ndarray | None:
    """Return the rows that keep up to ``most`` copies of each point; None if duplicates are few.

    The kernel must measure every tie exactly, which is slow, and a later copy can never win one.
    """

    def as_bytes(rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}").ravel()

    sample = points[:: max(1, len(points) // _SAMPLE)]
    if 10 * np.unique(as_bytes(sample), return_counts=True)[1].max() < len(sample):
        return None
    order = np.argsort(keys := as_bytes(points), kind="stable")
    spare = keys[order[most:]] == keys[order[:-most]]
    return np.sort(np.concatenate([order[:most], order[most:][~spare]]))


def _scan_all(points: np.ndarray, queries: np.ndarray, count: int, skip: np.ndarray) -> Found:
    best = np.full((len(queries), count), np.inf)
    ids = np.full(best.shape, -1, np.int64)
    workers = min(_threads(), len(queries) // _FEWEST) if len(queries) >= 2 * _FEWEST else 1
    size, step = min(_GROUP, -(-len(queries) // workers)), max(1, _SLAB // points.shape[1])

    def search(start: int) -> None:
        group = slice(start, start + size)
        for first in range(0, len(points), step):
            slab = points[first : first + step]
            scan(slab, first, queries[group], skip[group], best[group], ids[group])

    starts = range(0, len(queries), size)
    if workers == 1:
        for start in starts:
            search(start)
    else:
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(search, starts))
    return best, ids


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _threads() -> int:
    """Return as many threads as BLAS may use, since that is the limit that users know to set."""
    return min((library["num_threads"] for library in _blas().info()), default=1)


def import_faiss() -> ModuleType:
    """Import FAISS, or raise an error that says how to install it."""
    return import_extra("faiss", extra="faiss", purpose='backend="faiss"')


def nearest_by_faiss(
    points: np.ndarray, queries: np.ndarray, count: int, skip: np.ndarray
) -> Found:
    """Return what :func:`nearest` does, with FAISS's flat search choosing the points."""
    _, ids = import_faiss().knn(queries, points, count + 1)
    ids[ids == skip[:, None]] = -1
    distances = np.empty(ids.shape)
    for place, chosen in enumerate(ids.T):
        gaps = points[chosen] - queries
        distances[:, place] = np.einsum("ij,ij->i", gaps, gaps, dtype=np.float64)
    return shortest(np.where(ids < 0, np.inf, distances), ids, count)


def shortest(distances: np.ndarray, ids: np.ndarray, count: int) -> Found:
    """Return the nearest of each row's candidates, ties by index."""
    order = np.lexsort((ids, distances))[:, :count]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(ids, order, 1)
