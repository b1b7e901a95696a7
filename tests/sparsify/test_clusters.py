"""The clusters that a result keeps, and the minimum cut in little space."""

import networkx as nx
import numpy as np
import pytest
from scipy import sparse
from scipy.io import mmwrite
from sklearn.cluster import spectral_clustering
from sklearn.metrics import adjusted_rand_score
from typer.testing import CliRunner

from tests.sparsify.reference import clique
from thalweg.cli._app import app
from thalweg.sparsify import MinCutSketch, sparsify

GROUPS = np.arange(600) % 4


def blocks(across):
    return np.where(GROUPS[:, None] == GROUPS, 1, across) - np.eye(600)


def agreement(graph):
    found = spectral_clustering(graph, n_clusters=4, assign_labels="cluster_qr", random_state=0)
    return adjusted_rand_score(GROUPS, found)


@pytest.mark.parametrize(("across", "count"), [(0.0, 4), (0.02, 4), (0.7, 1)])
@pytest.mark.filterwarnings("ignore:Graph is not fully connected")
def test_the_count_says_whether_the_clusters_survive(across, count):
    small = sparsify(blocks(across), epsilon=0.5)
    assert small.sparsifier.resolved_clusters() == count
    assert (agreement(small.result) > 0.9) == (count == 4)


def test_clusters_chooses_a_size_that_keeps_them_or_says_that_none_will(tmp_path):
    assert sparsify(blocks(0.02), clusters=4).sparsifier.budget == 16 * 600
    small = sparsify(blocks(0.3), clusters=4)
    assert small.sparsifier.budget > 16 * 600 and agreement(small.result) > 0.98
    with pytest.raises(ValueError, match=r"No sparsifier .* keeps 4 clusters"):
        sparsify(blocks(0.9), clusters=4)
    with pytest.raises(ValueError, match="leave out budget"):
        sparsify(blocks(0.9), clusters=4, epsilon=0.5)
    mmwrite(tmp_path / "a.mtx", sparse.coo_array(blocks(0.3)), symmetry="symmetric")
    paths = [str(tmp_path / name) for name in ("a.mtx", "b.mtx")]
    out = CliRunner().invoke(app, ["sparsify", *paths, "--clusters", "4"]).stdout
    assert "at least 4" in out and f"{small.sparsifier.budget:,}" in out


@pytest.mark.parametrize("faint", [1e-3, 1.0])
def test_the_sketch_finds_a_thin_cut_or_the_exact_least_degree(faint):
    pairs = np.random.default_rng(0).permutation(clique(500))
    across = (pairs < 200).sum(1) == 1
    weights = np.where(across, faint, 1 + pairs.sum(1) / 500)
    sketch = MinCutSketch(500, epsilon=0.1).update(pairs, weights)
    value, side = sketch.min_cut()
    assert sketch.n_stored <= 8 * 500 / 0.1
    if faint == 1:
        assert value == pytest.approx(np.bincount(pairs.ravel(), weights.repeat(2)).min())
    else:
        assert side.sum() == 200 and value == pytest.approx(weights @ across, rel=0.1)


def test_a_graph_that_fits_has_its_exact_cut():
    graph = nx.convert_node_labels_to_integers(nx.k_core(nx.les_miserables_graph(), 6))
    edges = np.array(list(graph.edges(data="weight")))
    sketch = MinCutSketch(len(graph), epsilon=0.5).update(edges[:, :2], edges[:, 2])
    assert sketch.min_cut()[0] == nx.stoer_wagner(graph)[0]
