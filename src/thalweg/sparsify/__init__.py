"""One-pass spectral sparsifiers for graphs and hypergraphs."""

from thalweg.sparsify._api import Sparsified, sparsify
from thalweg.sparsify._error import spectral_error
from thalweg.sparsify._min_cut import MinCutSketch
from thalweg.sparsify._online import OnlineSampler
from thalweg.sparsify._sparsifier import GraphSparsifier, HypergraphSparsifier

__all__ = [
    "GraphSparsifier",
    "HypergraphSparsifier",
    "MinCutSketch",
    "OnlineSampler",
    "Sparsified",
    "sparsify",
    "spectral_error",
]
