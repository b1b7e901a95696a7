"""What holds for graphs and hypergraphs alike: input, windows, held results, online, and state."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse

from tests.sparsify import reference
from thalweg import sparsify as package
from thalweg.sparsify import (
    GraphSparsifier,
    HypergraphSparsifier,
    OnlineSampler,
    _store,
    spectral_error,
)

SAVED = Path(__file__).parents[1] / "formats" / "v1" / "sparsify"
both = pytest.mark.parametrize("kind", [GraphSparsifier, HypergraphSparsifier])
SUBJECTS = {
    "graph": lambda n, **o: GraphSparsifier(n, budget=3 * n, **o),
    "hypergraph": lambda n, **o: HypergraphSparsifier(n, budget=3 * n, **o),
    "graph_window": lambda n, **o: GraphSparsifier(n, budget=3 * n, window=40 * n, **o),
    "hypergraph_window": lambda n, **o: HypergraphSparsifier(n, budget=3 * n, window=40 * n, **o),
    "online": lambda n, **o: OnlineSampler(n, oversample=2, **o),
}
every = pytest.mark.parametrize("name", SUBJECTS)


def items_for(subject, n, m, seed=0):
    hyper = subject is not GraphSparsifier and not isinstance(subject, GraphSparsifier)
    return reference.random_items(n, m, hyper=hyper, seed=seed)


def exact(kind, n, items, weights=None):
    return kind(n, budget=10**9).update(items, weights).result()


def same(a, b):
    return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)


def test_every_class_that_streams_is_a_subject():
    streaming = {name for name in package.__all__ if hasattr(getattr(package, name), "update")}
    # The sketch gives a cut and no graph, and has no state to save; test_clusters.py has it.
    assert streaming - {"MinCutSketch"} == {type(make(5)).__name__ for make in SUBJECTS.values()}


@every
def test_chunks_results_and_resuming_change_nothing(name):
    whole, parts, other = SUBJECTS[name](40), SUBJECTS[name](40), SUBJECTS[name](40, seed=1)
    (items, weights), before = items_for(whole, 40, 4000), np.random.get_state()[1].copy()
    given, answers = weights.copy(), []
    decided = whole.update(items, weights)
    other.update(items, weights)
    for begin, end in ((0, 0), (0, 1), (1, 700), (700, 2500), (2500, 4000)):
        answers.append(parts.update(items[begin:end], weights[begin:end]))
        if name != "online":
            parts.result(), parts.error_estimate()
        np.savez(file := io.BytesIO(), **parts.state_dict())
        parts = SUBJECTS[name](40, seed=9)
        parts.load_state_dict(np.load(io.BytesIO(file.getvalue()), allow_pickle=False))
    assert same(parts.state_dict(), whole.state_dict()) and parts.n_seen == 4000
    if name == "online":
        assert np.array_equal(np.concatenate(answers), decided)
    else:
        found = [reference.as_dict(each.result()) for each in (whole, parts, other)]
        assert found[0] == found[1] != found[2]
    assert np.array_equal(weights, given) and np.array_equal(np.random.get_state()[1], before)


@every
def test_a_state_is_a_copy_and_a_bad_one_changes_nothing(name):
    subject = SUBJECTS[name](40)
    subject.update(*items_for(subject, 40, 2000))
    state = subject.state_dict()
    frozen = {key: np.copy(value) for key, value in state.items()}
    subject.load_state_dict(state)
    subject.update(*items_for(subject, 40, 2000, seed=1))
    now = subject.state_dict()
    for change, message in (
        ({"version": 2}, "version 2"),
        ({"n_nodes": 41}, "n_nodes=41"),
        ({"store_nodes": state["store_nodes"] + 40}, "damaged"),
        ({"store_weights": state["store_weights"][1:]}, "damaged"),
        ({"n_seen": -1}, "damaged"),
    ):
        with pytest.raises(ValueError, match=message):
            subject.load_state_dict(state | change)
    assert same(state, frozen) and same(subject.state_dict(), now)


@every
def test_a_state_of_version_1_still_opens(name):
    state, subject = dict(np.load(SAVED / f"{name}.npz", allow_pickle=False)), SUBJECTS[name](26)
    subject.load_state_dict(state)
    assert same({key: subject.state_dict()[key] for key in state}, state) and subject.n_seen == 1500
    items, weights = items_for(subject, 26, 1500)
    if name != "online":
        held = subject.result(hold=0.5)
        assert sorted(reference.as_dict(held).values()) == sorted(state["held_weights"])
        recent = slice(-int(state["window"]), None)
        assert spectral_error(exact(type(subject), 26, items[recent], weights[recent]), held) < 1.5
    subject.update(items, weights)
    assert subject.n_seen == 3000


@every
@pytest.mark.parametrize(
    ("edges", "weights", "message"),
    [
        ([[0, 1], [1, 5]], None, "from 0 to 4, got 5"),
        ([[0, 1], [-1, 2]], None, "got -1"),
        ([[0, 1], [2**32 + 1, 2]], None, "got 4294967297"),
        ([[0, 1.5]], None, "integers"),
        ([["a", "b"]], None, "integers"),
        ([0, 1], None, "shape|lists"),
        ([[0, 1], [1, 2]], [1, -1], "-1 at index 1"),
        ([[0, 1], [1, 2]], [np.nan, 1], "nan at index 0"),
        ([[0, 1], [1, 2]], [1, np.inf], "inf at index 1"),
        ([[0, 1], [1, 2]], [1e308, 1e308], "Scale them down"),
        ([[0, 1], [1, 2]], [1], "2 real numbers"),
    ],
)
def test_bad_input_is_refused_before_anything_changes(name, edges, weights, message):
    subject = SUBJECTS[name](5)
    subject.update([[0, 1]])
    before = subject.state_dict()
    with pytest.raises(ValueError, match=message):
        subject.update(edges, weights)
    assert same(subject.state_dict(), before)


@both
@pytest.mark.parametrize(
    ("n", "options", "message"),
    [
        (5, {}, "exactly one"),
        (5, {"budget": 10, "epsilon": 0.5}, "exactly one"),
        (5, {"budget": 9}, "at least twice"),
        (5, {"epsilon": 0}, "epsilon"),
        (5, {"epsilon": 50}, "at most 1"),
        (5, {"epsilon": 0.5, "window": 0}, "window"),
        (0, {"epsilon": 0.5}, "n_nodes"),
        (10**12, {"epsilon": 0.5}, "memory"),
    ],
)
def test_bad_options_are_refused(kind, n, options, message):
    with pytest.raises(ValueError, match=message):
        kind(n, **options)


@both
def test_within_the_budget_the_result_is_the_input(kind, monkeypatch):
    monkeypatch.setattr(_store, "_FIRST_ROOM", 4)
    items, weights = items_for(kind, 8, 3000)
    sparsifier = kind(9, epsilon=1e-6)
    assert reference.as_dict(sparsifier.result()) == {} and sparsifier.error_estimate() == 0
    result = sparsifier.update(items, weights).result()
    assert reference.as_dict(result) == pytest.approx(reference.summed(items, weights))
    assert (sparsifier.n_seen, sparsifier.error_estimate()) == (3000, 0)


@both
def test_lists_arrays_and_tensors_are_the_same_input(kind):
    pairs, weights = reference.clique(5), np.arange(10.0)
    tensors = (
        torch.tensor(pairs.T).T,
        torch.tensor(weights, dtype=torch.bfloat16, requires_grad=True),
    )
    forms = [
        (pairs.tolist(), list(range(10))),
        (np.asfortranarray(pairs, np.uint8), weights),
        tensors,
    ]
    for form in forms:
        assert reference.as_dict(exact(kind, 5, *form)) == reference.summed(pairs, weights)


def test_an_incidence_matrix_is_read_by_its_nonzeros_and_left_alone():
    matrix = sparse.csr_array(
        ([1.0, 2, 0, 1, 1, 1], [2, 0, 1, 3, 1, 3], [0, 3, 3, 6]), shape=(3, 4)
    )
    assert reference.as_dict(exact(HypergraphSparsifier, 4, matrix)) == {(0, 2): 1, (1, 3): 1}
    assert matrix.indices.tolist() == [2, 0, 1, 3, 1, 3]


@both
def test_the_error_is_within_epsilon_and_near_its_estimate(kind):
    items, weights = items_for(kind, 150, 40_000)
    sparsifier = kind(150, epsilon=0.5).update(items, weights)
    error = spectral_error(exact(kind, 150, items, weights), result := sparsifier.result())
    assert len(reference.as_dict(result)) == 2400 and sparsifier.n_stored < 4 * 2400
    assert 0.05 < error < 0.5 and 0.7 < sparsifier.error_estimate() / error < 1.5


@both
def test_a_short_window_is_exact_and_counts_ignored_items(kind):
    (items, weights), sparsifier = items_for(kind, 12, 900), kind(12, budget=30, window=25)
    for end in range(1, 900):
        sparsifier.update(items[end - 1 : end], weights[end - 1 : end])
        if end % 7 == 0:
            wanted = reference.summed(items[:end][-25:], weights[:end][-25:])
            assert reference.as_dict(sparsifier.result()) == pytest.approx(wanted)


@both
def test_a_long_window_forgets_heavy_edges_and_stays_small(kind):
    (old, heavy), (new, light) = items_for(kind, 40, 5000), items_for(kind, 39, 30_000, seed=1)
    sparsifier = kind(40, epsilon=0.5, window=30_000).update(old, 1e9 * heavy).update(new, light)
    error = spectral_error(exact(kind, 40, new, light), sparsifier.result())
    assert error < 0.5 and 0.5 < sparsifier.error_estimate() / error < 2
    assert sparsifier.n_stored < 12 * sparsifier.budget


def test_a_window_stays_small_on_a_stream_that_visits_one_group_after_another():
    generator = np.random.default_rng(0)
    pairs = np.concatenate(
        [generator.integers(8, size=(4000, 2)) + 8 * group for group in range(8)]
    )
    sparsifier = GraphSparsifier(64, epsilon=0.5, window=len(pairs)).update(pairs)
    assert sparsifier.n_stored < 12 * sparsifier.budget
    assert reference.error(reference.adjacency(64, pairs), sparsifier.result()) < 0.5


@both
@pytest.mark.parametrize("window", [None, 4000])
def test_a_held_result_changes_seldom_and_stays_close(kind, window):
    (items, weights), sparsifier = items_for(kind, 24, 6000), kind(24, budget=200, window=window)
    seen, before = [], None
    for end in range(500, 6001, 500):
        held = sparsifier.update(items[end - 500 : end], weights[end - 500 : end]).result(hold=0.5)
        if reference.as_dict(held) != before:
            seen.append(before := reference.as_dict(held))
            assert before == reference.as_dict(sparsifier.result())
        recent = slice(max(0, end - (window or end)), end)
        assert spectral_error(exact(kind, 24, items[recent], weights[recent]), held, steps=10) < 0.9
    assert 3 <= len(seen) <= 8
    with pytest.raises(ValueError, match="hold"):
        sparsifier.result(hold=-1)


@both
def test_no_hold_outlasts_a_change_of_components(kind):
    sparsifier = kind(4, budget=8, window=2).update([[0, 1], [2, 3]])
    sparsifier.result(hold=5)
    assert set(reference.as_dict(sparsifier.update([[1, 2]]).result(hold=5))) == {(1, 2), (2, 3)}
    sparsifier = kind(4, budget=8).update([[0, 1], [2, 3]])
    sparsifier.result(hold=5)
    assert len(reference.as_dict(sparsifier.update([[1, 2]], [1e-9]).result(hold=5))) == 3


@both
def test_online_decisions_sparsify_every_prefix(kind):
    (items, weights), sampler = items_for(kind, 50, 20_000), OnlineSampler(50, oversample=32)
    kept = sampler.update(items, weights)
    assert (
        sampler.n_kept == np.count_nonzero(kept) < 9000 and ((kept == 0) | (kept >= weights)).all()
    )
    for end in (30, 2000, 20_000):
        truth, sample = (exact(kind, 50, items[:end], each[:end]) for each in (weights, kept))
        assert spectral_error(truth, sample) < 0.5


def test_the_package_loads_no_torch_and_needs_no_extra():
    heavy = "{'torch', 'networkx', 'approx_chol'}"
    code = f"import sys, thalweg.sparsify; sys.exit(bool({heavy} & set(sys.modules)))"
    assert (
        subprocess.run(
            [sys.executable, "-c", code], cwd=Path(package.__file__).parents[2]
        ).returncode
        == 0
    )
