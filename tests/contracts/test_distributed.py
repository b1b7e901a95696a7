"""What every optimizer and every solver in ``thalweg.distributed.__all__`` must do."""

import io
import random

import numpy as np
import pytest
import torch

import thalweg.distributed
from tests import tiny
from tests.contracts.subjects import loss_of, network, train
from tests.contracts.test_optimizers import DTYPES
from tests.distributed import reference
from thalweg.distributed import L1, GradientCompression, LeastSquaresClient, RandK, ScaledSign, TopK

PUBLIC = [getattr(thalweg.distributed, name) for name in thalweg.distributed.__all__]
# A DDP hook is neither, and needs real processes: tests/distributed has its tests.
STATEFUL = [k for k in PUBLIC if hasattr(k, "state_dict") and k is not GradientCompression]
OPTIMIZERS = [kind for kind in STATEFUL if issubclass(kind, torch.optim.Optimizer)]
optimizers = pytest.mark.parametrize("kind", OPTIMIZERS)
solvers = pytest.mark.parametrize("kind", [kind for kind in STATEFUL if kind not in OPTIMIZERS])


def build(kind, model, **options):
    defaults = {"lr": 0.01, "compressor": RandK(0.5), "prox": L1(1e-3)}
    return kind(model.parameters(), **defaults | options)


def solver(kind, dtype=torch.float32, columns=16, **options):
    clients = [LeastSquaresClient(*shard) for shard in reference.shards(columns=columns)]
    start = torch.zeros(columns, dtype=dtype, device=tiny.DEVICE)
    return kind(clients, start, **{"gamma": 5, "clients_per_round": 3} | options)


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@optimizers
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_optimizer_learns_moves_every_weight_and_keeps_dtype_and_device(kind, dtype):
    model = network(dtype)
    before, start = tiny.weights(model), loss_of(model, -1)
    after = train(model, build(kind, model, compressor=TopK(0.2)), range(60))
    assert loss_of(model, -1) < 0.2 * start and tiny.moved(before, after) == before.keys()
    assert {(p.dtype, p.device.type) for p in after.values()} == {(dtype, tiny.DEVICE.type)}


@optimizers
def test_the_seed_decides_an_optimizers_result(kind):
    def result(seed):
        model = network()
        return train(model, build(kind, model, compressor=RandK(0.1, seed=seed)), range(4))

    assert not tiny.moved(result(1), result(1)) and tiny.moved(result(1), result(2))


@optimizers
@pytest.mark.parametrize("compressor", [TopK(0.1), RandK(0.1), ScaledSign()], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_optimizer_that_is_saved_and_loaded_equals_one_never_stopped(kind, dtype, compressor):
    def begin(**options):
        model = network(dtype)
        optimizer = build(kind, model, compressor=compressor, **options)
        return model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 14)

    parts = model, optimizer, scheduler = begin(prox=L1(np.float32(0.01), l2=0.1))
    train(model, optimizer, range(4), scheduler)
    states = stored([part.state_dict() for part in parts])
    unbroken = train(model, optimizer, range(4, 8), scheduler)
    for order in (1, -1):
        parts = model, optimizer, scheduler = begin(lr=0.5)
        for part, state in list(zip(parts, states, strict=True))[::order]:
            part.load_state_dict(state)
        assert not tiny.moved(unbroken, train(model, optimizer, range(4, 8), scheduler))


@optimizers
def test_an_optimizer_refuses_a_newer_foreign_or_damaged_state(kind):
    optimizer = build(kind, network())
    state = optimizer.state_dict()
    with pytest.raises(ValueError, match="version 99"):
        optimizer.load_state_dict(state | {"thalweg": state["thalweg"] | {"version": 99}})
    with pytest.raises(ValueError, match="not the state"):
        optimizer.load_state_dict(torch.optim.SGD(network().parameters()).state_dict())
    with pytest.raises(ValueError, match="other parameters"):
        build(kind, torch.nn.Linear(2, 2)).load_state_dict(state)
    with pytest.raises(ValueError, match="incomplete"):
        optimizer.load_state_dict(state | {"state": {}})


@optimizers
def test_frozen_parameters_stay_put_and_the_rate_in_the_group_is_used(kind):
    model = network()
    model.layers[1].weight.requires_grad_(False)
    before, optimizer = tiny.weights(model), build(kind, model)
    optimizer.param_groups[0]["lr"] = 0.0
    assert not tiny.moved(before, train(model, optimizer, range(2)))
    optimizer.param_groups[0]["lr"] = 0.01
    after = train(model, optimizer, range(4))
    assert before.keys() - tiny.moved(before, after) == {"layers.1.weight"}


@optimizers
def test_a_closure_is_run_and_its_loss_returned(kind):
    model, twin = network(), network()

    def closure():
        (loss := loss_of(model, 0)).backward()
        return loss

    assert build(kind, model).step(closure) == loss_of(twin, 0)
    assert not tiny.moved(tiny.weights(model), train(twin, build(kind, twin), [0]))


@optimizers
@pytest.mark.parametrize("lr", [-1, float("nan"), "1"])
def test_a_bad_rate_is_named(kind, lr):
    with pytest.raises(ValueError, match="lr"):
        build(kind, network(), lr=lr)


@pytest.mark.parametrize("kind", STATEFUL)
def test_global_random_state_is_untouched(kind):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    model, before = network(), states()
    if kind in OPTIMIZERS:
        train(model, build(kind, model), range(3))
    else:
        solver(kind).run(3)
    assert states() == before


@solvers
def test_the_seed_decides_a_solvers_result(kind):
    assert solver(kind, seed=1).run(6) == solver(kind, seed=1).run(6) != solver(kind).run(6)


@solvers
@pytest.mark.parametrize("options", [{}, {"clients_per_round": 4}, {"momentum": True}], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_solver_that_is_saved_and_loaded_equals_one_never_stopped(kind, dtype, options):
    unbroken = solver(kind, dtype, seed=3, **options)
    history = [(stored(unbroken.state_dict()), unbroken.step()) for _ in range(12)]
    for stop in range(0, 12, 1 if dtype == torch.float64 else 5):
        resumed = solver(kind, dtype, **options)
        resumed.load_state_dict(history[stop][0])
        assert resumed.run(12 - stop) == [report for _, report in history[stop:]]
        assert torch.equal(resumed.x, unbroken.x)
    assert (resumed.x.dtype, resumed.x.device.type) == (dtype, tiny.DEVICE.type)
    assert history[-1][1]["residual"] < history[0][1]["residual"] / 3


@solvers
def test_a_solver_refuses_a_newer_or_foreign_state(kind):
    state = solver(kind).state_dict()
    cases = {"version 99": state | {"version": 99}, "not the state": {"x": state["x"]}}
    cases |= {"other size": solver(kind, columns=3).state_dict()}
    cases |= {"other gamma": solver(kind, gamma=1).state_dict()}
    for words, other in cases.items():
        with pytest.raises(ValueError, match=words):
            solver(kind).load_state_dict(other)
