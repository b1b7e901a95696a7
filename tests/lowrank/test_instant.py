import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests import processes, tiny
from tests.integrations.trainers import trainer
from tests.lowrank.nets import OPTIONS, Net, batch, train
from thalweg.lm import causal_lm_loss
from thalweg.lowrank import instant, pack_saved
from thalweg.optim import LayerwiseSignSGD


def converted(net=None, **options):
    net = net or Net()
    return net, instant(net, **OPTIONS | options)


def gradients(net, x):
    return torch.autograd.grad(net(x), [p for p in net.parameters() if p.requires_grad])


def cosine(first, second):
    a, b = (torch.cat([part.flatten().float() for part in parts]) for parts in (first, second))
    return nn.functional.cosine_similarity(a, b, dim=0).item()


def test_the_model_stays_the_same_model():
    net = Net()
    net.blocks[1].up.weight = net.blocks[0].up.weight
    net.blocks[0].down.requires_grad_(False)
    before, frozen = dict(net.named_parameters()), net.blocks[0].down.weight.clone()
    state = torch.get_rng_state()
    handle = converted(net)[1]
    train(net, range(3))
    assert all(p is before[name] for name, p in net.named_parameters())
    assert torch.equal(frozen, net.blocks[0].down.weight) and torch.equal(
        state, torch.get_rng_state()
    )
    assert handle.ranks()["blocks.0.down"][0] is None and handle.ranks()["head"] == (None, None)
    (plain := Net()).load_state_dict(net.state_dict())
    assert torch.equal(plain(batch(0)), net(batch(0))) and b"thalweg" not in pickle.dumps(
        net.blocks[0].up
    )
    assert type(copy.deepcopy(net).head) is nn.Linear
    with pytest.raises(ValueError, match="already applied"):
        instant(net)
    handle.remove()
    assert type(net.head) is nn.Linear and converted(net)


@pytest.mark.parametrize("how", ["eval", "energy", "ratio", "longer"])
def test_where_it_must_run_exactly_it_does(how):
    net, _ = converted(**{"energy": {"energy": 1}, "ratio": {"max_ratio": 0.01}}.get(how, {}))
    train(net, range(2)).train(how != "eval")
    x = batch(9, length=31 if how == "longer" else 30)
    torch.testing.assert_close(gradients(net, x), gradients(copy.deepcopy(net), x))


def test_what_is_left_exact_is_listed_with_its_reason():
    class Own(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    parts = {
        "own": Own(32, 32),
        "attention": nn.MultiheadAttention(32, 2),
        "thin": nn.Linear(32, 8),
    }
    parts |= {"grouped": nn.Conv2d(64, 64, 3, groups=2), "lm": tiny.model("gpt2", layers=1)}
    parts |= {"mirror": nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect")}
    parts |= {"normed": nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))}
    handle = instant(nn.ModuleDict(parts), exclude=["mlp"])
    assert list(handle.ranks()) == [
        f"lm.transformer.h.0.attn.{name}" for name in ("c_attn", "c_proj")
    ]
    reasons = {"own": "forward", "attention.out_proj": "never calls", "thin": "32 wide"}
    reasons |= {"grouped": "grouped", "mirror": "padding", "lm.lm_head": "output embedding"}
    reasons |= {"normed": "parametrised", "lm.transformer.h.0.mlp.c_fc": "excluded"}
    assert all(words in handle.skipped[name] for name, words in reasons.items())
    with pytest.raises(ValueError, match=r"no linear layer.*32 wide"):
        instant(nn.Linear(8, 64))


@pytest.mark.parametrize(
    "options",
    [
        {"energy": 0},
        {"energy": 95},
        {"max_ratio": 2},
        {"oversample": -1},
        {"every": 4},
        {"exclude": "("},
    ],
    ids=str,
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        instant(Net(), **options)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    plain, lean = (train(converted(Net(reentrant=how))[0], range(7)) for how in (None, reentrant))
    torch.testing.assert_close(lean.state_dict(), plain.state_dict())
    assert tiny.moved(tiny.weights(plain), tiny.weights(train(Net(), range(7))))


def test_recomputing_stops_before_a_blocks_last_product_as_it_does_in_a_plain_model():
    def products(net):
        loss = train(net, range(2))(batch(2))
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.addmm]

    assert products(converted(Net(reentrant=False))[0]) == products(Net(reentrant=False))


@pytest.mark.parametrize("stop", [0, 1, 3, 5])
def test_resuming_is_exact_also_inside_a_calibration(stop):
    net, handle = converted()
    torch.save((train(net, range(stop)).state_dict(), handle.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh, other = converted()
    fresh.load_state_dict(weights)
    other.load_state_dict(state)
    assert not tiny.moved(*(tiny.weights(train(one, range(stop, 8))) for one in (net, fresh)))
    with pytest.raises(ValueError, match=r"other layers.*blocks\.2"):
        converted(Net(3))[1].load_state_dict(state)
    with pytest.raises(ValueError, match="version 2"):
        other.load_state_dict(state | {"version": 2})


def test_the_clock_counts_each_step_of_the_models_own_optimizer_once():
    class Twice(torch.optim.SGD):
        def step(self):
            super().step()

    net, handle = converted()
    stranger, optimizer = torch.optim.SGD([torch.zeros(1)]), Twice(net.parameters())
    for step in range(3):
        for part in range(2):
            net(batch(part)).backward()
            stranger.step()
        assert handle.state_dict()["steps"] == step
        assert (handle.ranks()["blocks.0.up"][1] is None) == (step < 2)
        optimizer.step()


def test_it_works_without_its_handle_and_keeps_no_model_alive():
    net, weight = converted()[0], None
    gc.collect()
    assert not tiny.moved(*(tiny.weights(train(n, range(4))) for n in (net, converted()[0])))
    weight, net = weakref.ref(net.head.weight), None
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_an_overflow(dtype):
    (net, handle), (full, _) = converted(), converted()
    for one in (net, full):
        with torch.autocast(tiny.DEVICE.type, dtype, enabled=one is net):
            one(batch(0)).backward()
            (one(batch(1)) * torch.inf).backward()
        one.zero_grad()
        train(one, range(2))
    with torch.autocast(tiny.DEVICE.type, dtype):
        found = gradients(net, batch(5))
    assert None not in handle.ranks()["blocks.0.up"] and found[0].dtype == torch.float32
    assert cosine(found, gradients(full, batch(5))) > 0.99


def test_a_gradient_that_was_all_zero_stays_exact():
    net, handle = converted()
    train(net, range(2), run=lambda x: 0 * net(x))
    assert all(ranks[1] is None for ranks in handle.ranks().values())


def test_compiled_steps_equal_eager_ones_and_compressed_ones_are_one_graph():
    (net, _), (eager, _) = converted(Net(1)), converted(Net(1))
    train(net, range(2), run=torch.compile(net, backend="eager"))
    torch._dynamo.reset()
    train(net, range(2, 4), run=torch.compile(net, backend="aot_eager", fullgraph=True))
    train(net, range(4, 7))
    torch.testing.assert_close(net.state_dict(), train(eager, range(7)).state_dict())


def test_two_processes_keep_their_own_bases_and_one_model():
    assert processes.succeed("-m", "tests.lowrank.nets", ranks=2).stdout.count("checked") == 2


@pytest.mark.filterwarnings("error")
def test_many_layers_that_pass_gradients_on_are_warned_of_once():
    train(converted(Net(8))[0], range(2))
    train(converted(Net(9), exact_input=True)[0], range(2))
    with pytest.warns(UserWarning, match="27 compressed layers") as caught:
        train(converted(Net(9))[0], range(6))
    assert len(caught) == 1


def test_a_stock_trainer_drives_the_clock(tmp_path):
    from transformers import Trainer

    net, handle = converted(tiny.model("gpt2", layers=1))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    trainer(Trainer, net, optimizer, tmp_path, gradient_accumulation_steps=2).train()
    assert handle.state_dict()["steps"] == 6 and None not in sum(handle.ranks().values(), ())


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("done", [0, 1, 3, 4])
def test_the_audit_is_right_and_leaves_everything_as_it_was(done, reentrant):
    def make():
        net, handle = converted(Net(reentrant=reentrant))
        net.stem = nn.Sequential(net.stem, nn.BatchNorm1d(30), nn.Dropout(0.3)).to(tiny.DEVICE)
        torch.manual_seed(0)
        train(net, range(done))(batch(7)).backward()
        return net, handle

    net, handle = make()
    audit = handle.audit(lambda: net(batch(8)))
    assert audit.in_sample == (done < 2) == ("same batch" in str(audit))
    assert audit.cosines["head"] == pytest.approx(1) and audit.cosines["blocks.0.up"] < 0.9999
    assert audit.compressed_bytes < audit.exact_bytes or reentrant is not None
    after = train(net, range(done, 7)).state_dict()
    assert not tiny.moved(after, train(make()[0], range(done, 7)).state_dict())


def test_the_audits_figures_are_those_of_the_passes():
    net, handle = converted()
    train(net, range(2))
    audit, names = handle.audit(lambda: net(batch(8))), [n for n, _ in net.named_parameters()]
    pairs = zip(
        names, gradients(net, batch(8)), gradients(copy.deepcopy(net), batch(8)), strict=True
    )
    wanted = {n.removesuffix(".weight"): cosine([a], [b]) for n, a, b in pairs if "weight" in n}
    assert audit.cosines == pytest.approx(wanted, abs=1e-5)
    # Each block frees the one input of up and gate, and that of down, and keeps them projected.
    ranks = [[audit.ranks[f"blocks.{n}.{name}"][0] for name in ("up", "down")] for n in (0, 1)]
    freed = sum(4 * 3 * (32 * (30 - up) + 48 * (30 - down)) for up, down in ranks)
    assert audit.exact_bytes - audit.compressed_bytes == freed
    with pytest.raises(ValueError, match="training mode"):
        handle.audit(lambda: net.eval()(batch(8)))


def test_under_the_lean_loss_and_a_sign_optimizer_the_audit_moves_nothing():
    def train_after(audits):
        net, handle = converted(tiny.model(layers=2).bfloat16().train())
        optimizer = LayerwiseSignSGD(net, lr=0.01)
        for step in range(4):
            if audits:
                with pack_saved(net):
                    assert handle.audit(lambda: causal_lm_loss(net, **tiny.batch(9))).cosines
            causal_lm_loss(net, **tiny.batch(step)).backward()
            optimizer.step()
        assert handle.state_dict()["steps"] == 4
        return tiny.weights(net)

    assert not tiny.moved(train_after(audits=True), train_after(audits=False))


@pytest.mark.parametrize(("shape", "words"), [((8, 64), "2-D inputs"), ((8, 6, 64), "max_ratio")])
def test_a_run_that_compresses_nothing_raises_after_its_first_calibration(shape, words):
    net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    optimizer, handle = torch.optim.SGD(net.parameters(), 0.1), instant(net, calibration_steps=2)
    with pytest.raises(ValueError, match=f"compresses nothing.*{words}"):
        for _ in range(4):
            net(torch.randn(shape)).square().mean().backward()
            optimizer.step()
    assert handle.state_dict()["steps"] == 3
