"""Counter-based random numbers: a function of a key and a position, with no state to save."""

import hashlib

import numpy as np

from thalweg.sparsify._machine import loop, part

Key = np.uint64


def make_key(*parts: int | str | Key) -> Key:
    """Return a key for one purpose, such as ``make_key(seed, "draw", n_seen)``."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


@part
def bits(key: Key, position: int | np.int64) -> Key:
    """Return 64 random bits: an output of SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = key + np.uint64(position + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@part
def coin(key: Key, position: int) -> float:
    """Return a uniform number in [0, 1)."""
    return np.int64(bits(key, position) >> np.uint64(11)) * 2.0**-53


@loop
def _fill(key: Key, first: int, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = coin(key, first + i)


def coins(key: Key, count: int, first: int = 0) -> np.ndarray:
    """Return the uniform random numbers of ``count`` consecutive positions."""
    out = np.empty(count)
    _fill(key, first, out)
    return out
