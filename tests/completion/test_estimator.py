import tracemalloc
import types

import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from thalweg.completion import DeepMatrixImputer, coupling

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
SOLVERS = pytest.mark.parametrize("options", [{}, {"solver": "gd", "tol": 0.01}], ids=["als", "gd"])


def sample(shape=(50, 30), share=0.5, noise=0.01, seed=0):
    """Returns a matrix of rank 2, and some of its entries with noise."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(shape[0], 2)) @ rng.normal(size=(2, shape[1]))
    return truth, np.where(rng.random(shape) < share, truth + rng.normal(0, noise, shape), np.nan)


def stored(X, shuffle=False):
    rows, columns = np.nonzero(~np.isnan(X))
    order = np.random.default_rng(0).permutation(len(rows)) if shuffle else slice(None)
    return sparse.coo_array((X[rows, columns][order], (rows[order], columns[order])), X.shape)


def error(found, truth):
    return np.sqrt(np.mean((found - truth) ** 2))


@SOLVERS
def test_old_and_new_rows_are_filled_and_the_rest_is_unchanged(options):
    truth, X = sample()
    imputer = DeepMatrixImputer(**options).fit(X[:40])
    filled, seen = imputer.transform(X), ~np.isnan(X)
    assert (filled[seen] == X[seen]).all() and error(filled[40:], truth[40:]) < 0.03
    np.testing.assert_allclose(imputer.transform(X[45:46]), filled[45:46])
    gaps = np.nonzero(~seen[:40])
    close = 0.2 if options else 1e-12
    np.testing.assert_allclose(imputer.predict_entries(*gaps), filled[gaps], atol=close)
    assert imputer.transform(X.astype("f4")).dtype == "f4"
    assert hasattr(imputer, "factors_") == bool(options)


def test_depth_3_finds_the_rank_where_depth_2_does_not():
    truth, X = sample((80, 80), 0.15, 0.1)
    deep, shallow = DeepMatrixImputer().fit(X), DeepMatrixImputer(2).fit(X)
    assert deep.rank_ <= 4 < shallow.rank_
    assert error(deep.transform(X), truth) < 0.7 * error(shallow.transform(X), truth)


@SOLVERS
def test_dense_masked_and_sparse_input_agree_and_stored_zeros_are_data(options):
    X = sample()[1]
    X[0, :3] = 0
    imputer = DeepMatrixImputer(**options).set_params(tol=0.2)
    expected = imputer.fit_transform(X)
    masked = np.ma.array(np.nan_to_num(X, nan=9), mask=np.isnan(X))
    coo = stored(X, shuffle=True)
    for given in (
        coo,
        coo.tocsr(),
        sparse.csc_matrix(coo),
        masked,
        pd.DataFrame(X).convert_dtypes(),
    ):
        np.testing.assert_array_equal(imputer.fit_transform(given), expected)
    assert not expected[0, :3].any() and (coo.row == stored(X, shuffle=True).row).all()


def test_sparse_input_is_never_made_dense():
    X = stored(sample()[1])
    huge = sparse.coo_array((X.data, (X.row * 200, X.col * 300)), (10**4, 10**4))
    DeepMatrixImputer().fit(X).predict_entries([0], [0])
    tracemalloc.start()
    imputer = DeepMatrixImputer(alpha=0.5).fit(huge)
    found, groups = imputer.predict_entries(huge.row, huge.col), coupling(huge).n_groups
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7 and error(found, X.data) < 0.05 and groups == 1


def test_empty_rows_and_columns_keep_their_place_and_get_the_offsets():
    rows, columns = np.arange(20.0), 10 * np.arange(12.0)
    X = rows[:, None] + columns
    X[3], X[:, 5] = np.nan, np.nan
    filled = DeepMatrixImputer().fit_transform(X)
    assert filled.shape == X.shape
    np.testing.assert_allclose(np.delete(filled[3], 5), np.nanmean(np.delete(X, 5, 1), 0), atol=0.5)
    np.testing.assert_allclose(
        np.delete(filled[:, 5], 3), np.nanmean(np.delete(X, 3, 0), 1), atol=0.5
    )


@pytest.mark.parametrize("value", [0.0, 0.1, -7e20])
def test_a_constant_has_rank_0(value):
    imputer = DeepMatrixImputer()
    filled = imputer.fit_transform(sample()[1] * 0 + value)
    assert imputer.rank_ == len(imputer.singular_values_) == 0 and (filled == value).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("count", [1, 2, 3, 9, 30])
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"alpha": 0}], ids=str)
def test_very_few_entries(count, options):
    X = np.full(36, np.nan)
    places = np.random.default_rng(0).permutation(36)[:count]
    truth = np.outer(np.arange(1, 7), np.arange(2, 8))
    X[places] = truth.ravel()[places]
    filled = DeepMatrixImputer(**options).fit_transform(X.reshape(6, 6))
    assert error(filled, truth) < (1.0 if count == 30 else 30)


@SOLVERS
@pytest.mark.parametrize("factor", [1e-170, -3.0, 1e170])
def test_scaling_the_input_scales_the_result(options, factor):
    X = sample()[1]
    factor = abs(factor) if options else factor
    plain, scaled = (DeepMatrixImputer(**options).fit(X * one) for one in (1, factor))
    np.testing.assert_allclose(scaled.transform(X * factor) / factor, plain.transform(X), atol=1e-6)
    assert scaled.singular_values_[0] / abs(factor) == pytest.approx(plain.singular_values_[0])


def test_the_chosen_alpha_is_in_the_units_of_the_data():
    X = 100 * sample(noise=0.3)[1]
    chosen = DeepMatrixImputer().fit(X)
    given = DeepMatrixImputer(alpha=chosen.alpha_).fit(X)
    assert given.singular_values_[:2] == pytest.approx(chosen.singular_values_[:2], rel=0.01)


def test_columns_in_different_units_need_no_scaler():
    (truth, X), units = sample(), np.geomspace(1e-3, 1e3, 30)
    imputer = DeepMatrixImputer().fit(X * units)
    assert imputer.layout_ == "table" and error(imputer.transform(X * units) / units, truth) < 0.1
    assert error(imputer.predict_entries(*np.indices(X.shape)) / units, truth) < 0.1


@pytest.mark.parametrize("solver", ["als", "gd"])
@pytest.mark.parametrize("name", ["max_rank", "max_iter"])
def test_a_limit_that_is_hit_warns_once_by_name(name, solver):
    with pytest.warns(ConvergenceWarning) as caught:
        imputer = DeepMatrixImputer(solver=solver, max_iter=300).set_params(**{name: 1})
        imputer.fit(sample()[1])
    assert sum(f"{name}=1" in str(one.message) for one in caught) == 1
    assert caught[0].filename == __file__
    assert (imputer.rank_ if name == "max_rank" else imputer.n_iter_) == 1


@SOLVERS
def test_a_warm_start_takes_appended_rows_and_columns(options):
    truth, X = sample()
    imputer = DeepMatrixImputer(warm_start=True, **options).fit(X[:40, :25])
    assert error(imputer.fit_transform(X), truth) < 0.03 and imputer.n_features_in_ == 30
    with pytest.raises(ValueError, match=r"at least the shape \(50, 30\)"):
        imputer.fit(X[:49])
    with pytest.raises(ValueError, match="cannot change the solver"):
        imputer.set_params(solver="als" if options else "gd").fit(X)


def test_a_warm_start_keeps_the_factors_finds_new_directions_and_moves_alpha(monkeypatch):
    truth, X = sample((60, 60), noise=0.1)
    imputer = DeepMatrixImputer(warm_start=True).fit(X)
    stages = {"cold": [], "warm": []}
    clone(imputer)._fit(X, stages["cold"].append)
    imputer._fit(X, stages["warm"].append)
    assert len(stages["warm"]) < 0.7 * len(stages["cold"])
    alpha, more = imputer.alpha_, sample((60, 60), 1.0, 0.0, seed=1)[0]
    filled = imputer.fit_transform(np.where(np.isnan(X), np.nan, truth + more))
    assert imputer.rank_ == 4 and imputer.alpha_ < alpha / 10 and error(filled, truth + more) < 0.01


def test_a_warm_descent_resumes_and_warns_at_depth_2():
    X = sample()[1]
    imputer = DeepMatrixImputer(2, solver="gd", tol=0.01, warm_start=True).fit(X)
    with pytest.warns(UserWarning, match="loses plasticity"):
        assert imputer.fit(X).n_iter_ == 0
    assert not hasattr(imputer.set_params(solver="als", warm_start=False, tol=1).fit(X), "factors_")


def test_bad_input_names_its_cause(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=10**6))
    X = sample()[1]
    frame = pd.DataFrame(X).add_prefix("c")
    imputer = DeepMatrixImputer(warm_start=True).fit(frame)
    twice = sparse.coo_array(([1.0, 2.0, 3.0], ([0, 1, 0], [2, 1, 2])))
    endless = sparse.coo_array(([1.0, 2.0], ([0, 1], [0, 1])), (1000, 1000))
    for call, message in [
        (lambda: DeepMatrixImputer().fit(twice), r"X\[0, 2\] is stored more than once"),
        (lambda: DeepMatrixImputer().fit(twice.tocsr() * np.inf), r"X\[0, 2\] is infinity"),
        (lambda: DeepMatrixImputer().fit(X * np.nan), "no observed entry"),
        (lambda: DeepMatrixImputer(solver="gd").fit(endless), 'GiB.* use solver="als"'),
        (lambda: DeepMatrixImputer().fit(endless).transform(endless), "Use predict_entries"),
        (lambda: DeepMatrixImputer(1).fit(X), "depth must be"),
        (lambda: DeepMatrixImputer(init=[X, X]).fit(X), 'needs solver="gd"'),
        (lambda: DeepMatrixImputer(solver="gd", init=[np.eye(2)] * 2).fit(np.eye(2)), "depth=3"),
        (lambda: imputer.fit(frame.iloc[:, ::-1]), "old columns first"),
        (lambda: imputer.predict_entries([-1], [0]), "rows must lie from 0 to 49"),
        (lambda: imputer.predict_entries([0], [30]), "cols must lie from 0 to 29"),
        (lambda: imputer.predict_entries([0.5], [0]), "whole numbers"),
        (lambda: imputer.predict_entries([0, 1], [0, 1, 2]), "same shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert imputer.predict_entries([], []).shape == (0,)
