import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.distributed import reference
from thalweg.distributed import FedExProx, GammaPlan, LeastSquaresClient, SmoothClient, plan_gamma

SHARDS, NOISY = reference.shards(), reference.shards(rows=30, columns=16, noise=1.0)
ZEROS = torch.zeros(16, dtype=torch.float64, device=tiny.DEVICE)


def tensors(shard):
    return [torch.tensor(part, device=tiny.DEVICE) for part in shard]


def clients(shards=SHARDS):
    return [LeastSquaresClient(*tensors(shard)) for shard in shards]


def smooth(shard, known, **options):
    A, b = tensors(shard)
    smoothness = LeastSquaresClient(A, b).smoothness if known else None
    return SmoothClient(lambda x: (A @ x - b).square().mean() / 2, smoothness=smoothness, **options)


def fixed(reply):
    return types.SimpleNamespace(prox=lambda x, gamma: reply(x))


def loss(x, shards=SHARDS):
    return np.mean([client.value(x) for client in clients(shards)])


@pytest.mark.parametrize("shards", [SHARDS, NOISY], ids=["one point fits", "none fits"])
@pytest.mark.parametrize("sampled", [None, 3, 1])
@pytest.mark.parametrize("rule", ["grads", "stops", "optimal", 1, 1.7])
def test_every_rule_matches_the_reference(rule, sampled, shards):
    solver = FedExProx(clients(shards), ZEROS, gamma=5, alpha=rule, clients_per_round=sampled)
    path = [(solver.x, solver.step(), solver.x) for _ in range(8)]
    draws = [report["clients"] for _, report, _ in path]
    slow = reference.fedexprox(shards, np.zeros(16), 5, rule, draws)
    for (before, report, after), (x, alpha) in zip(path, slow, strict=True):
        np.testing.assert_allclose(after.cpu(), x, rtol=1e-7)
        assert report["alpha"] == pytest.approx(alpha)
        assert report["residual"] == pytest.approx(float((after - before).norm()) / alpha / 5)
        assert len(set(report["clients"])) == (sampled or 4)


@pytest.mark.parametrize("sampled", [4, 2])
def test_momentum_is_a_projection_and_never_leads_away(sampled):
    solver = FedExProx(clients(), ZEROS, gamma=5, clients_per_round=sampled, momentum=True)
    draws, points = zip(
        *[(solver.step()["clients"], solver.x.cpu()) for _ in range(12)], strict=True
    )
    np.testing.assert_allclose(points, [*reference.with_momentum(SHARDS, np.zeros(16), 5, draws)])
    solution = np.linalg.lstsq(*map(np.concatenate, zip(*SHARDS, strict=True)))[0]
    assert (np.diff(np.linalg.norm(np.array(points) - solution, axis=1)) < 0).all()


@pytest.mark.filterwarnings("ignore:The clients. steps cancel")
def test_momentum_does_not_throw_a_run_that_starts_where_the_clients_cancel():
    *_, (near, _) = reference.fedexprox(NOISY, np.zeros(16), 10, 1, [[0, 1, 2, 3]] * 12)
    reports = FedExProx(clients(NOISY), torch.tensor(near), gamma=10, momentum=True).run(3)
    assert reports[2]["residual"] < reports[0]["residual"]


@pytest.mark.parametrize("momentum", [False, True])
def test_sampled_clients_that_no_point_fits_end_as_near_the_minimum_as_under_fedprox(momentum):
    def late(**options):
        solver = FedExProx(clients(NOISY), ZEROS, gamma=0.1, clients_per_round=3, **options)
        solver.run(400)
        return np.mean([solver.step() and loss(solver.x, NOISY) for _ in range(50)])

    assert late(momentum=momentum) < 1.005 * late(alpha=1)


def test_clients_are_drawn_uniformly():
    solver = FedExProx([fixed(lambda x: x)] * 4, ZEROS, gamma=1, clients_per_round=2)
    reports = solver.run(600)
    counts = np.unique([report["clients"] for report in reports], axis=0, return_counts=True)[1]
    assert len(counts) == 6 and 70 < counts.min() <= counts.max() < 130
    assert {report["alpha"] for report in reports} == {1}


@pytest.mark.parametrize("momentum", [False, True])
def test_where_no_point_fits_all_it_warns_once_and_settles_at_the_envelopes_minimum(momentum):
    solver = FedExProx(clients(NOISY), ZEROS, gamma=10, momentum=momentum)
    with pytest.warns(UserWarning, match="lower gamma") as caught:
        solver.run(200)
    assert len(caught) == 1 and max(report["residual"] for report in solver.run(50)) < 1e-12
    *_, (limit, _) = reference.fedexprox(NOISY, np.zeros(16), 10, 1, [[0, 1, 2, 3]] * 200)
    np.testing.assert_allclose(solver.x.cpu(), limit, atol=1e-9)
    best = np.linalg.lstsq(*map(np.concatenate, zip(*NOISY, strict=True)))[0]
    assert loss(solver.x, NOISY) > 1.001 * loss(torch.tensor(best), NOISY)


@pytest.mark.filterwarnings("ignore:The clients. steps cancel")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("momentum", [False, True])
def test_a_point_that_has_settled_to_its_last_digit_is_not_thrown_away(momentum, dtype):
    solver = FedExProx(clients(NOISY), ZEROS.to(dtype), gamma=10, momentum=momentum)
    solver.run(100)
    assert max(r["residual"] for r in solver.run(100)) < 10 * torch.finfo(dtype).eps


def test_steps_of_one_last_digit_that_cancel_are_no_disagreement(recwarn):
    ends = [fixed(lambda x, s=s: x + s * torch.finfo(x.dtype).eps) for s in (1, -1)]
    solver = FedExProx(ends, torch.ones(2), gamma=1)
    solver.run(3)
    assert (solver.x == 1).all() and not recwarn


def test_an_unchanged_mean_is_no_cap():
    pulls = [fixed(lambda x, s=s: x - torch.tensor([1.0, s])) for s in (3, -3)]
    assert [r["alpha"] for r in FedExProx(pulls, torch.zeros(2), gamma=1).run(2)] == [2, 10]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rule", [{}, {"alpha": "stops"}, {"momentum": True}], ids=str)
def test_an_adaptive_rule_stays_at_the_solution_once_only_rounding_is_left(rule, dtype):
    # Each loss has a floor of its own, and one point still reaches them all.
    shards = [(np.vstack([A, 0 * A]), np.append(b, [5, 6, 7])) for A, b in SHARDS]
    solver = FedExProx(clients(shards), ZEROS.to(dtype), gamma=50, **rule)
    solver.run(400)
    assert max(r["residual"] for r in solver.run(100)) < 10 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    "reply", [lambda x: 1 / 0, lambda x: x * np.nan, lambda x: x + np.inf, lambda x: x[:1]]
)
def test_a_bad_reply_is_left_out_and_with_none_left_x_stays(reply):
    solver, twin = (FedExProx(clients() + more, ZEROS, gamma=5) for more in ([fixed(reply)], []))
    with pytest.warns(UserWarning, match="Client 4 is left out"):
        assert solver.run(3) == twin.run(3) and torch.equal(solver.x, twin.x)
    solver = FedExProx([fixed(reply)], ZEROS + 1, gamma=5)
    with pytest.warns(UserWarning, match="Client 0 is left out"):
        assert solver.step()["clients"] == [] and (solver.x == 1).all()


def test_a_client_may_train_in_place():
    solver = FedExProx([fixed(lambda x: x.add_(1))] * 2, ZEROS, gamma=1, alpha=3)
    solver.step()
    assert (solver.x == 3).all() and not ZEROS.any()


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 9), st.sampled_from([1e-3, 1, 1e4]))
def test_least_squares_of_any_shape_and_rank(rows, columns, rank, gamma):
    generator = np.random.default_rng([rows, columns, rank])
    A = generator.normal(size=(rows, rank)) @ generator.normal(size=(rank, columns))
    b, x = generator.normal(size=rows), generator.normal(size=columns)
    client, best = LeastSquaresClient(A, b), np.linalg.lstsq(A, b, rcond=1e-10)[0]
    wanted = reference.exact_prox(A, b, x, gamma)
    np.testing.assert_allclose(client.prox(torch.tensor(x), gamma), wanted, atol=1e-8)
    assert client.value(torch.tensor(x)) == pytest.approx(np.mean((A @ x - b) ** 2) / 2)
    assert client.min_value == pytest.approx(np.mean((A @ best - b) ** 2) / 2)
    assert client.smoothness == pytest.approx(np.linalg.norm(A, 2) ** 2 / rows)


def test_a_float32_column_on_a_far_smaller_scale_is_still_fitted():
    A = torch.randn(4000, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([2e5, 1])
    point = LeastSquaresClient(A, 3 * A[:, 1]).prox(torch.zeros(2), 1e4)
    assert point.tolist() == pytest.approx([0, 3], abs=1e-2)


@pytest.mark.parametrize("smoothness", [None, 0.1])
def test_a_loss_that_turns_nan_on_the_way_gives_no_finite_point(smoothness):
    client = SmoothClient(lambda x: x.sqrt().sum(), smoothness=smoothness)
    assert not client.prox(ZEROS + 0.01, 10).isfinite().all()


@settings(max_examples=25)
@given(st.booleans(), st.sampled_from([0.01, 1, 100]), st.sampled_from([0.5, 0.1, 1e-4]))
def test_an_inexact_prox_is_within_its_tolerance(known, gamma, tol):
    for shard, scale in ((NOISY[0], 1), ((SHARDS[0][0], SHARDS[0][1] * 1e-12), 0)):
        x = ZEROS + scale
        point = smooth(shard, known, tol=tol).prox(x, gamma).cpu().numpy()
        exact = reference.exact_prox(*shard, x.cpu().numpy(), gamma)
        assert np.linalg.norm(point - exact) <= tol * np.linalg.norm(point - scale)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("known", [True, False], ids=["Nesterov", "L-BFGS"])
def test_inexact_clients_converge_down_to_rounding(known):
    solver = FedExProx([smooth(shard, known) for shard in SHARDS[:2]], ZEROS, gamma=20)
    with torch.no_grad():
        solver.run(90)
    assert loss(solver.x, SHARDS[:2]) < 1e-26


@pytest.mark.parametrize("known", [True, False], ids=["Nesterov", "L-BFGS"])
def test_a_prox_of_a_logistic_loss_and_one_that_runs_out_of_steps(known):
    A = tensors(NOISY[0])[0]

    def build(**options):
        bound = float(torch.linalg.matrix_norm(A, 2)) ** 2 / 120 if known else None
        return SmoothClient(lambda x: (A @ x).exp().log1p().mean(), smoothness=bound, **options)

    z = build(tol=1e-5).prox(ZEROS + 1, 30)
    assert (30 * (A @ z).sigmoid() @ A / 30 + z - 1).norm() <= 1e-5 * (z - 1).norm()
    with pytest.warns(UserWarning, match="max_steps"):
        build(tol=1e-5, max_steps=2).prox(ZEROS + 1, 30)


def test_without_least_squares_the_constant_step_comes_from_the_bound():
    own = [smooth(shard, True) for shard in SHARDS]
    bound = np.mean([client.smoothness / (1 + 0.3 * client.smoothness) for client in own])
    report = FedExProx(own, ZEROS, gamma=0.3, alpha="optimal").step()
    assert report["alpha"] == pytest.approx(1 / (0.3 * bound))


@pytest.mark.parametrize("shards", [SHARDS, NOISY, SHARDS + SHARDS], ids=["wide", "tall", "twice"])
@pytest.mark.parametrize("sampled", [4, 2])
def test_the_plan_is_the_minimum_of_the_time_model(shards, sampled):
    steepest = max(client.smoothness for client in clients(shards))

    def time(gamma):
        most, least = reference.envelope_bounds(shards, gamma, sampled)
        return (3 + 0.01 * (1 + gamma * steepest)) * most / least

    plan = plan_gamma(clients(shards), comm_time=3, step_time=0.01, clients_per_round=sampled)
    most, least = reference.envelope_bounds(shards, plan.gamma, sampled)
    assert (plan.alpha, plan.condition) == pytest.approx((1 / plan.gamma / most, most / least))
    assert plan.speedup == pytest.approx(time(0) / time(plan.gamma))
    assert time(plan.gamma) < 1.005 * min(map(time, np.geomspace(1e-3, 1e4, 100)))


def test_float32_rounding_is_not_taken_for_curvature():
    narrow = [LeastSquaresClient(*(part.float() for part in tensors(s))) for s in SHARDS]
    narrow += [LeastSquaresClient(*(3 * part.float() for part in tensors(s))) for s in SHARDS]
    wide = clients() + clients([(3 * A, 3 * b) for A, b in SHARDS])
    plans = [plan_gamma(own, comm_time=100, step_time=1) for own in (narrow, wide)]
    assert plans[0].condition == pytest.approx(plans[1].condition, rel=1e-3)


def test_a_fast_link_gets_gradient_descent_and_smoothness_alone_a_balance():
    plan = plan_gamma(clients(), comm_time=1.9, step_time=1)
    most, least = reference.envelope_bounds(SHARDS, 0, 4)
    assert plan == GammaPlan(0, None, pytest.approx(most / least), 1)
    own = [SmoothClient(sum, smoothness=smoothness) for smoothness in (2, 4)]
    assert plan_gamma(own, comm_time=21, step_time=1) == GammaPlan(5, None, None, None)
    assert plan_gamma(own, comm_time=1.9, step_time=1).gamma == 0


@pytest.mark.parametrize(
    ("word", "call"),
    [
        ("gamma", lambda: FedExProx(clients(), ZEROS, gamma=0)),
        ("alpha", lambda: FedExProx(clients(), ZEROS, gamma=1, alpha="best")),
        ("alpha", lambda: FedExProx(clients(), ZEROS, gamma=1, alpha=0)),
        ("clients_per_round", lambda: FedExProx(clients(), ZEROS, gamma=1, clients_per_round=0)),
        ("clients_per_round", lambda: FedExProx(clients(), ZEROS, gamma=1, clients_per_round=5)),
        ("momentum", lambda: FedExProx(clients(), ZEROS, gamma=1, momentum=0.9)),
        ("momentum", lambda: FedExProx(clients(), ZEROS, gamma=1, alpha=2, momentum=True)),
        ("empty", lambda: FedExProx([], ZEROS, gamma=1)),
        ("prox", lambda: FedExProx([object()], ZEROS, gamma=1)),
        ("value", lambda: FedExProx([fixed(abs)], ZEROS, gamma=1, alpha="stops")),
        ("smoothness", lambda: FedExProx([SmoothClient(sum)], ZEROS, gamma=1, alpha="optimal")),
        ("x0", lambda: FedExProx(clients(), ZEROS[None], gamma=1)),
        ("x0", lambda: FedExProx(clients(), ZEROS.long(), gamma=1)),
        ("16 columns", lambda: FedExProx(clients(), ZEROS[1:], gamma=1)),
        ("smoothness", lambda: plan_gamma([fixed(abs)], comm_time=9, step_time=1)),
        ("step_time", lambda: plan_gamma(clients(), comm_time=9, step_time=0)),
        ("shape", lambda: LeastSquaresClient(np.ones((3, 2)), np.ones((3, 1)))),
        ("finite", lambda: LeastSquaresClient(np.ones((1, 2)), [np.nan])),
        ("tol", lambda: SmoothClient(sum, tol=1)),
    ],
)
def test_bad_input_is_named(word, call):
    with pytest.raises(ValueError, match=word):
        call()
