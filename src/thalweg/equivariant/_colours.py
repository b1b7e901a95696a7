"""Colour refinement: (input, entry) pairs share a colour if a layer cannot tell them apart.

Real inputs are first divided by their channel's largest magnitude, so one tolerance serves all.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from thalweg.equivariant._action import Action
from thalweg.equivariant._labels import close, in_order, joined
from thalweg.equivariant._table import Band, table_of
from thalweg.equivariant._tuples import Tuples, tuples_of

# Two different multisets share a colour with a chance of at most 2 ** -_BITS.
_BITS = 80
_AT_ONCE = 2**22


def by_values(x: np.ndarray, tol: float) -> np.ndarray:
    """Return colours that are equal where all channels, the last axis, are."""
    return joined(close(x[..., channel], tol) for channel in range(x.shape[-1]))


def by_means(x: np.ndarray, source: Action, target: Action, tol: float) -> np.ndarray:
    """Return the colours after a layer that sees the input itself, and so only its means."""
    if (tuples := tuples_of(source, target)) is not None:
        return _on_tuples(x, tuples, np.mean, lambda values: by_values(values, tol))
    colours, used = np.empty((len(x), target.size), np.int64), 0
    for band in table_of(source, target).bands():
        own = joined(by_values(mean, tol) for mean in means(x, band))
        colours[:, band.entries], used = own + used, used + int(own.max()) + 1
    return in_order(colours)


def means(x: np.ndarray, band: Band) -> Iterator[np.ndarray]:
    """Yield for each orbit of the band its neighbourhoods' means: (inputs, entries, channels)."""
    for inputs in band.neighbours:
        step = max(1, _AT_ONCE // (inputs.size * x.shape[2]))
        yield np.concatenate([x[at : at + step, inputs].mean(2) for at in range(0, len(x), step)])


def by_multisets(colours: np.ndarray, source: Action, target: Action) -> np.ndarray:
    """Return the colours after a layer that can count each colour in each neighbourhood.

    Nothing is sorted: a multiset is known by the sum of random numbers that stand for its colours.
    """
    random, count = np.random.default_rng(0), int(colours.max()) + 1
    if (tuples := tuples_of(source, target)) is not None:
        # Sums wrap around at 2**64, so each word loses as many bits as the largest count has.
        words = math.ceil(_BITS / (64 - source.size.bit_length()))
        marks = random.integers(2**64, size=(count, words), dtype=np.uint64)[colours]
        return _on_tuples(marks, tuples, np.sum, lambda sums: joined(np.moveaxis(sums, -1, 0)))
    table = table_of(source, target)
    # Few enough bits that every sum of products is an integer which float64 holds exactly.
    bits = (53 - source.size.bit_length()) // 2

    def draw(size: int) -> np.ndarray:
        return random.integers(2**bits, size=size).astype(np.float64)

    sums: Iterable[np.ndarray] = (
        draw(count)[colours] @ draw(len(table.sizes))[table.pairs].T
        for _ in range(math.ceil(_BITS / (bits - 1)))
    )
    return in_order(joined(itertools.chain(sums, [table.rows])))


def _on_tuples(
    x: np.ndarray,
    tuples: Tuples,
    pool: Callable[..., np.ndarray],
    paint: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Colour by the closed form's terms, which determine the orbits' sums and follow from them."""
    n, inputs = tuples.n, len(x)
    by_pair, by_node, whole = [], [], x
    if tuples.reads == 1:
        by_node, whole = [x], pool(x, axis=1, keepdims=True)
    elif tuples.reads == 2:
        square = x.reshape(inputs, n, n, -1)
        by_pair, by_node = [square], [x[:, :: n + 1], pool(square, axis=2), pool(square, axis=1)]
        whole = pool(np.concatenate(by_node[:2], axis=-1), axis=1, keepdims=True)
    colours = paint(whole)
    if tuples.writes > 0:
        colours = joined([colours.repeat(n, axis=1), *map(paint, by_node)])
    if tuples.writes > 1:
        ends = colours[:, :, None] * (int(colours.max()) + 1) + colours[:, None]
        ways = [way for one in map(paint, by_pair) for way in (one, one.transpose(0, 2, 1))]
        colours = joined([ends, np.eye(n, dtype=bool), *ways]).reshape(inputs, n * n)
    return in_order(colours)
