"""Spectral clustering of the digits on a dense similarity graph, and on its sparsifier."""

import numpy as np
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import spectral_clustering
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

from thalweg.sparsify import sparsify

points, digits = load_digits(return_X_y=True)
squares = pdist(points, "sqeuclidean")
similarity = squareform(np.exp(-10 * squares / np.median(squares)))

small = sparsify(similarity, clusters=10)

print(f"edges {len(squares)} -> {small.result.nnz // 2}")
print(f"estimated spectral error {small.sparsifier.error_estimate():.2f}")
for name, graph in {"whole": similarity, "sparsified": small.result}.items():
    found = spectral_clustering(graph, n_clusters=10, assign_labels="cluster_qr", random_state=0)
    print(f"{name}: adjusted Rand index {adjusted_rand_score(digits, found):.2f}")
