import numpy as np
import pytest

from thalweg.batching import Plan
from thalweg.verify import _characters, verify
from thalweg.verify._papers import seesaw as paper
from thalweg.verify._regression import Regression


@pytest.fixture
def check(monkeypatch):
    monkeypatch.delenv("THALWEG_DATA", raising=False)
    monkeypatch.setattr(_characters, "_HELD_OUT", 1024)
    monkeypatch.setattr(paper, "QUICK", paper._Scale(2**12, 16, (0.02,), 2))
    # Runs this short are far noisier than those that the margin is set for.
    monkeypatch.setattr(paper, "MARGIN", 0.1)

    def run():
        (entry,) = verify("seesaw")["papers"]
        assert entry["error"] is None, entry["error"]
        return entry, [claim["verdict"] for claim in entry["claims"]]

    return run


def test_the_ramp_holds_and_is_shown_beside_its_control(check):
    entry, verdicts = check()
    assert verdicts[:2] == ["holds"] * 2 and "Python's documentation" in entry["scale"]
    assert verdicts[4:] == ["holds", "not shown"]
    steps = {name: arm["means"]["steps"] for name, arm in entry["figures"]["arms"].items()}
    assert steps[paper.OURS] == steps[paper.CONTROL] < 0.65 * steps[paper.BASE]


def test_a_ramp_that_forgets_its_rates_is_not_shown(check, monkeypatch):
    def broken(*arguments, real=paper.seesaw, **options):
        plan = real(*arguments, **options)
        return Plan(plan.batch_sizes, plan.lr_factors / 10)

    monkeypatch.setattr(paper, "seesaw", broken)
    verdicts = check()[1]
    assert [*verdicts[:3], verdicts[4]] == ["not shown"] * 4


def test_the_exact_risk_is_the_mean_of_real_sgd():
    problem, plan = Regression(np.array([1.0, 0.3]), np.array([4.0, 1.0]), 1.5), Plan([1, 3, 2])
    generator, errors = np.random.default_rng(0), np.tile([2.0, -1.0], (200_000, 1))
    for size, wanted in zip(plan.batch_sizes, problem.risks(plan, 0.3), strict=True):
        inputs = generator.standard_normal((len(errors), size, 2)) * problem.spectrum**0.5
        noise = 1.5 * generator.standard_normal((len(errors), size, 1))
        gradients = (inputs * (inputs @ errors[..., None] + noise)).mean(axis=1)
        norm = problem.gradient_norm((errors**2).mean(0), size)
        assert (gradients**2).sum(1).mean() == pytest.approx(norm**2, rel=0.03)
        errors -= 0.3 * gradients
        assert problem.risk(errors**2).mean() == pytest.approx(wanted, rel=0.02)
