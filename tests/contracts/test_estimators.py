"""What every scikit-learn estimator in a package's ``__all__`` must do."""

import copy
import importlib
import pickle
import pkgutil
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks, get_tags

import thalweg

PACKAGES = [
    importlib.import_module(f"thalweg.{found.name}")
    for found in pkgutil.iter_modules(thalweg.__path__)
    if found.ispkg and not found.name.startswith("_")
]
EXPORTED = [getattr(one, name) for one in PACKAGES for name in getattr(one, "__all__", ())]
KINDS = [one for one in EXPORTED if isinstance(one, type) and issubclass(one, BaseEstimator)]
# Settings that take other paths through the code. A new estimator needs an entry.
VARIANTS = {
    "DenoisedNeighbors": [{"rank": 1}, {"noise": 0.1, "method": "split"}],
    "DeepMatrixImputer": [{"solver": "gd", "max_iter": 20}, {"layout": "table"}],
}
SUBJECTS = [kind(**options) for kind in KINDS for options in [{}, *VARIANTS[kind.__name__]]]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(params=SUBJECTS, ids=repr)
def estimator(request):
    return clone(request.param)


def data(estimator, seed=0, shape=(60, 20)):
    """Returns a noisy matrix of rank 2, with gaps if they are allowed, and a target."""
    rng = np.random.default_rng(seed)
    hidden = rng.normal(size=(shape[0], 2))
    X = hidden @ rng.normal(size=(2, shape[1])) + rng.normal(0, 0.1, shape)
    if get_tags(estimator).input_tags.allow_nan:
        X[rng.random(shape) < 0.2] = np.nan
    return X, hidden[:, 0]


def test_the_subjects_are_found():
    assert {kind.__name__ for kind in KINDS} == set(VARIANTS)


def test_scikit_learns_checks(estimator):
    results = estimator_checks.check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40
    assert not any(result["expected_to_fail"] for result in results)


@each_kind
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_global_output_transform_pandas",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_the_checks_that_scikit_learn_keeps_for_its_own_transformers(kind, check):
    # The first turns our warning of data with no noise floor into an error, so is given a rank.
    options = VARIANTS[kind.__name__][0] if "consistency" in check else {}
    getattr(estimator_checks, check)(kind.__name__, kind(**options))


def test_a_seed_decides_all_and_nothing_else_is_touched(estimator):
    X, _ = data(estimator)
    X.setflags(write=False)
    before = pickle.dumps((np.random.get_state(), random.getstate(), estimator.get_params()))
    first, second = estimator.fit_transform(X), clone(estimator).fit(X).transform(X)
    np.testing.assert_array_equal(first, second)
    assert before == pickle.dumps(
        (np.random.get_state(), random.getstate(), estimator.get_params())
    )
    assert not np.shares_memory(first, X)


def test_a_refit_leaves_nothing_behind_and_a_failed_one_changes_nothing(estimator):
    (X, _), (other, _) = data(estimator), data(estimator, 1, (40, 30))
    fresh = clone(estimator).fit(X)
    estimator.fit(pd.DataFrame(other).add_prefix("c")).fit(X)
    other[3, 4] = np.inf
    with pytest.raises(ValueError, match=r"X\[3, 4\]"):
        estimator.fit(other)
    assert vars(estimator).keys() == vars(fresh).keys()
    np.testing.assert_equal(vars(estimator), vars(fresh))


def test_saving_and_loading_equals_never_stopping(estimator):
    if "warm_start" in estimator.get_params():
        estimator.set_params(warm_start=True)
    X, _ = data(estimator)
    loaded = pickle.loads(saved := pickle.dumps(estimator.fit(X[:40])))
    np.testing.assert_array_equal(loaded.transform(X), estimator.transform(X))
    np.testing.assert_array_equal(loaded.fit_transform(X), estimator.fit_transform(X))
    # Any other class of ours that a pickle named could never be moved or changed.
    assert saved.count(b"thalweg.") == 1


@each_kind
def test_a_pickle_from_a_later_release_is_refused_by_name(kind, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(kind, "_FORMAT", kind._FORMAT + 1)
        saved = pickle.dumps(kind())
    with pytest.raises(ValueError, match=f"{kind.__name__}: has format version .* Upgrade"):
        pickle.loads(saved)
    assert vars(copy.deepcopy(kind())) == vars(kind())


@each_kind
def test_in_a_pipeline_under_a_grid_search_with_pandas(kind):
    X, y = data(kind())
    frame = pd.DataFrame(X, index=np.arange(100, 160)).add_prefix("c")
    pipeline = make_pipeline(kind(), Ridge()).set_output(transform="pandas")
    step = kind.__name__.lower()
    grid = [{}, {f"{step}__{name}": [value] for name, value in VARIANTS[kind.__name__][0].items()}]
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(frame, y)
    assert search.best_score_ > 0.95
    out = search.best_estimator_[:-1].transform(frame)
    assert out.index.equals(frame.index) and out.notna().all(axis=None)


@each_kind
def test_every_option_is_checked_by_name(kind):
    X, _ = data(kind())
    for name in kind().get_params():
        for value in (-1, "wrong", float("nan")):
            with pytest.raises(ValueError, match=name):
                kind(**{name: value}).fit(X)
    with pytest.raises(NotFittedError):
        kind().transform(X)


def test_the_estimators_load_no_torch_and_the_commands_no_estimator():
    packages = ", ".join(sorted({kind.__module__.rpartition(".")[0] for kind in KINDS}))
    program = (
        "import sys, thalweg.cli._app\n"
        "assert not {'numpy', 'sklearn', 'numba'} & set(sys.modules)\n"
        f"import {packages}\n"
        "assert not {'torch', 'faiss', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
