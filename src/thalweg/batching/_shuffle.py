"""A shuffle that is computed and not stored: a keyed bijection on ``range(size)``.

Resuming a run depends on this order, so it must never change.
"""

import math

import numpy as np

_GOLDEN = 0x9E3779B97F4A7C15
# A round mixes little where the halves have few values, so small sizes get more rounds.
_ROUNDS, _ROUNDS_IF_SMALL, _SMALL = 8, 32, 4096


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return the indices at these positions of a stream that permutes each epoch afresh.

    Example:
        >>> sorted(shuffled(np.arange(5, 10), size=5, seed=0).tolist())
        [0, 1, 2, 3, 4]
    """
    epochs, places = np.divmod(positions.astype(np.uint64), np.uint64(size))
    keys = _mix(_mix(np.array([seed], np.uint64) + np.uint64(_GOLDEN)) + _mix(epochs))
    found = _feistel(places, keys, size)
    # The network permutes a rectangle a little larger than size; walk on until back inside.
    outside = np.flatnonzero(found >= size)
    while len(outside):
        found[outside] = _feistel(found[outside], keys[outside], size)
        outside = outside[found[outside] >= size]
    return found.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, size: int) -> np.ndarray:
    # With two odd sides, only even permutations could come out.
    height = (math.isqrt(size) + 2) // 2 * 2
    sides = np.uint64(height), np.uint64(max(2, -(-size // height)))
    halves = list(np.divmod(values, sides[1]))
    for turn in range(_ROUNDS if size >= _SMALL else _ROUNDS_IF_SMALL):
        side, moved = sides[turn % 2], halves[turn % 2]
        shift = halves[1 - turn % 2] + keys
        shift += np.uint64((turn + 1) * _GOLDEN % 2**64)
        shift = _mix(shift)
        shift >>= np.uint64(32)
        shift *= side
        shift >>= np.uint64(32)
        moved += shift
        # The remainder by side: below it, the difference wraps round to a huge number.
        np.minimum(moved, moved - side, out=moved)
    return halves[0] * sides[1] + halves[1]


def _mix(bits: np.ndarray) -> np.ndarray:
    """Scramble 64-bit words in place, with SplitMix64's constants."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits
