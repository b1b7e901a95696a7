"""Graphs in memory, in every form."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from thalweg.sparsify import sparsify

GRAPH = nx.les_miserables_graph()
NAMES, DENSE = list(GRAPH), nx.to_numpy_array(GRAPH)
INDEX = torch.tensor(np.stack(DENSE.nonzero()))


def test_every_matrix_gives_the_same_result_and_comes_back_in_its_type():
    wanted = sparsify(sparse.csr_array(DENSE), budget=160).result.toarray()
    frame = pd.DataFrame(DENSE, NAMES, NAMES)
    for source in (DENSE, DENSE.astype(int), torch.tensor(DENSE).float(), frame):
        back = sparsify(source, budget=160).like_source()
        assert type(back) is type(source) and np.allclose(np.asarray(back), wanted)
    assert list(back.index) == NAMES
    assert type(sparsify(sparse.coo_matrix(DENSE), budget=160).like_source()) is sparse.coo_matrix


@pytest.mark.parametrize("rows", [[[10, 11], [11, 12]], [[0, 1, 2], [1, 2, 1], [2, 0, 5]]])
def test_a_frame_that_may_be_edges_or_a_matrix_is_refused(rows):
    with pytest.raises(ValueError, match="may be an edge list or an adjacency matrix"):
        sparsify(pd.DataFrame(rows), budget=99)


def test_an_edge_index_is_not_doubled():
    weights = torch.tensor(DENSE[DENSE > 0]).float()
    index, back = sparsify((INDEX, weights), budget=999).like_source()
    assert torch.equal(index, INDEX) and torch.equal(back, weights)
    assert sparsify(INDEX, budget=999).like_source()[1].tolist() == [1.0] * len(weights)
    assert sparsify(INDEX.numpy(), budget=160).like_source()[0].shape == (2, 320)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiGraph])
def test_networkx_weights_go_by_name(kind):
    named = nx.Graph((u, v, {"scenes": w}) for u, v, w in GRAPH.edges(data="weight"))
    named.nodes["Javert"]["job"] = "inspector"
    back = sparsify(kind(named), budget=999, weight="scenes").like_source()
    assert type(back) is kind and back.nodes["Javert"] == {"job": "inspector"}
    assert (nx.to_numpy_array(back, NAMES, weight="scenes") == DENSE).all()
    assert sparsify(GRAPH, budget=999, weight=None).result.max() == 1


def test_a_frame_of_edges():
    edges = nx.to_pandas_edgelist(GRAPH)
    other = edges.set_axis(["a", "b", "scenes"], axis=1)
    for frame, weight in ((edges.assign(year=1862), "weight"), (other, "scenes")):
        back = sparsify(frame, budget=999, weight=weight).like_source()
        assert list(back) == list(frame)[:3]
        graph = nx.from_pandas_edgelist(back, *list(back))
        assert (nx.to_numpy_array(graph, NAMES, weight=weight) == DENSE).all()
    for source, options, words in [
        (other, {}, "Cannot tell"),
        (edges.rename(columns={"weight": "n"}), {}, "Cannot tell"),
        (edges.mask(edges == "Javert"), {}, "lacks one of its ends"),
        (GRAPH, {"weight": "scenes"}, "No edge has"),
        (DENSE, {"weight": None}, "weight is for"),
        (np.eye(2, dtype=int), {}, "may be an adjacency"),
        (INDEX.T, {}, r"of shape \(508, 2\)"),
        (-DENSE, {}, "at least 0"),
    ]:
        with pytest.raises(ValueError, match=words):
            sparsify(source, budget=999, **options)
