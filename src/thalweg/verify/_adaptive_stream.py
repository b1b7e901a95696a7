"""A stream of hyperedges that reads each held result, and adds weight where it is furthest off."""

import numpy as np
from scipy import linalg, sparse

from thalweg.sparsify import HypergraphSparsifier, spectral_error

_NODES, _RANK, _FIRST, _EACH = 80, 3, 8000, 120

Hypergraph = tuple[sparse.csr_array, np.ndarray]


def react_to_hypergraph(rounds: int, epsilon: float, hold: float) -> tuple[float, int]:
    """Return the worst error of any round, and the number of different results that were read."""
    generator = np.random.default_rng(0)
    sparsifier = HypergraphSparsifier(_NODES, epsilon=epsilon)
    exact = HypergraphSparsifier(_NODES, budget=2**40)
    wanted, errors, seen = np.ones(_NODES), [], set()
    for done in range(rounds):
        new = generator.choice(_NODES, (_EACH if done else _FIRST, _RANK), p=wanted / wanted.sum())
        truth, result = exact.update(new).result(), sparsifier.update(new).result(hold=hold)
        errors.append(spectral_error(truth, result))
        seen.add(result[1].tobytes())
        # The direction in which the result is lightest: more weight there makes it lighter still.
        x = np.append(0, linalg.eigh(_laplacian(result), _laplacian(truth))[1][:, 0])
        wanted = (x - x.mean()) ** 4 + x.var() ** 2 / 10
    return max(errors), len(seen)


def _laplacian(hypergraph: Hypergraph) -> np.ndarray:
    """Return the grounded Laplacian of the graph that joins all pairs in each hyperedge."""
    incidence, weights = hypergraph
    adjacency = (incidence.T @ sparse.diags_array(weights) @ incidence).toarray()
    return (np.diag(adjacency.sum(1)) - adjacency)[1:, 1:]
