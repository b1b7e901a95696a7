"""The sparse step of AdamAR and AdagradAR as compiled loops, for tables on a CPU.

The step is bound by memory latency on scattered rows, so each loop prefetches them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from thalweg._compiled import kernel
from thalweg.optim._row_rule import Rule

_AHEAD, _LINE = 12, 64


def catch_up(
    table: Tensor, last_touch: Tensor, applied: Tensor, logs: Tensor, ids: Tensor, step: int
) -> None:
    """Apply the decay through ``step`` to rows ``ids``. The lookup reports ids out of range."""
    counters = last_touch.numpy(), applied.numpy(), logs.numpy()
    _catch_up(table.numpy(), *counters, ids.contiguous().numpy(), step)


def step(
    table: Tensor,
    moments: Sequence[Tensor],
    last_touch: Tensor,
    applied: Tensor,
    logs: Tensor,
    ids: Tensor,
    values: Tensor,
    rule: Rule,
) -> None:
    """Sum the ``values`` of equal ``ids``, and take the step on the rows that they touch."""
    # Each entry's index is packed into the low bits, since sort is much faster than argsort.
    bits = len(ids).bit_length()
    keys = (ids.numpy() << bits) | np.arange(len(ids))
    keys.sort()
    if len(keys) and not 0 <= keys[0] >> bits <= keys[-1] >> bits < len(table):
        raise IndexError(f"A sparse gradient names a row outside its table of {len(table)}.")
    rows = table.numpy(), moments[0].numpy(), moments[-1].numpy()
    counters = last_touch.numpy(), applied.numpy(), logs.numpy()
    entries = values.detach().numpy(), keys, bits
    numbers = np.array([rule.rate, rule.eps, 1 - rule.beta1, rule.beta2, rule.gain], rows[0].dtype)
    _step(*rows, *counters, *entries, rule.step, rule.alpha, numbers, len(moments) == 2)


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, word = cgutils.voidptr_t, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])
        return context.get_dummy_value()

    return types.void(types.intp), generate


@kernel()
def _prefetch_row(array: np.ndarray, row: int) -> None:
    """Start loading a row. This never faults, whatever the address."""
    start = np.intp(array.ctypes.data) + row * array.strides[0]
    for offset in range(0, min(array.strides[0], 8 * _LINE), _LINE):
        _prefetch(start + offset)


@kernel()
def _decay_row(table: np.ndarray, row: int, logs: np.ndarray, start: int, end: int) -> None:
    """Multiply a row by its decay from ``start`` idle steps to ``end``."""
    last = len(logs) - 1
    factor = table.dtype.type(math.exp(logs[min(end, last)] - logs[min(start, last - 1)]))
    for column in range(table.shape[1]):
        table[row, column] *= factor


@kernel(nogil=True)
def _catch_up(
    table: np.ndarray,
    last_touch: np.ndarray,
    applied: np.ndarray,
    logs: np.ndarray,
    ids: np.ndarray,
    step: int,
) -> None:
    for place in range(len(ids)):
        if place + _AHEAD < len(ids):
            _prefetch_row(table, ids[place + _AHEAD])
            _prefetch_row(last_touch, ids[place + _AHEAD])
            _prefetch_row(applied, ids[place + _AHEAD])
        row = ids[place]
        if 0 <= row < len(table) and applied[row] < step:
            _decay_row(table, row, logs, applied[row] - last_touch[row], step - last_touch[row])
            applied[row] = step


@kernel(nogil=True, error_model="numpy")
def _step(
    table: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    last_touch: np.ndarray,
    applied: np.ndarray,
    logs: np.ndarray,
    values: np.ndarray,
    keys: np.ndarray,
    bits: int,
    step: int,
    alpha: float,
    numbers: np.ndarray,
    averages: bool,
) -> None:
    rate, eps, blend, beta2, gain = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    width, mask = table.shape[1], (1 << bits) - 1
    grad = np.zeros(width, table.dtype)
    for place in range(len(keys)):
        if place + _AHEAD < len(keys):
            ahead = keys[place + _AHEAD]
            _prefetch_row(values, ahead & mask)
            _prefetch_row(table, ahead >> bits)
            _prefetch_row(means, ahead >> bits)
            _prefetch_row(squares, ahead >> bits)
            _prefetch_row(last_touch, ahead >> bits)
            _prefetch_row(applied, ahead >> bits)
        row, entry, touched = keys[place] >> bits, keys[place] & mask, False
        for column in range(width):
            grad[column] += values[entry, column]
        if place + 1 < len(keys) and keys[place + 1] >> bits == row:
            continue
        for column in range(width):
            touched |= grad[column] != 0
        if not touched:
            continue
        idle = step - 1 - last_touch[row]
        if alpha and applied[row] < step - 1:
            _decay_row(table, row, logs, applied[row] - last_touch[row], idle)
        last_touch[row] = applied[row] = step
        keep = table.dtype.type(max(0.0, 1 - alpha * idle))
        for column in range(width):
            squares[row, column] = beta2 * squares[row, column] + gain * grad[column] * grad[column]
        if averages:
            for column in range(width):
                means[row, column] += blend * (grad[column] - means[row, column])
                grad[column] = means[row, column]
        for column in range(width):
            update = rate * grad[column] / (np.sqrt(squares[row, column]) + eps)
            table[row, column] = keep * table[row, column] - update
            grad[column] = 0
