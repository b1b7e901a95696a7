import itertools
from fractions import Fraction

import numpy as np
import pytest

from thalweg.minmax import _solver
from thalweg.verify import _games, verify
from thalweg.verify._papers import reshuffle_romberg as paper

pytestmark = pytest.mark.filterwarnings("ignore:The first and the second half")


@pytest.fixture
def verdicts(monkeypatch, blank_plots):
    monkeypatch.setattr(paper, "NODES", 14)
    monkeypatch.setattr(paper, "EPOCHS", 4)

    def run():
        (entry,) = verify("reshuffle-romberg")["papers"]
        assert entry["error"] is None, entry["error"]
        return [claim["verdict"] for claim in entry["claims"]]

    return run


def test_the_orders_hold_but_for_the_headline_and_wrong_weights_show(verdicts, monkeypatch):
    # Four epochs are all transient, so the last claim must fail here.
    assert verdicts()[:4] == ["holds", "not shown", "holds", "not shown"]
    monkeypatch.setattr(_solver, "_WEIGHTS", {1: (1.0,), 2: (1.0, 0.0), 3: (2.0, -1.0, 0.0)})
    assert verdicts() == ["not shown"] * 5


def test_the_wavy_game_is_quasi_strongly_monotone_and_not_monotone():
    points = np.random.default_rng(0).uniform(-5, 5, (2, 2, 1000))
    here, there = (sum(_games.wavy_operator(i, *x) for i in range(4)) / 4 for x in points)
    assert ((here * points[0]).sum(0) >= 0.2 * (points[0] ** 2).sum(0)).all()
    assert ((here - there) * (points[0] - points[1])).sum(0).min() < 0


def test_two_chains_are_far_more_accurate_than_one():
    auc = _games.Auc()
    one, two = (paper._solve(auc, way, {}, 0)["test"] for way in (paper.ONE, paper.TWO))
    assert one > paper.GAIN * two


def test_the_counterexample_to_a_cubic_bias_in_exact_fractions():
    def stationary(step):
        def epoch(x):
            ends = []
            for order in itertools.permutations([(1, 1), (3, -1)]):
                end = x
                for slope, shift in order:
                    end -= step * (slope * end + shift)
                ends.append(end)
            return sum(ends) / 2

        return epoch(0) / (1 - (epoch(1) - epoch(0)))

    for step in (Fraction(1, 10), Fraction(1, 1000), Fraction(1, 10**9)):
        assert stationary(step) == step / (4 - 3 * step)
    assert (2 * stationary(step) - stationary(2 * step)) / step**2 == pytest.approx(-3 / 8)
    found = _games.affine_bias(np.array([[[1.0]], [[3.0]]]), np.array([[-1.0], [1.0]]), 0.1)
    assert found == pytest.approx([0.1 / 3.7])


def test_the_mean_over_orders_is_that_of_every_permutation():
    maps = list(np.random.default_rng(0).normal(size=(4, 3, 3)))
    wanted = np.mean([np.linalg.multi_dot(order) for order in itertools.permutations(maps)], 0)
    np.testing.assert_allclose(_games.mean_over_orders(maps), wanted)
