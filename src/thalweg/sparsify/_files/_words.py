"""Text eight bytes at a time. The first byte is a word's lowest.

A word may reach past the bytes that are wanted, so every array of text has ``SPARE`` more.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from thalweg.sparsify._machine import part

SPARE = 8
_ONES, _HIGHS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), ir.IntType(64).as_pointer())


@intrinsic
def word_at(typing: Any, text: Any, at: Any) -> Any:
    """Return ``text[at : at + 8]`` as one number."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=1)

    return types.uint64(text, types.int64), emit


@intrinsic
def put_word(typing: Any, text: Any, at: Any, word: Any) -> Any:
    """Write a word over ``text[at : at + 8]``."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=1)

    return types.void(text, types.int64, types.uint64), emit


@intrinsic
def clear_bytes(typing: Any, word: Any) -> Any:
    """Return how many bytes at the start of a word are 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.lshr(builder.cttz(values[0], ir.IntType(1)(0)), values[0].type(3))

    return types.int64(types.uint64), emit


@part
def marks(word: np.uint64, byte: int) -> np.uint64:
    """Return a word that is 0 up to the first such byte, and not 0 there."""
    others = word ^ (_ONES * np.uint64(byte))
    return (others - _ONES) & ~others & _HIGHS


@part
def head(text: np.ndarray, at: int, count: int) -> np.uint64:
    """Return the first ``count`` bytes from ``at`` on, at least 1 and at most a word of them."""
    return word_at(text, at) & (~np.uint64(0) >> np.uint64(8 * max(0, 8 - count)))
