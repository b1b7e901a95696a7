"""The numba options of the kernels, and LLVM intrinsics for what numba cannot express.

A row is one float64 of a vector, or the ``COLUMNS`` of a matrix: a cache line, and two AVX
instructions. Numba would take its elements one at a time, as it cannot rule out an overlap.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from thalweg._compiled import kernel

# No kernel allocates, so none needs numba's reference counts, which would cost more than its work.
loop = kernel(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)
# A part of a loop: only kernels can call it.
part = kernel(
    error_model="numpy",
    _nrt=False,
    no_cfunc_wrapper=True,
    no_cpython_wrapper=True,
    forceinline=True,
)

COLUMNS = 8
_LINE = 64
_INT = ir.IntType(32)


def aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Return zeros that begin on a cache line, so that no row lies on two."""
    size = math.prod(shape)
    room = np.zeros(size + _LINE // 8)
    skip = -room.ctypes.data % _LINE // 8
    return room[skip : skip + size].reshape(shape)


class _Rows:
    """Emits the instructions for an intrinsic's arguments, which are given by position."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        self.kinds, self.values = signature.args, values
        self.width = COLUMNS if self.kinds[0].ndim == 2 else 1
        self.vector = ir.VectorType(ir.DoubleType(), self.width)

    def address(self, array: int, index: int) -> Any:
        context, builder = self.context, self.builder
        data = context.make_array(self.kinds[array])(context, builder, self.values[array]).data
        row = context.cast(builder, self.values[index], self.kinds[index], types.intp)
        return builder.gep(data, [builder.mul(row, row.type(self.width))])

    def pointer(self, array: int, index: int) -> Any:
        return self.builder.bitcast(self.address(array, index), self.vector.as_pointer())

    def load(self, array: int, index: int) -> Any:
        return self.builder.load(self.pointer(array, index), align=8)

    def add(self, row: Any) -> None:
        """Add the third argument times ``row`` to the row that the first two name."""
        builder, factor = self.builder, self.vector(None)
        for lane in range(self.width):
            factor = builder.insert_element(factor, self.values[2], _INT(lane))
        total = builder.fadd(self.load(0, 1), builder.fmul(factor, row))
        builder.store(total, self.pointer(0, 1), align=8)


@intrinsic
def add_row(typing: Any, y: Any, i: Any, factor: Any, x: Any, j: Any) -> Any:
    """Do ``y[i] += factor * x[j]``, for contiguous arrays of one width."""

    def emit(*call: Any) -> None:
        rows = _Rows(*call)
        rows.add(rows.load(3, 4))

    return types.void(y, i, types.float64, x, j), emit


@intrinsic
def add_difference(typing: Any, y: Any, i: Any, factor: Any, x: Any, j: Any, k: Any) -> Any:
    """Do ``y[i] += factor * (x[j] - x[k])``, for contiguous arrays of one width."""

    def emit(*call: Any) -> None:
        rows = _Rows(*call)
        rows.add(rows.builder.fsub(rows.load(3, 4), rows.load(3, 5)))

    return types.void(y, i, types.float64, x, j, k), emit


@intrinsic
def prefetch(typing: Any, x: Any, i: Any) -> Any:
    """Start to fetch the cache line in which ``x[i]``, a number or a row, begins."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array, byte = context.make_array(x)(context, builder, values[0]), cgutils.voidptr_t
        stride = builder.extract_value(array.strides, 0)
        first = builder.mul(context.cast(builder, values[1], i, types.intp), stride)
        kind = ir.FunctionType(ir.VoidType(), [byte, _INT, _INT, _INT])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte], kind)
        address = builder.gep(builder.bitcast(array.data, byte), [first])
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])

    return types.void(x, i), emit
