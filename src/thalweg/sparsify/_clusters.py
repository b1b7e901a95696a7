"""How many clusters stand out from a sparsifier's error.

A cluster is an eigenvalue of ``D^-1/2 A D^-1/2`` near 1. Sampling with an error of e adds a band
of eigenvalues from -e to e that are only noise, and mixes their vectors into those near the band.
"""

import numpy as np
from scipy import sparse

from thalweg.sparsify._coins import Key

# By the theory of spiked matrices, an eigenvector this many times the band's edge out keeps about
# nine tenths of its square.
CLEARANCE = 1.8
_SPARE, _ROUNDS, _DEGREE = 8, 3, 8


def count_clusters(adjacency: sparse.csr_array, error: float, most: int, key: Key) -> int:
    """Return how many eigenvalues lie clear of the band of noise; from 1 to ``most``."""
    degrees = adjacency.sum(axis=1)
    used = np.flatnonzero(degrees)
    if not error or not len(used):
        return min(most, len(degrees))
    scale = sparse.diags_array(degrees[used] ** -0.5)
    # Chebyshev's polynomials stay small on [-1, 1], so all up to the band's edge goes there.
    half = (1 + min(error, 0.5)) / 2
    matrix = scale @ adjacency[used][:, used] @ scale
    shifted = (matrix + (1 - half) * sparse.eye_array(len(used))) / half
    basis = np.random.default_rng(int(key)).standard_normal((len(used), most + _SPARE))
    for _ in range(_ROUNDS):
        before, basis = basis, shifted @ basis
        for _ in range(_DEGREE - 1):
            before, basis = basis, 2 * (shifted @ basis) - before
        basis = np.linalg.qr(basis)[0]
    # These never exceed the true eigenvalues, so the count errs on the low side.
    values = np.linalg.eigvalsh(basis.T @ (matrix @ basis))
    return int(np.clip(np.sum(values > CLEARANCE * error), 1, most))
