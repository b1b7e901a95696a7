import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.linear_model import Ridge

from thalweg.completion import DeepMatrixImputer
from thalweg.completion._correction import _RIDGES, _best_ridge
from thalweg.completion._table import is_table


def hide(truth, share=0.15):
    return np.random.default_rng(0).random(truth.shape) < share


def relative_error(truth):
    hidden = hide(truth)
    given = np.where(hidden, np.nan, truth)
    ours, means = (
        np.sqrt(np.mean(((guess - truth) / truth.std(0))[hidden] ** 2))
        for guess in (DeepMatrixImputer().fit_transform(given), np.nanmean(given, 0))
    )
    return ours / means


@pytest.mark.parametrize(("name", "most"), [("wine", 0.8), ("iris", 0.6), ("diabetes", 0.8)])
def test_real_tables_in_their_own_units(name, most):
    assert relative_error(getattr(datasets, f"load_{name}")().data) < most


def test_unrelated_columns_get_their_means_and_a_curve_is_followed():
    rng = np.random.default_rng(0)
    assert relative_error(rng.normal(size=(200, 8)) * np.geomspace(1, 1e4, 8)) < 1.02
    x = rng.uniform(-1, 1, 300)
    given = np.column_stack([x, np.where(np.arange(300) < 40, np.nan, x**2)])
    assert np.abs(DeepMatrixImputer().fit_transform(given)[:, 1] - x**2).mean() < 0.005


def test_images_are_matrices_and_one_small_column_makes_a_table():
    digits = datasets.load_digits().data
    assert not is_table(digits) and is_table(digits * np.where(np.arange(64) == 20, 0.01, 1))


def test_the_leave_one_out_error_is_that_of_refitting():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 3))
    y = X @ rng.normal(size=(3, 2)) + rng.normal(size=(12, 2))

    def miss(ridge, at):
        fitted = Ridge(ridge, fit_intercept=False).fit(np.delete(X, at, 0), np.delete(y, at, 0))
        return np.sum((fitted.predict(X[[at]]) - y[at]) ** 2)

    least = min(sum(miss(ridge, at) for at in range(12)) for ridge in _RIDGES)
    assert _best_ridge(X, y)[0] == pytest.approx(least)


@pytest.fixture
def wine():
    data = datasets.load_wine(as_frame=True)
    names = data.target.map(dict(enumerate("xyz")))
    return data.data.iloc[:, [0, 6, 9, 12]].assign(
        kind=names,
        grade=names.astype("category"),
        first=(data.target == 0).astype("boolean"),
        label=[f"bottle {at}" for at in names.index],
        day=pd.Timestamp("2020-01-01"),
    )


def test_a_frames_categories_are_filled_and_its_labels_pass_through(wine):
    hidden = pd.DataFrame(hide(wine), columns=wine.columns)
    given = wine.mask(hidden).set_index(wine.index[::-1])
    before, imputer = given.copy(), DeepMatrixImputer()
    filled = imputer.fit_transform(given)
    assert given.equals(before) and filled.dtypes.equals(given.dtypes)
    assert filled.mask(given.isna()).equals(given)
    assert filled[["label", "day"]].equals(given[["label", "day"]])
    for name in ("kind", "grade", "first"):
        assert (filled[name].to_numpy() == wine[name].to_numpy())[hidden[name]].mean() > 0.9
    new = given.iloc[:2].assign(kind=np.nan, grade="unseen")
    assert imputer.transform(new)["kind"].tolist() == ["x", "x"]


def test_what_a_table_cannot_do_is_refused(wine):
    imputer = DeepMatrixImputer().fit(wine)
    for call, message in [
        (lambda: DeepMatrixImputer(solver="gd").fit(wine), 'need solver="als" and no sparse'),
        (lambda: DeepMatrixImputer(layout="matrix").fit(wine), "Categories"),
        (lambda: imputer.predict_entries([0], [4]), "does not hold numbers"),
        (lambda: imputer.transform(wine.assign(alcohol="much")), "'alcohol' held numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
