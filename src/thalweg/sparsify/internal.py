"""What thalweg's other packages use of this one. It is no part of the public API."""

from thalweg.sparsify._coins import coins, make_key
from thalweg.sparsify._edges import NODE, PAIRS, Edges
from thalweg.sparsify._job import sparsify_file
from thalweg.sparsify._reduce import match_degrees, reduce_to, solve_rate
from thalweg.sparsify._sketch import leverages, make_sketch

__all__ = [
    "NODE",
    "PAIRS",
    "Edges",
    "coins",
    "leverages",
    "make_key",
    "make_sketch",
    "match_degrees",
    "reduce_to",
    "solve_rate",
    "sparsify_file",
]
