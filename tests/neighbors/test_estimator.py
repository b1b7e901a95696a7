import pickle
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

from tests.neighbors import reference
from thalweg._io import _room
from thalweg.neighbors import DenoisedNeighbors, _diagnosis
from thalweg.neighbors._spectrum import marchenko_pastur_median

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def sample(rows=300, columns=40, noise=0.3, strengths=(3, 2, 1, 0.6)):
    """Returns clean rows, and the same with noise."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(columns, len(strengths))))[0]
    clean = rng.normal(0, strengths, (rows, len(strengths))) @ basis.T
    return clean, clean + rng.normal(0, noise, clean.shape)


class Sliced:
    """Has only a shape and row slices, and remembers the longest."""

    def __init__(self, array):
        self.array, self.shape, self.longest = array, array.shape, 0

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        self.longest = max(self.longest, len(self.array[rows]))
        return self.array[rows]


def assert_same(found, expected, rel=1e-4):
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_allclose(found[0], expected[0], rtol=rel)


@pytest.mark.parametrize("ratio", [1e-4, 0.1, 0.5, 0.99, 1.0])
def test_the_median_of_pure_noise(ratio):
    assert marchenko_pastur_median(ratio) == pytest.approx(reference.median_of_noise(ratio), 1e-5)


@pytest.mark.parametrize("backend", ["auto", "faiss"])
@pytest.mark.parametrize("method", ["shrink", "project"])
@pytest.mark.parametrize("shape", [(300, 40), (70, 120)], ids=["tall", "wide"])
def test_it_matches_the_reference(shape, method, backend):
    queries, X = np.split(sample(*shape)[1], [10])
    rank, noise, transform = reference.fit(X, method)
    index = DenoisedNeighbors(3, method=method, backend=backend).fit(X)
    assert index.rank_ == rank >= 3 and index.noise_ == pytest.approx(noise, rel=1e-5)
    np.testing.assert_allclose(index.components_ @ index.components_.T, np.eye(rank), atol=1e-9)
    np.testing.assert_allclose(abs(index.transform(queries)), abs(transform(queries)), rtol=1e-4)
    assert_same(
        index.kneighbors(queries), reference.smallest(cdist(*map(transform, (queries, X))), 3)
    )
    among = cdist(transform(X), transform(X)) + np.diag(np.full(len(X), np.inf))
    assert_same(index.kneighbors(n_neighbors=7), reference.smallest(among, 7))


@pytest.mark.parametrize("backend", ["auto", "faiss"])
@pytest.mark.parametrize("shape", [(101, 40), (50, 80)], ids=["tall", "wide"])
def test_the_split_matches_the_paper(shape, backend):
    queries, X = np.split(sample(*shape)[1], [10])
    index = DenoisedNeighbors(rank=3, method="split", backend=backend).fit(X)
    first = np.isin(np.arange(len(X)), index._halves[0]["members"])
    assert first.sum() == len(X) // 2
    distances = reference.split_distances(X, queries, 3, first)
    assert_same(index.kneighbors(queries), reference.smallest(distances, 5))
    # More than either half has.
    among = reference.split_distances(X, X, 3, first) + np.diag(np.full(len(X), np.inf))
    assert_same(index.kneighbors(None, len(X) - 1), reference.smallest(among, len(X) - 1))
    plain = DenoisedNeighbors(rank=3, method="project").fit(X)
    np.testing.assert_array_equal(index.transform(queries), plain.transform(queries))
    other = DenoisedNeighbors(rank=3, method="split", random_state=1).fit(X)
    assert not np.array_equal(other.kneighbors(queries)[0], index.kneighbors(queries)[0])


@pytest.mark.parametrize(("shift", "factor"), [(1000, 1), (0, 1e-28), (0, 1e25)])
def test_float32_far_from_the_origin_or_in_any_unit_gives_the_same_answers(shift, factor):
    X = sample()[1]
    plain, moved = DenoisedNeighbors(1).fit(X), ((X + shift) * factor).astype("f4")
    index = DenoisedNeighbors(1).fit(moved)
    assert index.rank_ == plain.rank_ and index.noise_ / factor == pytest.approx(plain.noise_, 1e-3)
    distances, ids = index.kneighbors()
    assert_same((distances / factor, ids), plain.kneighbors(), rel=2e-3)
    assert index.diagnose().expected_recall == pytest.approx(plain.diagnose().expected_recall, 0.01)
    np.testing.assert_allclose(
        index.transform(moved) / factor, index.transform(moved.astype("f8")) / factor, atol=1e-5
    )


def test_constant_columns_do_not_count():
    X = sample()[1]
    plain = DenoisedNeighbors().fit(X)
    padded = DenoisedNeighbors().fit(np.hstack([X, np.full((len(X), 100), 0.1)]))
    assert padded.noise_ == pytest.approx(plain.noise_) == pytest.approx(0.3, rel=0.03)
    assert_same(padded.kneighbors(), plain.kneighbors())


@pytest.mark.parametrize("shape", [(60, 20), (25, 40)], ids=["tall", "wide"])
@pytest.mark.parametrize("batch_size", [1, 7])
def test_any_batch_size_and_anything_with_row_slices(shape, batch_size):
    X = sample(*shape)[1]
    index = DenoisedNeighbors(batch_size=batch_size).fit(rows := Sliced(X))
    assert_same(index.kneighbors(Sliced(X + 1)), DenoisedNeighbors().fit(X).kneighbors(X + 1))
    assert rows.longest == batch_size


@pytest.mark.parametrize("dtype", ["u1", "i8", ">f4", "f2"])
def test_other_types_of_number(dtype):
    X = np.round(sample()[1] * 10 + 100)
    found = DenoisedNeighbors().fit(X.astype(dtype, order="F")).kneighbors()
    assert_same(found, DenoisedNeighbors().fit(X).kneighbors())


def test_all_rows_are_used():
    X = np.random.default_rng(0).normal(size=(20_000, 16)).astype("f4")
    X[-1, 5] = 1000
    assert DenoisedNeighbors().fit(X).components_[0, 5] > 0.99


def test_a_memmap_is_never_held_whole(tmp_path):
    np.save(tmp_path / "x.npy", sample(20_000, 64)[1].astype("f4"))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    tracemalloc.start()
    index = DenoisedNeighbors(batch_size=256).fit(mapped)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert index.rank_ == 4 and max(peak, len(pickle.dumps(index))) < mapped.nbytes / 5


def test_raw_codes_of_a_large_file_go_to_the_disk(monkeypatch):
    monkeypatch.setattr(_room, "_IN_MEMORY", 100)
    X = sample()[1]
    with pytest.warns(UserWarning, match="raw data"):
        spilled, plain = (DenoisedNeighbors(noise=0).fit(rows) for rows in (Sliced(X), X))
    assert isinstance(spilled._codes.base, np.memmap) and plain._codes.base is None
    assert_same(pickle.loads(pickle.dumps(spilled)).kneighbors(), plain.kneighbors())


@pytest.mark.parametrize(
    ("X", "options"),
    [
        pytest.param(load_digits().data[:900], {}, id="clean digits"),
        pytest.param(sample()[1], {"noise": 0}, id="noise=0"),
        pytest.param(sample(columns=15)[1], {}, id="few columns"),
        pytest.param(sample(rows=16)[1], {}, id="few rows"),
        pytest.param(np.ones((30, 20)), {"noise": 1.0}, id="constant"),
    ],
)
def test_without_a_noise_floor_the_raw_data_is_searched(X, options):
    with pytest.warns(UserWarning, match="raw data is searched"):
        index = DenoisedNeighbors(**options).fit(X)
    assert index.rank_ == X.shape[1] and index.components_.shape == (X.shape[1],) * 2
    np.testing.assert_allclose(index.transform(X), X - X.mean(0), atol=1e-12)
    true = reference.smallest(cdist(X + 0.01, X), 5)[0]
    np.testing.assert_allclose(index.kneighbors(X + 0.01)[0], true, rtol=1e-4)
    found = index.diagnose()
    assert found.regime == "no_noise_floor"
    assert np.isnan([found.expected_recall, found.noise_ratio]).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_clean_data_of_low_rank_is_not_harmed(dtype):
    X = sample()[0].astype(dtype)
    with warnings.catch_warnings():
        # Rounding may or may not pass for a noise floor.
        warnings.filterwarnings("ignore", "No noise floor")
        index = DenoisedNeighbors().fit(X)
    assert_same(index.kneighbors(X + X), reference.smallest(cdist(X + X, X), 5))


@pytest.mark.parametrize("rows", [50, 100, 300])
def test_a_spectrum_that_falls_like_that_of_embeddings_is_searched_exactly(rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 384)) * np.exp(-np.arange(384) / 130)
    with pytest.warns(UserWarning, match="No noise floor"):
        found = DenoisedNeighbors(10).fit(X).kneighbors()[1]
    apart = np.linalg.norm(X[:, None] - X, axis=2)
    assert np.array_equal(found, apart.argsort(1)[:, 1:11])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(20, 20), (50, 50), (50, 384), (300, 16)], ids=str)
def test_a_true_floor_is_found_in_small_data(shape):
    for rng in map(np.random.default_rng, range(20)):
        X = rng.normal(size=shape) + 3 * rng.normal(size=(shape[0], 2)) @ rng.normal(
            size=(2, shape[1])
        )
        assert DenoisedNeighbors().fit(X).noise_ == pytest.approx(1, abs=0.25)


def test_pure_noise_keeps_one_component_and_says_so():
    X = sample(strengths=(0,))[1]
    with pytest.warns(UserWarning, match="No component stands out"):
        index = DenoisedNeighbors().fit(X)
    np.testing.assert_allclose(index.transform(X), (X - X.mean(0)) @ index.components_.T)
    found = index.diagnose()
    assert (index.rank_, found.expected_recall, found.regime) == (1, 0, "unrecoverable")


def test_a_given_noise_lifts_the_cap_and_a_given_rank_is_kept():
    X = sample(columns=20, noise=0.1, strengths=(1,) * 15)[1]
    index = DenoisedNeighbors(noise=0.1).fit(X)
    assert (index.rank_, index.noise_) == (15, pytest.approx(0.1))
    assert DenoisedNeighbors(rank=9).fit(sample()[1]).transform(sample()[1]).shape == (300, 9)
    assert DenoisedNeighbors(rank=2, noise=0).fit(X).diagnose().regime == "no_noise_floor"


@pytest.mark.parametrize("method", ["shrink", "split"])
@pytest.mark.parametrize(
    ("noise", "regime"), [(0.02, "recoverable"), (0.3, "partial"), (1.0, "unrecoverable")]
)
def test_the_diagnosis_foretells_the_recall(noise, regime, method, monkeypatch):
    monkeypatch.setattr(_diagnosis, "_BLOCK", 2000)
    clean, noisy = (np.split(one, [800]) for one in sample(1600, 48, noise, (1,) * 8))
    index = DenoisedNeighbors(1, method=method).fit(noisy[0])
    for queries, apart in (
        (noisy[1], cdist(clean[1], clean[0])),
        (None, cdist(clean[0], clean[0]) + 1e9 * np.eye(800)),
    ):
        recall = np.mean(index.kneighbors(queries)[1][:, 0] == apart.argmin(1))
        found = index.diagnose(queries)
        assert found.expected_recall == pytest.approx(recall, abs=0.05) and found.regime == regime
        ratio = noise * 8**0.25 / np.median(apart.min(1))
        # The ratio is that within the directions that were kept.
        assert found.noise_ratio == pytest.approx(ratio, 0.1) or index.rank_ < 8 < 10 * ratio
        assert found == index.diagnose(queries)


def test_a_row_is_left_out_of_its_own_list_but_its_copy_is_not():
    X = np.repeat(sample(40)[1], 2, axis=0)
    distances, ids = DenoisedNeighbors(1, rank=3).fit(X).kneighbors()
    assert (ids[:, 0] == np.arange(80) ^ 1).all() and distances.max() < 1e-6


def test_the_graph_holds_the_neighbours():
    index = DenoisedNeighbors(3).fit(X := sample()[1])
    distances, ids = index.kneighbors(X[:9] + 1)
    graph = index.kneighbors_graph(X[:9] + 1, mode="distance").toarray()
    assert graph.shape == (9, 300) and (np.take_along_axis(graph, ids, 1) == distances).all()
    joined = index.kneighbors_graph(n_neighbors=2).toarray()
    assert (joined.sum(1) == 2).all() and not joined.diagonal().any()
    assert (index.set_output(transform="pandas").kneighbors(X[:9] + 1, 3, False) == ids).all()


def test_bad_input_names_its_cause(monkeypatch):
    index = DenoisedNeighbors(batch_size=64).fit(X := sample()[1])
    holed = X.copy()
    holed[200, 7] = np.nan
    monkeypatch.setitem(sys.modules, "faiss", None)
    for call, message in [
        (lambda: index.fit(holed), r"X\[200, 7\] is NaN"),
        (lambda: index.kneighbors(holed), r"X\[200, 7\] is NaN"),
        (lambda: index.diagnose(holed), r"X\[200, 7\] is NaN"),
        (lambda: index.fit(np.ma.masked_invalid(holed)), "masked entries"),
        (lambda: index.fit(sparse.csr_array(X)), "Sparse input"),
        (lambda: index.kneighbors(X * 1e60), "too far"),
        (lambda: index.kneighbors(X, 301), "n_neighbors=301 is more than the 300"),
        (lambda: index.kneighbors(None, 300), "more than the 299 .* its own list"),
        (lambda: index.kneighbors(X[:, 1:]), "39 features"),
        (lambda: index.kneighbors_graph(mode="near"), "mode must be one of"),
        (lambda: DenoisedNeighbors(rank=41).fit(X), "at most 40"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ImportError, match=r"thalweg\[faiss\]"):
        DenoisedNeighbors(backend="faiss").fit(X)
