import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.svm import SVC

from thalweg.probes import NotSeparableError, _margin, max_margin

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def separable(count, width, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((count, width))
    return x * np.sign(x @ generator.standard_normal(width))[:, None]


def whole_program(rows):
    count, width = rows.shape
    costs, bounds = np.append(np.zeros(width), -1), [(-1, 1)] * width + [(None, None)]
    return -optimize.linprog(
        costs, np.c_[-rows, np.ones(count)], np.zeros(count), bounds=bounds
    ).fun


def assert_certified(rows, found, norm):
    """Weak duality makes this a proof, whatever the solver did."""
    w, p = found.direction, found.dual @ rows
    if isinstance(norm, str):
        orders = {"l2": (2, 2), "linf": (np.inf, 1)}[norm]
        size, bound = np.linalg.norm(w, orders[0]), np.linalg.norm(p, orders[1])
    else:
        matrix = np.diag(norm) if norm.ndim == 1 else norm
        size, bound = np.sqrt(w @ matrix @ w), np.sqrt(p @ np.linalg.solve(matrix, p))
    assert (size, found.dual.sum()) == pytest.approx((1, 1)) and found.dual.min() >= 0
    assert ((rows @ w).min(), bound) == pytest.approx([found.margin] * 2, rel=1e-6, abs=0)
    assert 0 <= found.gap < 1e-6


def test_it_matches_general_solvers_on_the_whole_problem():
    rows = separable(300, 6)
    limits = optimize.LinearConstraint(rows, lb=1)
    slow = optimize.minimize(
        lambda w: w @ w / 2, np.zeros(6), jac=lambda w: w, constraints=limits, method="SLSQP"
    ).x
    assert max_margin(rows).direction == pytest.approx(slow / np.linalg.norm(slow), abs=1e-6)
    assert max_margin(rows, norm="linf").margin == pytest.approx(whole_program(rows))


@settings(max_examples=40)
@given(st.integers(1, 90), st.integers(1, 12), st.integers(0, 999), st.integers(-100, 100))
def test_ties_duplicates_zero_columns_and_any_scale_are_certified(count, width, seed, power):
    generator, rows = np.random.default_rng(seed), separable(count, width, seed)
    if seed % 2:
        rows = np.c_[np.ones(count), rows.round()]
    rows = np.c_[rows, np.zeros(count)][generator.integers(count, size=count)]
    rows = rows * 10.0 ** (power + generator.uniform(0, 3, rows.shape[1]))
    root = generator.standard_normal((rows.shape[1],) * 2)
    for norm in ("l2", "linf", abs(root[0]) + 0.1, root @ root.T + np.eye(len(root))):
        assert_certified(rows, max_margin(rows, norm=norm), norm)
    assert max_margin(rows, norm="linf").direction[-1] == 0


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("standardise", [True, False])
def test_the_narrow_margin_of_real_data(norm, standardise):
    x, y = load_breast_cancer(return_X_y=True)
    x = np.c_[(x - x.mean(0)) / x.std(0) if standardise else x, np.ones(len(x))]
    assert_certified(x * (2 * y - 1)[:, None], max_margin(x, y, norm=norm), norm)


@pytest.mark.parametrize("norm", ["l2", "linf", np.arange(1.0, 6)], ids=["l2", "linf", "diagonal"])
def test_inseparable_rows_are_refused(norm):
    rows, noise = separable(200, 5), np.random.default_rng(0).standard_normal((5000, 5))
    for bad in (np.r_[rows, -rows[7:8]], np.r_[rows, 0 * rows[:1]], 0 * rows, noise):
        with pytest.raises(NotSeparableError, match="fit_intercept=True"):
            max_margin(bad, norm=norm)


@pytest.mark.parametrize("load", [load_iris, load_wine])
def test_with_an_intercept_it_is_the_hard_margin_svm(load):
    x, y = load(return_X_y=True)
    x, y = x / x.std(0), y == 0
    found, svm = (
        max_margin(x, y, fit_intercept=True),
        SVC(kernel="linear", C=1e6, tol=1e-8).fit(x, y),
    )
    size = np.linalg.norm(svm.coef_)
    assert found.margin == pytest.approx(1 / size, rel=1e-4)
    assert x @ found.direction + found.intercept == pytest.approx(
        svm.decision_function(x) / size, abs=1e-3
    )


@settings(max_examples=25)
@given(st.integers(2, 90), st.integers(1, 12), st.integers(0, 999))
def test_an_intercept_is_certified_in_every_norm_wherever_the_data_lies(count, width, seed):
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((count, width))
    scores = x @ generator.standard_normal(width)
    signs, x = np.sign(scores - scores.mean()), x + 100 * (seed % 3)
    for norm in ("l2", "linf", generator.uniform(1, 9, width), np.eye(width) + 1):
        found = max_margin(x, signs, norm=norm, fit_intercept=True)
        assert found.dual @ signs == pytest.approx(0, abs=1e-12)
        moved = x + found.intercept * found.direction / (found.direction @ found.direction)
        assert_certified(moved * signs[:, None], found, norm)
    with pytest.raises(NotSeparableError, match="hulls meet"):
        max_margin(np.r_[x, x[:1]], np.r_[signs, -signs[:1]], fit_intercept=True)


def test_labels_and_containers_of_any_kind_agree_and_are_not_written_to():
    x = np.array([[1.0, 2], [-3, 1], [2, 0.5]])
    x.flags.writeable = False
    wanted, half = max_margin(x * [[1], [-1], [1]]).direction, torch.tensor(x).bfloat16()
    inputs = [(x, ["yes", "no", "yes"]), (x.tolist(), [[7], [2], [7]])]
    inputs += [(half.requires_grad_(), torch.tensor([True, False, True]))]
    for features, labels in [*inputs, (sparse.csr_array(x), np.array(["b", "a", "b"], object))]:
        assert max_margin(features, labels).direction == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("words", "given"),
    [
        ("two classes, got 1", {"y": [1, 1, 1]}),
        ("two classes, got 3", {"y": [1, 2, 3]}),
        ("missing", {"y": [1, np.nan, np.nan]}),
        ("missing", {"y": ["a", None, "a"]}),
        ("each of 3 rows", {"y": [0, 1]}),
        (r"X\[1, 0\] is not", {"X": [[1], [np.inf]]}),
        ("real numbers", {"X": [[1j]]}),
        ("real numbers", {"X": [[1], [1, 2]]}),
        ("shape", {"X": [1, 2]}),
        ("needs the labels", {"fit_intercept": True}),
        ("one of l2, linf", {"norm": "l1"}),
        (r"shape \(3,\)", {"norm": 2}),
        ("must be positive", {"norm": [1, 0, 1]}),
        ("symmetric", {"norm": np.triu(np.ones((3, 3)))}),
        ("positive definite", {"norm": -np.eye(3)}),
    ],
)
def test_bad_input_is_named(words, given):
    with pytest.raises(ValueError, match=words):
        max_margin(**{"X": np.eye(3)} | given)


def test_an_answer_that_its_certificate_does_not_back_is_reported(monkeypatch):
    monkeypatch.setattr(_margin, "solve_l2", lambda rows: (np.array([3.0, 4]), np.ones(2) / 2))
    with pytest.warns(RuntimeWarning, match="certified only"):
        assert max_margin(np.eye(2)).gap == pytest.approx(1 - 0.6 * 2**0.5)
