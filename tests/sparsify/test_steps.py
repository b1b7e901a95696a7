"""Each step, and the whole stream, against the reference."""

import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sparsify import reference
from thalweg.sparsify import GraphSparsifier, HypergraphSparsifier, _index, _solver
from thalweg.sparsify._cholesky import Cholesky
from thalweg.sparsify._coins import coins, make_key
from thalweg.sparsify._edges import NODE, PAIRS, Edges, offsets
from thalweg.sparsify._forest import scales
from thalweg.sparsify._reduce import pivotal_draw, solve_rate
from thalweg.sparsify._sketch import leverages, make_sketch
from thalweg.sparsify._tiles import tiled


def edges_of(items, weights, *, hyper=False):
    starts = offsets(np.array([len(nodes) for nodes in items])) if hyper else PAIRS
    return Edges.exact(starts, np.concatenate(list(items)).astype(NODE), np.array(weights, float))


def slow_stream(n, budget, items, weights, *, hyper):
    """The method in plain Python. It shares only the coins and the sketch with the library."""
    store, degrees, sketch, rate, reductions = {}, np.zeros(n), None, None, 0

    def reduce(count, key):
        edges = edges_of(store, [w for w, _ in store.values()], hyper=hyper)
        sketch = make_sketch(edges, n, key)
        scores = np.minimum(1, leverages(sketch, edges))
        rate = reference.rate_for(scores, count)
        own = [sum(w for nodes, (w, _) in store.items() if node in nodes) for node in range(n)]
        groups = [min(nodes, key=own.__getitem__) for nodes in store]
        chances, tosses = np.minimum(1, rate * scores), coins(make_key(key, 1), len(store) + n)
        entries, kept = list(store.items()), {}
        for edge in reference.pivotal(groups, chances, tosses.__getitem__):
            (nodes, (w, s)), p = entries[edge], chances[edge]
            kept[nodes] = [w / p, s / p + (w / p) ** 2 * (1 - p)]
        return kept, sketch, rate

    tosses = coins(make_key(0, "arrivals"), len(weights))
    for seen, (item, w) in enumerate(zip(items, weights, strict=True), 1):
        nodes = tuple(sorted(set(map(int, item))))
        if len(nodes) < 2 or not w:
            continue
        degrees[list(nodes)] += w
        if nodes in store:
            store[nodes][0] += w
            continue
        p = (
            1
            if sketch is None
            else rate * leverages(sketch, edges_of([nodes], [w], hyper=hyper))[0]
        )
        if tosses[seen - 1] < (p := min(1, p)):
            store[nodes] = [w / p, (w / p) ** 2 * (1 - p)]
        if len(store) == 4 * budget:
            store, sketch, rate = reduce(2 * budget, make_key(0, "reduce", seen))
            reductions += 1
    assert reductions >= 2
    final, _, _ = reduce(budget, make_key(0, "result", len(weights)))
    return reference.match_degrees(final, degrees, 40 if hyper else 20)


@pytest.mark.parametrize("hyper", [False, True])
def test_a_stream_matches_the_reference_over_several_reductions(hyper):
    n, budget = (40, 400) if hyper else (100, 600)
    items, weights = reference.random_items(n, 12_000, hyper=hyper)
    sparsifier = (HypergraphSparsifier if hyper else GraphSparsifier)(n, budget=budget)
    found = reference.as_dict(sparsifier.update(items, weights).result())
    assert found == pytest.approx(slow_stream(n, budget, items, weights, hyper=hyper), rel=1e-6)


def test_the_sketch_has_the_mean_that_its_formula_promises():
    pairs = np.concatenate([reference.clique(12), reference.clique(12, 12), [[0, 12], [1, 13]]])
    weights = np.random.default_rng(0).lognormal(0, 1, len(pairs))
    graph, probes = reference.adjacency(25, pairs, weights), reference.clique(24)
    sketches = [make_sketch(edges_of(pairs, weights), 25, make_key(seed)) for seed in range(150)]
    (u, v), degrees, rows = probes.T, graph.sum(1), np.array(sketches)
    far = ((rows[:, u, :8] - rows[:, v, :8]) ** 2).sum(2) / weights.sum()
    local = 1 / degrees[u] + 1 / degrees[v]
    scores = leverages(sketches[0], edges_of(probes, np.ones(len(probes))))
    assert scores == pytest.approx(local + far[0] + 3 * np.maximum(0, far[0] - 2 * local))
    found = local + far.mean(0)
    wanted = reference.resistances(graph)[u, v] + 2 * graph[u, v] / (degrees[u] * degrees[v])
    assert found == pytest.approx(wanted, rel=0.15)
    assert leverages(sketches[0], edges_of([(0, 24)], [1e-9])) == [np.inf]


def test_a_wide_hyperedge_scores_between_once_and_twice_its_worst_pair():
    pairs, weights = reference.random_items(60, 900, hyper=False)
    graph = reference.summed(pairs, weights)
    sketch = make_sketch(edges_of(graph, list(graph.values())), 60, make_key(0))
    for rank, most in ((32, 1), (50, 2)):
        worst = leverages(
            sketch, edges_of(probes := reference.clique(rank), np.ones(len(probes)))
        ).max()
        (score,) = leverages(sketch, edges_of([range(rank)], [1.0], hyper=True))
        assert 0.999 * worst <= score <= 1.001 * most * worst


@pytest.mark.parametrize("patience", [50, 1])
@pytest.mark.parametrize("shape", ["mixed", "thin cut", "path"])
def test_the_solver_meets_its_tolerance_in_energy(shape, patience, monkeypatch):
    monkeypatch.setattr(_solver, "_SAMPLE_STEPS", patience)
    pairs = {
        "mixed": reference.clique(80),
        "thin cut": np.concatenate([reference.clique(40), reference.clique(40, 40), [[3, 50]]]),
        "path": np.column_stack([np.arange(79), np.arange(1, 80)]),
    }[shape]
    weights = np.random.default_rng(0).uniform(1, 2, len(pairs))
    weights[-1] = 1e-7
    (scale,) = scales(edges_of(pairs, weights), 80)
    solver = _solver.Solver(scale.graph, 80, scale.forest, make_key(0))
    x, _ = solver.solve(solver.currents, absolute=1e-4)
    laplacian = reference.laplacian(reference.adjacency(80, pairs, scale.graph.weights))[1:, 1:]
    off = (x - x[0])[1:] - np.linalg.solve(laplacian, solver.currents[1:])
    assert np.vdot(off, laplacian @ off) < 3e-4


def test_the_factor_is_right_on_average_and_grows_when_it_must():
    pairs = reference.clique(6)
    weights = np.random.default_rng(0).lognormal(0, 1, len(pairs))
    mean = np.zeros((5, 5))
    for seed in range(300):
        factor = Cholesky(edges_of(pairs, weights), 6, make_key(seed))
        answers = np.array([factor.solve(b) for b in np.eye(6)[1:] - np.eye(6)[0]])
        mean += np.linalg.inv(answers[:, 1:] - answers[:, :1]) / 300
    wanted = reference.laplacian(reference.adjacency(6, pairs, weights))[1:, 1:]
    assert mean == pytest.approx(wanted, abs=0.1)
    # One edge among many nodes leaves the least room.
    x = Cholesky(edges_of([(1, 70)], [2.0]), 99, make_key(0)).solve(np.eye(99)[1] - np.eye(99)[70])
    assert x[1] - x[70] == 0.5


@given(st.lists(st.floats(-150, 0), min_size=3, max_size=40), st.data())
def test_the_rate_spends_the_budget(powers, data):
    scores, count = 10.0 ** np.array(powers), data.draw(st.integers(1, len(powers) - 1))
    assert np.minimum(1, solve_rate(scores, count) * scores).sum() == pytest.approx(count)


def test_the_pivotal_draw_has_its_chances_and_an_exact_size():
    pairs = reference.clique(8)
    edges, scores = edges_of(pairs, np.ones(28)), np.random.default_rng(0).lognormal(0, 1, 28)
    chances, counts = np.minimum(1, solve_rate(scores, 12) * scores), np.zeros(28)
    for seed in range(3000):
        chosen = pivotal_draw(edges, chances, np.arange(8.0), make_key(seed))
        counts[chosen] += 1
        assert len(chosen) == 12
        assert (
            np.abs(np.bincount(pairs[chosen, 0], None, 7) - np.bincount(pairs[:, 0], chances)).max()
            < 1
        )
    assert counts / 3000 == pytest.approx(chances, abs=0.03)


def test_hyperedges_are_told_apart_when_all_hashes_collide(monkeypatch):
    monkeypatch.setattr(_index, "_hashes", lambda edges: np.zeros(len(edges) + 16, np.int64))
    items, weights = reference.random_items(7, 500, hyper=True)
    found = HypergraphSparsifier(7, budget=200).update(items, weights).result()
    assert reference.as_dict(found) == pytest.approx(reference.summed(items, weights))


@pytest.mark.parametrize("n", [2**14 + 1, 2**15, 2**15 + 1, 2**32 - 1])
def test_tiling_only_reorders_the_edges(n):
    generator = np.random.default_rng(0)
    pairs = np.concatenate([generator.integers(n, size=(3000, 2)), [[n - 1, n - 2], [0, 1]]])
    found = tiled(edges_of(pairs, np.arange(len(pairs))), n)
    order = found.weights.astype(int)
    assert sorted(order) == list(range(len(pairs))) != list(order)
    assert np.array_equal(found.nodes.reshape(-1, 2), pairs[order])


@pytest.mark.parametrize("hyper", [False, True])
def test_nothing_of_a_reduction_waits_for_the_cycle_collector(hyper):
    n, generator = 400, np.random.default_rng(0)
    pairs = (generator.integers(n, size=(20_000, 1)) + [0, 1] * np.arange(20_000)[:, None] % 19) % n

    def stream():
        kind = HypergraphSparsifier if hyper else GraphSparsifier
        kind(n, budget=2 * n).update(pairs).error_estimate()

    stream()
    gc.collect()
    gc.disable()
    try:
        stream()
        left = [one for one in gc.get_objects() if type(one) in (_solver.Solver, Cholesky)]
    finally:
        gc.enable()
    assert not left
