"""One process. tests/contracts/test_distributed.py has what any optimizer must do."""

import copy

import numpy as np
import pytest
import torch
from sklearn.linear_model import ElasticNet
from torch import nn

from tests import tiny
from tests.distributed.reference import EControlReference
from thalweg.distributed import L1, Ball, Box, EControl, GroupLasso, RandK, ScaledSign, TopK

SHAPES = [(4, 5), (3, 4), (6,), (5,), ()]
PROXES = [L1(0.2, l2=0.1), GroupLasso(0.3, dim=1), Box(-0.5, 0.7), Ball(1.5), None]
ETAS = {TopK(0.25): 0.25, RandK(0.25, seed=2): 0.125, ScaledSign(): 0.3}


def draw(seed, *leading, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn((*leading, *s), generator=generator, dtype=dtype).to(tiny.DEVICE)
        for s in SHAPES
    ]


def build(**options):
    tensors = draw(0)
    groups = [
        {"params": [tensor], "prox": prox, "lr": 0.1 * (number + 1)}
        for number, (tensor, prox) in enumerate(zip(tensors, PROXES, strict=True))
    ]
    return tensors, EControl(groups, lr=1, **{"local_workers": 3} | options)


def assert_same(first, second):
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
    assert first["param_groups"] == second["param_groups"]
    assert first["thalweg"]["steps"] == second["thalweg"]["steps"]


@pytest.mark.parametrize("feedback", ["econtrol", "classic"])
@pytest.mark.parametrize("compressor", ETAS, ids=str)
def test_matches_the_reference_under_a_scheduler(compressor, feedback):
    tensors, optimizer = build(compressor=compressor, feedback=feedback)
    eta = ETAS[compressor] if feedback == "econtrol" else None
    slow = EControlReference(draw(0), PROXES, compressor, 3, eta)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(1, 13):
        wanted = slow.step(grads := draw(step, 3), scheduler.get_last_lr())
        optimizer.step(grads=grads)
        scheduler.step()
        torch.testing.assert_close(tensors, wanted, check_device=False, rtol=1e-10, atol=1e-10)
        torch.testing.assert_close(grads, draw(step, 3), rtol=0, atol=0)
    assert optimizer.bytes_sent == 12 * (8 + compressor.message_bytes(44))
    kept = {"z", "owed"} | (set() if eta is None else {"estimate", "mean"})
    assert optimizer.state_dict()["state"][0].keys() == kept


@pytest.mark.parametrize("feedback", ["econtrol", "classic"])
def test_flush_gives_the_point_of_uncompressed_dual_averaging(feedback):
    (tensors, optimizer), totals = build(feedback=feedback), draw(0)
    for step in range(1, 11):
        optimizer.step(grads=(grads := draw(step, 3)))
        for total, grad, group in zip(totals, grads, optimizer.param_groups, strict=True):
            total -= group["lr"] * grad.mean(0)
        if step % 5 == 0:
            pairs = zip(totals, optimizer.param_groups, strict=True)
            wanted = [g["prox"](z, step * g["lr"]) if g["prox"] else z for z, g in pairs]
            assert not torch.allclose(tensors[0], wanted[0])
            optimizer.flush()
            torch.testing.assert_close(tensors, wanted)


@pytest.mark.parametrize("compressor", ETAS, ids=str)
def test_unlike_shards_reach_the_elastic_net_with_its_exact_zeros(compressor):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(4, 20, 8)) + generator.normal(size=(4, 1, 8)) / 2
    targets = rows[..., :3] @ [2, -1, 1] + generator.normal(size=(4, 1)) / 4
    fitted = ElasticNet(0.4, l1_ratio=0.75, fit_intercept=False, tol=1e-12)
    wanted = fitted.fit(rows.reshape(-1, 8), targets.ravel()).coef_
    x, rows, targets = torch.zeros(8), torch.tensor(rows).float(), torch.tensor(targets).float()
    # Classic feedback leaves an error in proportion to the rate, where the shards are unlike.
    options = {"compressor": compressor, "feedback": "econtrol", "local_workers": 4}
    optimizer = EControl([x], lr=0.1, prox=L1(0.3, l2=0.1), **options)
    for _ in range(700):
        optimizer.step(grads=[((rows @ x - targets)[..., None] * rows).mean(1)])
    assert x.tolist() == pytest.approx(wanted, abs=2e-3)
    assert (x == 0).tolist() == (wanted == 0).tolist() == [False] * 3 + [True] * 5


def test_the_start_is_made_feasible_and_the_top_is_chosen_over_the_whole_model():
    small, large = torch.full((8,), 5.0), torch.zeros(8)
    groups = [{"params": [small], "prox": Box(0, 1)}, {"params": [large]}]
    optimizer = EControl(groups, lr=1, compressor=TopK(0.5))
    assert (small == 1).all()
    optimizer.step(grads=[torch.full((1, 8), 4.5), torch.full((1, 8), 2.0**17)])
    assert (small == 1).all() and (large == -(2**17)).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e39])
@pytest.mark.parametrize("compressor", ETAS, ids=str)
def test_a_gradient_that_is_not_finite_leaves_no_trace(compressor, bad):
    (tensors, optimizer), (twins, twin) = build(compressor=compressor), build(compressor=compressor)
    for step in range(1, 4):
        (grads := draw(9, 3))[1][2, 0, 0] = bad
        with pytest.warns(UserWarning, match="non-finite"):
            optimizer.step(grads=grads)
        optimizer.step(grads=draw(step, 3))
        twin.step(grads=draw(step, 3))
    assert_same(optimizer.state_dict(), twin.state_dict())
    assert (optimizer.skipped, twin.skipped) == (3, 0) and all(map(torch.equal, tensors, twins))


def test_missing_and_sparse_gradients_count_as_dense_ones():
    (_, optimizer), (_, twin) = build(local_workers=1), build(local_workers=1)
    for step in range(1, 4):
        grads = draw(step, 1)
        for group, grad in zip(optimizer.param_groups, grads, strict=True):
            group["params"][0].grad = grad[0].to_sparse() if grad.ndim == 3 else grad[0].clone()
        optimizer.param_groups[step]["params"][0].grad = None
        grads[step].zero_()
        optimizer.step()
        twin.step(grads=grads)
    assert_same(optimizer.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.weight.data.mul_(-1),
        lambda model: nn.init.zeros_(model.bias),
        lambda model: model.load_state_dict(nn.Linear(4, 2).state_dict()),
        lambda model: model.double(),
        lambda model: model.bias.requires_grad_(False),
    ],
)
@pytest.mark.parametrize("prox", [None, L1(0.01)], ids=str)
def test_weights_that_were_changed_from_outside_are_refused_and_kept(change, prox):
    model = nn.Linear(4, 2)
    optimizer = EControl(model.parameters(), lr=0.1, prox=prox)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    optimizer.step()
    change(model)
    changed = tiny.weights(model)
    for call in (optimizer.step, optimizer.flush):
        with pytest.raises(RuntimeError, match=r"changed outside|frozen or unfrozen"):
            call()
    assert not tiny.moved(changed, tiny.weights(model))


def test_the_state_alone_restores_the_weights_and_is_a_copy():
    (tensors, optimizer), (twins, twin) = build(), build(eta=0.01)
    optimizer.step(grads=draw(1, 3))
    state, saved = optimizer.state_dict(), copy.deepcopy(tensors)
    optimizer.step(grads=draw(2, 3))
    twin.param_groups[0]["prox"] = None
    twin.load_state_dict(state)
    assert all(map(torch.equal, twins, saved))
    twin.step(grads=draw(2, 3))
    assert_same(optimizer.state_dict(), twin.state_dict())
    assert twin.bytes_sent == optimizer.bytes_sent and state["param_groups"][0]["t"] == 0.1


@pytest.mark.parametrize(
    "other", [{"compressor": TopK(0.5)}, {"feedback": "econtrol"}, {"local_workers": 2}]
)
def test_a_state_of_another_build_is_refused(other):
    with pytest.raises(ValueError, match=f"other {next(iter(other))}"):
        build(**other)[1].load_state_dict(build()[1].state_dict())


def test_the_default_feedback_follows_the_compressor_or_the_saved_state():
    found = [build(compressor=one)[1].state_dict()["thalweg"]["feedback"] for one in ETAS]
    assert found == ["classic", "classic", "econtrol"]
    (_, old), (_, resumed) = build(feedback="econtrol"), build()
    old.step(grads=draw(1, 3))
    resumed.load_state_dict(old.state_dict())
    for optimizer in (old, resumed):
        optimizer.step(grads=draw(2, 3))
    assert_same(old.state_dict(), resumed.state_dict())


def test_a_prox_of_ones_own_may_work_in_place_and_resumes():
    def optimizer_for(x, prox):
        return EControl([x], lr=1, prox=prox, compressor=TopK(1))

    def own(z, t):
        return z.clamp_(0, 1)

    x, y = torch.zeros(2), torch.zeros(2)
    first, second = optimizer_for(x, own), optimizer_for(y, own)
    first.step(grads=[torch.tensor([[-3.0, -1]])])
    second.load_state_dict(first.state_dict())
    second.step(grads=[torch.tensor([[1.0, 1]])])
    assert y.tolist() == [1, 0] and second.param_groups[0]["prox"] is own
    with pytest.raises(ValueError, match="prox of your own"):
        optimizer_for(y, L1(1)).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="shape"):
        optimizer_for(y, lambda z, t: z.sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_keep_the_difference_of_two_growing_sums(dtype):
    x = torch.zeros(1, dtype=dtype)
    optimizer = EControl([x], lr=100, prox=L1(1000.0), compressor=TopK(1))
    for _ in range(4):
        optimizer.step(grads=[torch.tensor([[-1004.0]], dtype=dtype)])
    assert x.item() == 4 * 100 * 4


@pytest.mark.parametrize("unscale", [False, True])
def test_a_loss_scaler_always_reaches_the_step(unscale):
    x, scaler = nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu", init_scale=64)
    optimizer = EControl([x], lr=0.25, compressor=TopK(1))
    with pytest.warns(UserWarning, match="non-finite"):
        for factor in (1, np.inf, 1):
            optimizer.zero_grad()
            scaler.scale(factor * x.sum()).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert (x.tolist(), optimizer.skipped, scaler.get_scale()) == ([0.5, 0.5], 1, 32)


def test_warnings_of_a_large_eta_and_of_a_forgotten_process_group(monkeypatch, recwarn):
    build(compressor=TopK(0.25), eta=0.5)
    assert not recwarn
    with pytest.warns(UserWarning, match="twice the default of 0.25"):
        build(compressor=TopK(0.25), eta=0.51)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="works alone"):
        build()


@pytest.mark.parametrize(
    ("word", "call"),
    [
        ("feedback", lambda: build(feedback="ef21")),
        ("eta", lambda: build(eta=-1)),
        ("eta", lambda: build(eta=0.1, feedback="classic")),
        ("compressor", lambda: build(compressor=ScaledSign)),
        ("local_workers", lambda: build(local_workers=0)),
        ("prox", lambda: EControl(draw(0), lr=1, prox=0.1)),
        ("prox", lambda: EControl(draw(0), lr=1, prox=L1)),
        ("lr", lambda: EControl([{"params": draw(0), "lr": -1}], lr=1)),
        ("weight_decay", lambda: EControl([{"params": draw(0), "weight_decay": 1}], lr=1)),
        ("real floats", lambda: EControl([torch.zeros(2, dtype=torch.cfloat)], lr=1)),
        ("no weight", lambda: EControl([torch.zeros(0)], lr=1)),
        ("not finite", lambda: EControl([torch.tensor([np.nan])], lr=1)),
        ("when it is built", lambda: build()[1].add_param_group({"params": draw(1)})),
        ("grads=", lambda: build()[1].step()),
        ("each of the 5", lambda: build()[1].step(grads=draw(1, 3)[1:])),
        ("a row for each", lambda: build()[1].step(grads=draw(1))),
    ],
)
def test_bad_input_is_named(word, call):
    with pytest.raises(ValueError, match=word):
        call()
