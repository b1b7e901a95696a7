"""Reading files into arrays. These are apart from the package's exports, since they load NumPy."""

from thalweg._io._grid import Grid, listed, read_grid
from thalweg._io._layout import Reading
from thalweg._io._npy import NpyFile, check_no_columns, is_npy
from thalweg._io._room import allocate, check_memory

__all__ = [
    "Grid",
    "NpyFile",
    "Reading",
    "allocate",
    "check_memory",
    "check_no_columns",
    "is_npy",
    "listed",
    "read_grid",
]
