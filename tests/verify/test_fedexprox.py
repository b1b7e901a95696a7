import functools
import types

import pytest
import torch

from thalweg.distributed import FedExProx, GammaPlan
from thalweg.verify import _kernel, _nonconvex, verify
from thalweg.verify._papers import fedexprox as paper


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(paper, "QUICK", paper._Scale(200, 8, 1))
    monkeypatch.setattr(paper, "_MOST", 400)

    def run():
        (entry,) = verify("fedexprox")["papers"]
        assert entry["error"] is None, entry["error"]
        return [claim["verdict"] for claim in entry["claims"]], entry["figures"]["rounds"]

    return run


def test_the_planner_holds_and_the_adaptive_step_is_far_ahead_of_fedprox(check):
    verdicts, rounds = check()
    assert [*verdicts[:2], verdicts[4]] == ["holds"] * 3
    # The rule is chaotic, so another processor's rounding gives another count.
    assert rounds[paper.OURS] <= 400 < 4000 < rounds[paper.FEDPROX]
    assert rounds[paper.MOMENTUM] < rounds[paper.ADAM] < 300
    assert rounds[paper.BOTH] < 1.05 * rounds[paper.MOMENTUM]
    typical = {"rounds": rounds | {paper.OURS: 150}}
    assert paper._beats_fedprox(typical)[0] and paper._needs_no_tuning(typical)[0]


def test_a_poor_plan_and_plain_averaging_are_not_shown(check, monkeypatch):
    monkeypatch.setattr(paper, "plan_gamma", lambda *_, **__: GammaPlan(0.5, None, None, None))
    monkeypatch.setattr(
        _kernel, "FedExProx", lambda *a, **k: FedExProx(*a, gamma=k["gamma"], alpha=1)
    )
    monkeypatch.setattr(_nonconvex, "FedExProx", _kernel.FedExProx)
    monkeypatch.setattr(_nonconvex, "_MOST", 20)
    assert check()[0] == ["not shown"] * 5


@pytest.mark.parametrize(("gamma", "steps"), [(3.0, 4), (float("inf"), 6)])
def test_the_rounds_from_eigenvalues_are_those_of_a_real_run(gamma, steps):
    problem = _kernel.KernelDigits(20)

    def local_steps(client, x, _):
        z, solution = x.clone(), torch.tensor(problem.solution)
        for _ in range(steps):
            slope = client.directions @ (z - solution) * client.curvatures @ client.directions
            z -= (slope + (z - x) / gamma) / (problem.steepest + 1 / gamma)
        return z

    wanted = problem.constant_rounds(problem.operator(gamma, steps), 4.0)
    problem.clients = [
        types.SimpleNamespace(prox=functools.partial(local_steps, one)) for one in problem.clients
    ]
    assert problem.solver_rounds(1000, gamma=1, alpha=4) == wanted > 10
