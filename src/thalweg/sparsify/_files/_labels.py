"""Numbering labels in the order of their first use. They stay text: 7 and 007 are two nodes."""

import itertools

import numpy as np

from thalweg.sparsify._coins import bits
from thalweg.sparsify._files._rows import Rows
from thalweg.sparsify._files._words import head, word_at
from thalweg.sparsify._machine import loop, prefetch

_SHORT, _AHEAD = 7, 16


@loop
def _fill_keys(text: np.ndarray, ends: np.ndarray, cells: np.ndarray, keys: np.ndarray) -> None:
    """A label of up to seven bytes, none of them NUL, is its own key. The rest get a hash < 0."""
    for i in range(len(cells)):
        begin, end = ends[cells[i]], ends[cells[i] + 1]
        key = head(text, begin, end - begin)
        while end - begin > 8:
            begin += 8
            key = bits(key, 0) ^ head(text, begin, end - begin)
        long = end - ends[cells[i]] > _SHORT
        keys[i] = np.int64(key) | -(2**63) if long else np.int64(key)


@loop
def _look_up(
    known: tuple[np.ndarray, ...], count: int, new: tuple[np.ndarray, ...], out: np.ndarray
) -> int:
    """Number the cells, adding those that are new; return how many labels there are then."""
    table, own_text, own_ends = known
    text, ends, cells, keys = new
    mask = len(table) - 1
    for i in range(len(cells)):
        prefetch(table, np.int64(bits(np.uint64(keys[i + _AHEAD]), 0)) & mask)
        begin, size = ends[cells[i]], ends[cells[i] + 1] - ends[cells[i]]
        slot = np.int64(bits(np.uint64(keys[i]), 0)) & mask
        while table[slot, 0] != 0:
            same = table[slot, 0] == keys[i]
            if same and size > _SHORT:
                first = own_ends[table[slot, 1]]
                same = own_ends[table[slot, 1] + 1] - first == size
                left = size
                while same and left > 0:
                    # From the end, where the first word may overlap the second.
                    left = max(0, left - 8)
                    same = word_at(own_text, first + left) == word_at(text, begin + left)
            if same:
                break
            slot = (slot + 1) & mask
        if table[slot, 0] == 0:
            table[slot, 0], table[slot, 1] = keys[i], count
            for j in range(size):
                own_text[own_ends[count] + j] = text[begin + j]
            own_ends[count + 1], count = own_ends[count] + size, count + 1
        out[i] = table[slot, 1]
    return count


class Labels:
    """The distinct labels so far."""

    def __init__(self) -> None:
        self._table = np.zeros((1, 2), np.int64)
        self._text, self._ends, self.count = np.empty(0, np.uint8), np.zeros(1, np.int64), 0

    def _number(self, text: np.ndarray, ends: np.ndarray, cells: np.ndarray) -> np.ndarray:
        keys, out = np.zeros(len(cells) + _AHEAD, np.int64), np.empty(len(cells), np.int64)
        _fill_keys(text, ends, cells, keys)
        known = self._table, self._text, self._ends
        self.count = _look_up(known, self.count, (text, ends, cells, keys), out)
        return out

    def number(self, rows: Rows, cells: np.ndarray) -> np.ndarray:
        """Return the number of the label in each of these cells, none of which may be empty."""
        most, size = self.count + len(cells), self._ends[self.count] + len(rows.text)
        if most >= len(self._ends) or size > len(self._text):
            text, ends, count = self._text, self._ends, self.count
            self._table = np.zeros((1 << (2 * most).bit_length(), 2), np.int64)
            self._text = np.empty(2 * size, np.uint8)
            self._ends, self.count = np.zeros(len(self._table) * 3 // 4 + 1, np.int64), 0
            self._number(text, ends, np.arange(count))
        return self._number(rows.text, rows.ends, cells)

    def names(self) -> list[str]:
        """Return the labels by number."""
        text, ends = self._text[: self._ends[self.count]].tobytes(), self._ends[: self.count + 1]
        return [text[begin:end].decode() for begin, end in itertools.pairwise(ends.tolist())]
