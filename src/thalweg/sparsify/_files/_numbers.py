"""The numbers in many cells at once."""

import io

import numpy as np
from scipy.io import mmread

from thalweg._io import to_number
from thalweg.sparsify._files._rows import Rows
from thalweg.sparsify._machine import loop, multiply_add, part

_ZERO, _POINT, _COMMA, _PLUS, _MINUS, _E, _NEWLINE = b"0.,+-e\n"
# What stands in for a number that is still to be worked out: by SciPy, or one at a time.
_LONG, _ODD = -1.0, -2.0
# The powers of ten that are exact in float64.
_TENS = np.array([10**k for k in range(23)], float)
_FULL = 10**18


@part
def _digits(text: np.ndarray, at: int, end: int, value: int) -> tuple[int, int]:
    """Append digits to ``value``, which stays at ``_FULL`` or more once it is there."""
    while at < end and _ZERO <= text[np.uint64(at)] <= _ZERO + 9:
        at, value = at + 1, min(value, _FULL // 10) * 10 + (text[np.uint64(at)] - _ZERO)
    return at, value


@part
def _quotient(value: int, power: float) -> float:
    """Return ``value / power`` rounded once, or ``_LONG`` if it is too near a tie to tell."""
    high = float(value)
    first = high / power
    if value < 2**53:
        return first
    # The remainder of a rounded quotient is exact, so ``rest`` is off by only two roundings.
    rest = (multiply_add(-first, power, high) + (value - np.int64(high))) / power
    below, above = first + rest * (1 - 2.0**-40), first + rest * (1 + 2.0**-40)
    return below if below == above else _LONG


@loop
def _parse(
    text: np.ndarray, ends: np.ndarray, cells: np.ndarray, mark: int, out: tuple[np.ndarray, ...]
) -> int:
    """Read decimals of up to 18 digits. Copy other plain numbers to a list, and return its size."""
    values, listed = out
    size = 0
    for i in range(len(cells)):
        begin, end = ends[cells[i]], ends[cells[i] + 1]
        point, value = _digits(text, begin, end, 0)
        at, decimals = point, 0
        if at < end and text[at] == mark:
            at, value = _digits(text, at + 1, end, value)
            decimals = at - point - 1
        digits = point - begin + decimals
        if at == end and digits > 0 and value < _FULL and decimals < len(_TENS):
            values[i] = _quotient(value, _TENS[decimals])
            if values[i] != _LONG:
                continue
        if at + 1 < end and text[at] | 32 == _E:
            power = at + 1 + (text[at + 1] == _PLUS or text[at + 1] == _MINUS)
            at = _digits(text, power, end, 0)[0] if 0 < end - power < 4 else begin
        values[i] = _LONG if at == end and 0 < digits < 40 else _ODD
        if values[i] == _LONG:
            for j in range(begin, end):
                byte = text[np.uint64(j)]
                listed[np.uint64(size + j - begin)] = _POINT if byte == mark else byte
            size += end - begin + 1
            listed[size - 1] = _NEWLINE
    return size


def _numbers(rows: Rows, cells: np.ndarray, decimal: str, what: str) -> np.ndarray:
    values, listed = np.empty(len(cells)), np.empty(len(rows.text) + len(cells), np.uint8)
    if size := _parse(rows.text, rows.ends, cells, ord(decimal), (values, listed)):
        # SciPy's reader rounds correctly, and is several times as fast as NumPy's.
        long = np.flatnonzero(values == _LONG)
        header = f"%%MatrixMarket matrix array real general\n{len(long)} 1\n".encode()
        values[long] = mmread(io.BytesIO(header + listed[:size].tobytes()))[:, 0]
    for i in np.flatnonzero(values == _ODD):
        cell = rows.cell(cells[i])
        try:
            values[i] = to_number(cell, decimal)
        except ValueError as error:
            hint = "From networkx, use write_weighted_edgelist." if cell[0] == "{" else "Mend it."
            raise rows.error_at(cells[i], f"the {what} {error}. {hint}") from None
    return values


def read_weights(rows: Rows, cells: np.ndarray, decimal: str = ".") -> np.ndarray:
    """Return the weights in these cells, or name the first line that has none."""
    values = _numbers(rows, cells, decimal, "weight")
    for i in np.flatnonzero(~((values >= 0) & (values < np.inf)))[:1]:
        fault = "missing" if np.isnan(values[i]) else "negative" if values[i] < 0 else "infinite"
        cause = f"the weight {rows.cell(cells[i])[:40]!r} is {fault}."
        raise rows.error_at(
            cells[i], f"{cause} Give a finite one of at least 0, or remove the line."
        )
    return values


def read_nodes(rows: Rows, cells: np.ndarray, n_nodes: int) -> np.ndarray:
    """Return the nodes in these cells, which count from 1, as counted from 0."""
    values = _numbers(rows, cells, ".", "node")
    for i in np.flatnonzero(~((values >= 1) & (values <= n_nodes) & (values == np.floor(values))))[
        :1
    ]:
        cause = f"the node {rows.cell(cells[i])[:40]!r} is not a whole number from 1 to {n_nodes}."
        raise rows.error_at(cells[i], f"{cause} Mend it, or the header.")
    return values.astype(np.int64) - 1


@loop
def _last_marks(text: np.ndarray, ends: np.ndarray, cells: np.ndarray, out: np.ndarray) -> None:
    for cell in cells:
        for at in range(ends[cell], ends[cell + 1]):
            if text[at] == _POINT:
                out[0] = cell
                break
            if text[at] == _COMMA:
                thousands = ends[cell + 1] - at == 4 and at - ends[cell] < 4
                out[1 + (thousands and text[ends[cell]] != _ZERO)] = cell


def mark_witnesses(rows: Rows, cells: np.ndarray) -> dict[int, tuple[str, int]]:
    """Return, with its line, one cell of each kind that bears on the decimal mark."""
    _last_marks(rows.text, rows.ends, cells, found := np.full(3, -1))
    lines = rows.lines[np.searchsorted(rows.first, found, side="right") - 1] if len(rows) else found
    return {
        kind: (rows.cell(cell), int(lines[kind])) for kind, cell in enumerate(found) if cell >= 0
    }
