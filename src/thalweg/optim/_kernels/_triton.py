"""The update's kernels. ``_fused.py`` launches them, and ``_plain.py`` says what they compute.

Each tensor is passed as a pointer, followed by its strides. No kernel uses atomic sums, whose order
would vary, so replicas stay equal and a resumed run is reproducible.
"""

# Triton reads a parameter's annotation as its type, and its values are no Python objects.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

import triton
import triton.language as tl


@triton.jit
def _span(block, size: tl.constexpr):
    return block.to(tl.int64) * size + tl.arange(0, size)


@triton.jit
def _tile(pointer, down, across, rows, columns, height, width):
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    places = pointer + rows[:, None] * down + columns[None, :] * across
    return tl.load(places, inside, 0.0).to(tl.float32)


@triton.jit
def _product(left, right):
    # Three TF32 products give float32's precision, which is needed: clipping leaves a thousandth.
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def square_sums(
    gradient, g_matrix, g_row, g_column,
    scale, scale_matrix,
    row_sums, r_part, r_matrix,
    column_sums, c_part, c_matrix,
    height, width, SCALED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write one tile's sums of squares, along its rows and along its columns."""
    down, across, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows, columns = _span(down, TILE), _span(across, TILE)
    values = _tile(gradient + matrix * g_matrix, g_row, g_column, rows, columns, height, width)
    at = column_sums + down * c_part + matrix * c_matrix + columns
    tl.store(at, tl.sum(values * values, 0), columns < width)
    if SCALED:
        values *= tl.load(scale + matrix * scale_matrix + columns, columns < width, 0.0)[None, :]
    at = row_sums + across * r_part + matrix * r_matrix + rows
    tl.store(at, tl.sum(values * values, 1), rows < height)


@triton.jit
def project(
    gradient, g_matrix, g_row, g_column,
    row_scale, rs_matrix, column_scale, cs_matrix,
    thin, t_matrix, t_row, t_column,
    out, o_part, o_matrix,
    energy, e_part, e_matrix,
    height, width, rank,
    ENERGY: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    """Write some rows of ``u @ thin``, summed over one span of the columns."""
    part, matrix = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    rows, ranks = _span(tl.program_id(0), TILE), tl.arange(0, RANK)
    gradient += matrix * g_matrix
    thin += matrix * t_matrix
    of_rows = tl.load(row_scale + matrix * rs_matrix + rows, rows < height, 0.0)
    total = tl.zeros((TILE, RANK), tl.float32)
    squares = tl.zeros((TILE, TILE), tl.float32)
    for offset in range(0, SPAN, TILE):
        columns = part * SPAN + offset + tl.arange(0, TILE)
        of_columns = tl.load(column_scale + matrix * cs_matrix + columns, columns < width, 0.0)
        u = _tile(gradient, g_row, g_column, rows, columns, height, width)
        u = u * of_rows[:, None] * of_columns[None, :]
        total += _product(u, _tile(thin, t_row, t_column, columns, ranks, width, rank))
        if ENERGY:
            squares += u * u
    at = out + part * o_part + matrix * o_matrix + rows[:, None] * rank + ranks[None, :]
    tl.store(at, total, (rows[:, None] < height) & (ranks[None, :] < rank))
    if ENERGY:
        at = energy + part * e_part + matrix * e_matrix + rows
        tl.store(at, tl.sum(squares, 1), rows < height)


@triton.jit
def _noise(places, seed):
    """Return 16 random bits for each place. Philox would take as long as the memory traffic."""
    bits = places.to(tl.uint32) + seed.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = ((bits ^ (bits >> 15)) + seed.to(tl.uint32)) * 0x735A2D97
    return (bits ^ (bits >> 15)) & 0xFFFF


@triton.jit
def _to_bfloat16(exact, noise):
    bits = (exact.to(tl.uint32, bitcast=True) + noise) >> 16
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _to_float16(exact, noise):
    # The spacing is a power of two, and so is its inverse. Both are made of their exponents.
    exponent = (exact.to(tl.int32, bitcast=True) >> 23) & 0xFF
    exponent = tl.minimum(tl.maximum(exponent - 10, 127 - 24), 127 + 5)
    steps = exact * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    below = tl.floor(steps)
    up = noise.to(tl.float32) < (steps - below) * 65536.0
    spacing = (exponent << 23).to(tl.float32, bitcast=True)
    return ((below + up.to(tl.float32)) * spacing).to(tl.float16)


@triton.jit(do_not_specialize=["seed"])
def step(
    residuals, weights, w_matrix, w_row, w_column,
    gradient, g_matrix, g_row, g_column,
    row_scale, rs_matrix, column_scale, cs_matrix,
    left, l_matrix, l_row, l_column,
    right, r_matrix, r_row, r_column,
    factor, height, width, rank, lr, decay, seed,
    SCALED: tl.constexpr, CUT: tl.constexpr, RESIDUAL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    """Scale, clip, decay, update and round one tile, unless its matrix's factor is NaN."""
    rows, columns = _span(tl.program_id(1), ROWS), _span(tl.program_id(0), COLUMNS)
    matrix = tl.program_id(2).to(tl.int64)
    u = _tile(gradient + matrix * g_matrix, g_row, g_column, rows, columns, height, width)
    if SCALED:
        u *= tl.load(row_scale + matrix * rs_matrix + rows, rows < height, 0.0)[:, None]
        u *= tl.load(column_scale + matrix * cs_matrix + columns, columns < width, 0.0)[None, :]
    else:
        u = (u > 0).to(tl.float32) - (u < 0).to(tl.float32)
    if CUT:
        ranks = tl.arange(0, RANK)
        tall = _tile(left + matrix * l_matrix, l_row, l_column, rows, ranks, height, rank)
        wide = _tile(right + matrix * r_matrix, r_column, r_row, ranks, columns, rank, width)
        u -= _product(tall, wide)
    times = tl.load(factor + matrix + tl.zeros((1, 1), tl.int64))
    places = matrix * w_matrix + rows[:, None] * w_row + columns[None, :] * w_column
    moves = (rows[:, None] < height) & (columns[None, :] < width) & (times == times)
    exact = tl.load(weights + places, moves, 0.0).to(tl.float32)
    if RESIDUAL:
        rest = tl.load(residuals + places, moves, 0).to(tl.int32) * 256
        exact = (exact.to(tl.int32, bitcast=True) + rest).to(tl.float32, bitcast=True)
    exact = exact * decay - (lr * times) * u
    if RESIDUAL:
        half = (_noise(places, seed) & 0xFF) + 0x8000
        low = ((exact.to(tl.uint32, bitcast=True) + half) >> 8) & 0xFF
        tl.store(residuals + places, (low.to(tl.int32) - 128).to(tl.int8), moves)
        tl.store(weights + places, _to_bfloat16(exact, half), moves)
    elif weights.dtype.element_ty == tl.bfloat16:
        tl.store(weights + places, _to_bfloat16(exact, _noise(places, seed)), moves)
    elif weights.dtype.element_ty == tl.float16:
        tl.store(weights + places, _to_float16(exact, _noise(places, seed)), moves)
    else:
        tl.store(weights + places, exact, moves)


@triton.jit
def _exact(left, right):
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def _polar(square, least, most_gain, STEPS: tl.constexpr):
    low = tl.zeros((1, 1), tl.float32) + least
    for _ in range(STEPS):
        gain = tl.minimum(tl.sqrt(3.0 / (1.0 + low + low * low)), most_gain)
        linear, cubic = 1.5 * gain, -0.5 * gain * gain * gain
        square = linear * square + cubic * _exact(square, _exact(tl.trans(square), square))
        low = linear * low + cubic * low * low * low
    return square


@triton.jit
def clip(
    factor, f_matrix, f_row, f_column, rests, shares, levels,
    rank, least_level, least, most_gain, STEPS: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    """Take one small matrix through all of its iterations."""
    matrix, ranks = tl.program_id(0), tl.arange(0, RANK)
    lower = _tile(factor + matrix * f_matrix, f_row, f_column, ranks, ranks, rank, rank)
    eye = (ranks[:, None] == ranks[None, :]).to(tl.float32)
    gram = _exact(lower, tl.trans(lower))
    power = gram
    for _ in range(3):
        power = _exact(power, power)
    top = tl.sum(power * gram) / tl.maximum(tl.sum(power * eye), 1e-30)
    rest = tl.load(rests + matrix).to(tl.float32)
    level = tl.maximum(tl.maximum(rest, least_level * top), least_level * least_level)
    floor = tl.minimum(tl.sqrt(level), 1.0)
    above = _exact(lower, tl.trans(_polar(lower, least, most_gain, STEPS))) - floor * eye
    raised = floor * eye + (above + _exact(above, _polar(above, least, most_gain, STEPS))) * 0.5
    inverse = eye
    for _ in range(STEPS):
        inverse = _exact(inverse, 2.0 * eye - _exact(raised, inverse))
    share = eye - floor * inverse
    inside = (ranks[:, None] < rank) & (ranks[None, :] < rank)
    tl.store(shares + (matrix * rank + ranks[:, None]) * rank + ranks[None, :], share, inside)
    # Triton's maximum drops a NaN.
    tl.store(levels + matrix, level + 0.0 * (tl.sum(share) + rest))
