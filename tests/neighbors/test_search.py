import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from tests.neighbors.reference import smallest
from thalweg.neighbors import _search


def expected(points, queries, count, skip):
    squares = cdist(queries, points, "sqeuclidean")
    squares[skip[:, None] == np.arange(len(points))] = np.inf
    squares, ids = smallest(squares, count)
    return squares, np.where(np.isinf(squares), -1, ids)


@given(
    st.integers(1, 300),
    st.integers(1, 40),
    st.sampled_from([1, 3, 40, 200]),
    st.integers(0, 99),
    st.booleans(),
)
def test_any_search_is_exact_with_ties_by_index(monkeypatch, rows, asked, width, seed, threaded):
    for name, size in {"_FEWEST": 8, "_SLAB": 30_000, "_GROUP": 18}.items():
        monkeypatch.setattr(_search, name, size)
    monkeypatch.setattr(_search, "_threads", lambda: 1 + threaded)
    rng = np.random.default_rng(seed)
    points, queries = (rng.integers(-3, 4, (n, width)).astype("f4") for n in (rows, asked))
    count, skip = rng.integers(1, rows + 1), rng.integers(-1, rows, asked)
    found = _search.nearest(points, queries, count, skip)
    np.testing.assert_equal(found, expected(points, queries, count, skip))


def test_tight_clusters_far_from_the_centre_do_not_cancel():
    rng = np.random.default_rng(0)
    points = (rng.choice([-3e3, 3e3], (1500, 1)) + rng.normal(0, 0.1, (1500, 8))).astype("f4")
    skip = np.arange(300)
    squares, ids = _search.nearest(points, points[:300], 5, skip)
    true_squares, true_ids = expected(points, points[:300], 5, skip)
    assert (ids == true_ids).all() and squares == pytest.approx(true_squares, rel=1e-12)
    expanded = (points**2).sum(1) - 2 * points[:300] @ points.T
    assert np.mean(expanded.argmin(1) == skip) < 0.1


def test_copies_of_a_row_are_thinned_out_and_ties_still_go_by_index(monkeypatch):
    rng = np.random.default_rng(0)
    points = np.where(rng.random((1500, 1)) < 0.9, 1, rng.integers(-3, 4, (1500, 4))).astype("f4")
    queries, skip, scanned, scan = (
        points + (np.arange(1500) % 2)[:, None].astype("f4"),
        np.arange(1500),
        [],
        _search.scan,
    )
    monkeypatch.setattr(
        _search, "scan", lambda slab, *rest: (scanned.append(len(slab)), scan(slab, *rest))
    )
    found = _search.nearest(points, queries, 3, skip)
    np.testing.assert_equal(found, expected(points, queries, 3, skip))
    assert max(scanned) < 200


def test_float64_points_keep_digits_that_float32_lacks():
    rng = np.random.default_rng(0)
    points = rng.choice([-1e9, 1e9], (300, 1)) + rng.normal(size=(300, 3))
    found = _search.nearest(points, points, 3, skip := np.arange(300))
    assert (found[1] == expected(points, points, 3, skip)[1]).all()
