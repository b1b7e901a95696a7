"""The search kernel, which computes inner products and compares them within CPU registers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from thalweg._compiled import kernel

# 4 queries by 16 points fill eight 256-bit registers, and their 64 comparisons one integer.
_HEIGHT, _WIDTH = 4, 16
# The number of values in a tile of points, chosen so that it stays in the L1 cache.
_TILE = 2**12


@intrinsic
def _candidate_bits(_: Any, panels: Any, panel: Any, queries: Any, query: Any, bounds: Any) -> Any:
    """Return a bit for each of 4 queries and 16 points whose score is not above the query's bound.

    With ``P = panels[panel]``, of shape (r + 1, 16), query q's scores are ``q @ P[:r] + P[r]``. The
    queries are those from ``query`` on. It is written in LLVM's portable vector types, since no
    loop that numba vectorises keeps its sums in the registers.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, integer = ir.VectorType(ir.FloatType(), _WIDTH), ir.IntType(64)
        panels, queries, bounds = (
            context.make_array(signature.args[at])(context, builder, arguments[at])
            for at in (0, 2, 4)
        )
        rank, rows = builder.extract_value(queries.shape, 1), range(_HEIGHT)
        top = builder.mul(arguments[1], builder.add(rank, integer(1)))
        own = [builder.add(arguments[3], integer(row)) for row in rows]

        def panel_row(k: Any) -> Any:
            place = builder.gep(panels.data, [builder.mul(builder.add(top, k), integer(_WIDTH))])
            return builder.load(builder.bitcast(place, vector.as_pointer()), align=4)

        def repeated(array: Any, place: Any) -> Any:
            value = builder.load(builder.gep(array.data, [place]))
            one = builder.insert_element(vector(ir.Undefined), value, ir.IntType(32)(0))
            return builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), _WIDTH)(None))

        sums = [cgutils.alloca_once_value(builder, panel_row(rank)) for _ in rows]
        with cgutils.for_range(builder, rank) as loop:
            points = panel_row(loop.index)
            for query, total in zip(own, sums, strict=True):
                factor = repeated(queries, builder.add(builder.mul(query, rank), loop.index))
                term = builder.fmul(factor, points, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        bits = integer(0)
        for row, query, total in zip(rows, own, sums, strict=True):
            # Unordered, so that a score that overflowed to NaN is looked at too.
            under = builder.fcmp_unordered("<=", builder.load(total), repeated(bounds, query))
            found = builder.zext(builder.bitcast(under, ir.IntType(_WIDTH)), integer)
            bits = builder.or_(bits, builder.shl(found, integer(_WIDTH * row)))
        return bits

    return types.int64(panels, types.int64, queries, types.int64, bounds), build


@kernel(nogil=True, fastmath={"reassoc", "contract"})
def scan(
    points: np.ndarray,
    first: int,
    queries: np.ndarray,
    skip: np.ndarray,
    best: np.ndarray,
    ids: np.ndarray,
) -> None:
    """Insert the points that beat a query's worst into its sorted list.

    Args:
        points: (n, r), float32 or float64.
        first: The index of the first of them.
        queries: (m, r), of the same type.
        skip: For each query, an index to leave out.
        best: (m, count): the squared distances so far.
        ids: Their indices.
    """
    rank, last = points.shape[1], best.shape[1] - 1
    # |q|^2 + |z|^2 - 2 q.z cancels in float32, so it only selects candidates. With the norms
    # lowered by its worst rounding error it never exceeds the true distance, and no neighbour can
    # be missed.
    lower = 1 - (2 * rank + 8) * 2.0**-23
    height = -(-len(queries) // _HEIGHT) * _HEIGHT
    doubled, own = np.zeros((height, rank), np.float32), np.zeros(len(queries))
    bounds = np.full(height, -np.inf, np.float32)
    for i in range(len(queries)):
        for k in range(rank):
            doubled[i, k] = -2 * queries[i, k]
            own[i] += lower * np.float64(queries[i, k]) ** 2
        bounds[i] = best[i, last] - own[i] if best[i, last] else -np.inf
    panels = np.zeros((max(4, _TILE // (rank * _WIDTH)), rank + 1, _WIDTH), np.float32)
    for start in range(0, len(points), len(panels) * _WIDTH):
        size = min(len(panels) * _WIDTH, len(points) - start)
        for j in range(size):
            norm = 0.0
            for k in range(rank):
                panels[j // _WIDTH, k, j % _WIDTH] = points[start + j, k]
                norm += np.float64(points[start + j, k]) ** 2
            panels[j // _WIDTH, rank, j % _WIDTH] = lower * norm
        for top in range(0, height, _HEIGHT):
            for panel in range(-(-size // _WIDTH)):
                bits = _candidate_bits(panels, panel, doubled, top, bounds)
                while bits:
                    bit = trailing_zeros(bits)
                    bits &= bits - 1
                    i, j = top + bit // _WIDTH, start + panel * _WIDTH + bit % _WIDTH
                    if i >= len(queries) or j >= start + size or first + j == skip[i]:
                        continue
                    distance = 0.0
                    for k in range(rank):
                        distance += (np.float64(queries[i, k]) - np.float64(points[j, k])) ** 2
                    if distance >= best[i, last]:
                        continue
                    place = last
                    while place > 0 and best[i, place - 1] > distance:
                        best[i, place], ids[i, place] = best[i, place - 1], ids[i, place - 1]
                        place -= 1
                    best[i, place], ids[i, place] = distance, first + j
                    # Nothing beats a distance of 0, so further copies need no look.
                    bounds[i] = best[i, last] - own[i] if best[i, last] else -np.inf
