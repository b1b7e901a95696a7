import statistics

import numpy as np
import pytest

from thalweg.batching import Plan
from thalweg.verify import _characters, _recorded, verify
from thalweg.verify._papers import late_switch as paper
from thalweg.verify._regression import Regression


@pytest.fixture
def check(monkeypatch):
    monkeypatch.delenv("THALWEG_DATA", raising=False)
    monkeypatch.setattr(_characters, "_HELD_OUT", 1024)
    monkeypatch.setattr(paper, "QUICK", paper._Scale(400, 2**11, (64, 256), (0.02,), 2))

    def run():
        (entry,) = verify("late-switch")["papers"]
        assert entry["error"] is None, entry["error"]
        return [claim["verdict"] for claim in entry["claims"]]

    return run


def test_the_planner_holds_and_without_data_the_real_curves_are_not_tested(check):
    verdicts = check()
    assert verdicts[:4] == ["holds"] * 3 + ["not tested"] and verdicts[5] == "holds"


def test_a_planner_that_switches_at_once_is_not_shown(check, monkeypatch):
    monkeypatch.setattr(paper, "late_switch", lambda law, **_: Plan([32] * 1000))
    monkeypatch.setattr(paper, "growing_batch", lambda law, **_: Plan([8] * 2000 + [16] * 1000))
    verdicts = check()
    assert [*verdicts[:2], verdicts[5]] == ["not shown"] * 3


def test_brute_force_runs_each_switch():
    problem = Regression(np.array([1.0, 0.001]), np.ones(2), 2.0)
    alone = [problem.risks(Plan(paper._switch(32_000, share)), 0.1)[-1] for share in (0, 0.25)]
    assert paper._every_switch(problem)[[0, 50]] == pytest.approx(alone)


def test_on_real_curves_the_law_beats_the_published_errors(real_data):
    errors, _ = paper._on_real_curves()
    ratios = [errors[model] / theirs for model, theirs in _recorded.PUBLISHED.items()]
    assert max(ratios) <= 1.02 and statistics.mean(ratios) <= 0.75
    assert (
        paper._predicts({"errors": errors})[0]
        and not paper._predicts({"errors": errors | {"25M": 0.006}})[0]
    )
