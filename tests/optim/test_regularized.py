import copy
import functools
import gc
import io
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from tests import tiny
from tests.optim.nets import Clicks, assert_same, click_steps, ids_of, seeded
from tests.optim.reference import Regularized
from thalweg.optim import AdagradAR, AdamAR
from thalweg.optim._row_rule import log_decay, owed, split_logs

KINDS = pytest.mark.parametrize("kind", [AdamAR, AdagradAR])
PATHS = pytest.mark.parametrize("compiled", [True, False])


def trained(attach=True, steps=12, dtype=torch.float64, **options):
    model = seeded(Clicks, dtype)
    optimizer = AdamAR(model.parameters(), 0.05, **{"alpha": 0.02} | options)
    click_steps(model, optimizer.attach(model) if attach else optimizer, range(steps))
    return model, optimizer


def ones(rows, width=1, dtype=torch.float64):
    start = torch.ones(rows, width, dtype=dtype, device=tiny.DEVICE)
    return nn.Embedding.from_pretrained(start, freeze=False, sparse=True)


def touch(table, optimizer, *steps):
    for rows in steps:
        optimizer.zero_grad()
        table(torch.tensor(rows, dtype=torch.long, device=tiny.DEVICE)).sum().backward()
        optimizer.step()


@KINDS
@PATHS
@pytest.mark.parametrize("mode", ["dense", "sparse", "attached"])
def test_it_matches_the_eager_rule_under_a_changing_alpha(kind, compiled, mode):
    model, twin = (seeded(lambda: Clicks(mode != "dense")) for _ in range(2))
    start = {} if kind is AdamAR else {"initial_accumulator_value": 0.1}
    optimizer = kind(model.parameters(), alpha=0.5, compiled=compiled, **start)
    slow = [
        Regularized(p, adam=kind is AdamAR, start=sum(start.values())) for p in twin.parameters()
    ]
    view = model.bag.weight.detach()
    if mode == "attached":
        optimizer.attach(model)
    for step, alpha in enumerate([0.01] * 9 + [0] * 3 + [0.04] * 4 + [0.3] * 8):
        optimizer.param_groups[0].update(lr=(lr := 0.1 / (1 + step)), alpha=alpha)
        for net in (model, twin):
            net.zero_grad()
            (net(ids_of(step)) + net(ids_of(100 + step) // 2)).backward()
            net.table.weight.grad = None if step == 5 else net.table.weight.grad
        optimizer.step()
        for parameter, one in zip(twin.parameters(), slow, strict=True):
            if parameter.grad is not None:
                one.step(parameter.grad, lr, alpha)
                parameter.data.copy_(one.weight)
        if step % 7 == 0:
            with torch.inference_mode():
                torch.testing.assert_close(model(ids_of(-step) + 1), twin(ids_of(-step) + 1))
    assert torch.allclose(view, twin.bag.weight) == (mode != "attached")
    optimizer.flush()
    assert_same(model, twin)
    assert optimizer.state[model.table.weight]["last_touch"].tolist() == slow[0].s
    assert slow[0].s[1] == 0 and not model.bag.weight[13].any()


@pytest.mark.parametrize(
    ("kind", "theirs"), [(AdamAR, torch.optim.Adam), (AdagradAR, torch.optim.Adagrad)]
)
def test_with_alpha_0_and_dense_gradients_it_is_torchs(kind, theirs):
    model, twin = (seeded(lambda: Clicks(sparse=False)) for _ in range(2))
    click_steps(model, kind(model.parameters(), alpha=0), range(8))
    click_steps(twin, theirs(twin.parameters()), range(8))
    assert_same(model, twin)


def test_in_float32_the_compiled_loop_equals_plain_torch():
    both = [trained(dtype=torch.float32, compiled=c)[0].state_dict() for c in (True, False)]
    torch.testing.assert_close(*both)


@settings(max_examples=40)
@given(
    st.sampled_from([1e-300, 1e-9, 1e-3, 0.1, 0.25, 1 / 3, 0.999]),
    st.lists(st.integers(0, 1500), min_size=3, max_size=3).map(sorted),
)
def test_the_table_of_logarithms_gives_the_product(alpha, counters):
    touched, applied, step = counters
    product = math.prod(1 - min(1, alpha * (k - touched - 1)) for k in range(applied + 1, step + 1))
    logs, counters = log_decay(alpha, step + 1), (torch.tensor([touched]), torch.tensor([applied]))
    wide, narrow = (owed(split_logs(logs, t), *counters, step) for t in (torch.double, torch.float))
    assert wide.item() == pytest.approx(product, rel=1e-9, abs=1e-300)
    assert narrow.dtype == torch.float and narrow.item() == pytest.approx(product, abs=2e-7)


@PATHS
def test_gradients_that_are_empty_or_cancel_count_as_steps_and_touch_nothing(compiled):
    table = ones(3)
    optimizer = AdamAR(table.parameters(), alpha=0.1, compiled=compiled).attach(table)
    touch(table, optimizer, [], [])
    optimizer.zero_grad()
    table(torch.tensor([2, 2], device=tiny.DEVICE)).diff(dim=0).sum().backward()
    optimizer.step()
    assert table.state_dict()["weight"].flatten().tolist() == pytest.approx([0.9 * 0.8] * 3)
    assert not optimizer.state[table.weight]["last_touch"].any()
    for beyond in (3, -1, 2**60):
        touch(table, optimizer, [0])
        with pytest.raises(IndexError):
            table.cpu()(torch.tensor([beyond] * 20))
        table.to(tiny.DEVICE)


@pytest.mark.parametrize("shape", [(), (5,), (4, 3), (4, 2, 3)], ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_any_shape_layout_and_kind_of_sparse_gradient(shape, sparse):
    generator = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=generator, dtype=torch.float64)
    weight = nn.Parameter(draw(shape[::-1]).permute(tuple(range(len(shape)))[::-1]).to(tiny.DEVICE))
    optimizer, slow = AdamAR([weight], 0.1, alpha=0.1), Regularized(weight.contiguous(), adam=True)
    for step in range(6):
        grad = (draw(shape) * (draw(shape) > 1) * (step % 3)).to(tiny.DEVICE)
        weight.grad = grad.to_sparse() if sparse else grad
        optimizer.step()
        slow.step(weight.grad, 0.1, 0.1)
    torch.testing.assert_close(weight.detach().cpu(), slow.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("order", [1, -1])
def test_an_attached_run_resumes_exactly_whichever_is_saved_or_loaded_first(dtype, order):
    first, files = trained(dtype=dtype), [io.BytesIO(), io.BytesIO()]
    for part, file in list(zip(first, files, strict=True))[::order]:
        torch.save(part.state_dict(), file)
    # It has debts of its own, which must not land on what is loaded.
    second = trained(steps=5, dtype=dtype, alpha=0.1)
    for part, file in list(zip(second, files, strict=True))[::order]:
        part.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for pair in (first, second):
        click_steps(*pair, range(12, 20))
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), atol=0, rtol=0)


def test_counters_stay_whole_beyond_what_the_weights_type_can_count():
    table = ones(2, dtype=torch.bfloat16)
    touch(table, optimizer := AdamAR(table.parameters(), alpha=0.1), [0])
    saved = optimizer.state_dict()
    saved["state"][0].update(step=2**24 + 3, last_touch=torch.tensor([257, 2**24 + 1]))
    optimizer.load_state_dict(saved)
    state = optimizer.state[table.weight]
    assert (state["step"], state["last_touch"].tolist()) == (2**24 + 3, [257, 2**24 + 1])
    assert state["exp_avg_sq"].dtype == torch.float32


@pytest.mark.parametrize("attach", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_decay_below_the_spacing_is_not_lost(dtype, attach):
    table = ones(300, 16, dtype)
    optimizer = AdagradAR(table.parameters(), alpha=1e-5)
    for _ in range(20):
        touch(table, optimizer.attach(table) if attach else optimizer, [0])
        rows = table(torch.arange(1, 300, device=tiny.DEVICE))
    assert 1 - rows.double().mean().item() == pytest.approx(1e-5 * 190, rel=0.1)


def test_idle_rows_fall_to_a_hundredth_in_three_over_root_alpha_steps():
    table = ones(2)
    touch(table, optimizer := AdamAR(table.parameters(), alpha=1e-3).attach(table), *[[0]] * 95)
    assert optimizer.state[table.weight]["step"] == 95
    assert table.weight[1].item() == pytest.approx(0.01, rel=0.1)


def saved_alone(weight):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "read",
    [
        saved_alone,
        copy.deepcopy,
        lambda weight: weight.data,
        lambda weight: torch.tensor(weight.detach().cpu().numpy(), device=weight.device),
        lambda weight: torch._foreach_mul([weight], 2.0)[0],
        lambda weight: nn.functional.embedding(torch.arange(14, device=weight.device), weight),
    ],
)
def test_the_weight_is_right_however_it_is_saved_or_read_and_training_pays_nothing(read):
    (model, optimizer), (eager, _) = trained(), trained(attach=False)
    model(ids_of(0)).backward()
    optimizer.zero_grad()
    weight = dict(model.named_parameters())["bag.weight"]
    assert (weight.shape, weight.grad) == (eager.bag.weight.shape, None)
    assert optimizer._tables[weight].owes
    torch.testing.assert_close(found := read(weight), read(eager.bag.weight))
    assert type(weight) is nn.Parameter and type(found) in (torch.Tensor, nn.Parameter)


def saved_whole(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_whole, pickle.loads])
def test_a_copy_is_flushed_and_free_of_the_optimizer(duplicate):
    (model, optimizer), (eager, plain) = trained(), trained(attach=False)
    optimizer.attach(model)
    assert len(model.table._forward_pre_hooks) == 1
    twin = duplicate(pickle.dumps(model) if duplicate is pickle.loads else model)
    assert_same(twin, eager)
    assert b"thalweg" not in pickle.dumps(twin) and vars(twin.bag).keys() == vars(eager.bag).keys()
    for pair in ((model, optimizer), (eager, plain)):
        click_steps(*pair, range(5))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("replaced", [False, True])
def test_a_dropped_or_replaced_optimizer_pays_its_debt_and_unhooks(replaced):
    model, optimizer = trained()
    if replaced:
        later = AdamAR(model.parameters(), alpha=0.1).attach(model)
        assert_same(model, trained(attach=False)[0])
    del optimizer
    gc.collect()
    assert_same(model, trained(attach=False)[0])
    assert len(model.table._forward_pre_hooks) == replaced
    if replaced:
        click_steps(model, later, range(2))


class Shifted(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + 1)


def test_a_table_that_is_read_past_the_hook_is_not_deferred():
    tied = nn.ModuleList([nn.Embedding(4, 2, sparse=True), nn.Linear(2, 4)])
    tied[1].weight = tied[0].weight
    pruned = prune.identity(nn.Embedding(4, 2, sparse=True), "weight")
    for model in (tied, pruned, Shifted(4, 2, sparse=True), nn.Embedding(4, 2)):
        with pytest.warns(UserWarning, match="no table to defer"):
            AdamAR(model.parameters(), alpha=0.1).attach(model)
        assert not any(module._state_dict_pre_hooks for module in model.modules())


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_a_trace_is_refused_until_the_table_is_flushed():
    (model, optimizer), ids = trained(), ids_of(0)
    with pytest.raises(RuntimeError, match=r"flush\(\) first"):
        torch.jit.trace(model, ids)
    with pytest.raises(RuntimeError, match=r"flush\(\) first"):
        model.table._replicate_for_data_parallel()(ids)
    optimizer.flush()
    torch.testing.assert_close(torch.jit.trace(model, ids)(ids + 1), trained(False)[0](ids + 1))


def test_a_later_lookup_does_not_spoil_an_earlier_graph_and_a_scaler_works():
    def result(attach):
        bag = seeded(lambda: nn.EmbeddingBag(14, 2, mode="sum", sparse=True), torch.float32)
        optimizer = AdagradAR(bag.parameters(), alpha=0.05)
        scaler = torch.amp.GradScaler(tiny.DEVICE.type, enabled=attach)
        weights = torch.ones(3, 2, device=tiny.DEVICE, requires_grad=True)
        for step in range(6):
            (optimizer.attach(bag) if attach else optimizer).zero_grad()
            both = [bag(ids_of(seed), per_sample_weights=weights) for seed in (step, -step)]
            scaler.scale((both[0] * both[1]).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return bag.state_dict(), weights.grad / scaler.get_scale()

    torch.testing.assert_close(result(True), result(False))


def test_bad_options_are_named():
    weights = [nn.Parameter(torch.ones(2))]
    for option in (
        {"alpha": 1},
        {"betas": (0.9, 1)},
        {"betas": 0.9},
        {"eps": 0},
        {"weight_decay": 1},
    ):
        with pytest.raises(ValueError, match=next(iter(option))):
            AdamAR([{"params": weights} | option], alpha=0)
    with pytest.raises(ValueError, match="initial_accumulator_value"):
        AdagradAR(weights, alpha=0, initial_accumulator_value=-1)
    with pytest.raises(TypeError, match="alpha"):
        AdamAR(weights)
    (optimizer := AdamAR(weights, alpha=0)).param_groups[0]["alpha"] = -0.1
    with pytest.raises(ValueError, match="alpha"):
        optimizer.step()
