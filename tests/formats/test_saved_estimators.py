"""Estimators that earlier releases pickled must still work. Never regenerate these: add new ones.

``v1/estimators.pkl`` holds, by name, a fitted estimator, its data and the answers that it gave.
``v2/imputer.pkl`` holds the same for one table with categories.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

PATH = Path(__file__).parent / "v1" / "estimators.pkl"


@pytest.mark.parametrize("name", ["shrink", "split", "raw"])
def test_a_version_1_index_gives_its_answers(name):
    index, X, expected = pickle.loads(PATH.read_bytes())[name]
    np.testing.assert_allclose(index.transform(X), expected["transform"], atol=1e-9)
    np.testing.assert_allclose(index.kneighbors(X + 0.1), expected["queries"], rtol=1e-4)
    np.testing.assert_allclose(index.kneighbors(), expected["stored"], rtol=1e-4)
    np.testing.assert_allclose(index.diagnose().expected_recall, expected["recall"], atol=0.15)


@pytest.mark.filterwarnings("ignore:The rank reached")
@pytest.mark.parametrize("name", ["als", "gd"])
def test_a_version_1_imputer_gives_its_answers_and_starts_warm(name):
    imputer, X, expected = pickle.loads(PATH.read_bytes())[name]
    np.testing.assert_allclose(imputer.transform(X), expected["transform"], atol=1e-6)
    whole = imputer.predict_entries(*np.indices(X.shape))
    np.testing.assert_allclose(whole, expected["entries"], atol=1e-9)
    assert imputer.warm_start
    np.testing.assert_allclose(imputer.fit_transform(X), expected["transform"], atol=0.2)


def test_a_version_2_imputer_fills_its_table_as_it_did():
    imputer, given, filled = pickle.loads((PATH.parents[1] / "v2/imputer.pkl").read_bytes())
    found = imputer.transform(pd.DataFrame(given))
    pd.testing.assert_frame_equal(found, pd.DataFrame(filled), check_dtype=False, atol=1e-6)
