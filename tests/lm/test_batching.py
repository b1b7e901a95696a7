"""Packed rows, micro-batches and kept logits give the stock pass's loss and gradients."""

import itertools

import pytest
import torch

from tests import tiny
from thalweg._torch._layers import find_layers
from thalweg.lm import _head, batching_of, causal_lm_logps, causal_lm_loss
from thalweg.lm._packing import Group, Pack
from thalweg.optim import SpectralAdafactor

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# Each family's options, and whether it takes micro-batches and packs.
FAMILIES = {
    "llama": ({}, True, True),
    "gpt2": ({}, True, True),
    "gemma2": ({}, True, False),
    "gemma3_text": ({}, True, True),
    "qwen3_moe": (EXPERTS, True, True),
    "mistral": ({"sliding_window": 16}, True, True),
    "mamba": ({}, True, False),
    "mpt": ({}, True, False),
    "bloom": ({}, False, False),
}


def ragged(seed, rows=4, length=24):
    """Rows that begin alike, with prompts and answers of several lengths."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(300, (rows, length), generator=generator)
    ids[:, :10] = ids[0, :10]
    labels = torch.full_like(ids, -100)
    for row in range(rows):
        start, end = sorted(torch.randint(11, length, (2,), generator=generator).tolist())
        labels[row, start : end + 1] = ids[row, start : end + 1]
    return ids.to(tiny.DEVICE), labels.to(tiny.DEVICE)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.filterwarnings("ignore:.*cannot be split")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_arrangement_gives_the_stock_loss_and_gradients(family, monkeypatch):
    monkeypatch.setattr(_head, "TILE", 128)
    options, splits, packs = FAMILIES[family]
    model, (ids, labels) = tiny.model(family, layers=2, **options), ragged(0)
    found = batching_of(model)
    assert (found.micro_batches, found.longest_packed_row > 0) == (splits, packs)
    stock = gradients(model, model(ids, labels=labels).loss)
    for pack, size, keep in itertools.product((False, True), (None, 1, 3), (0, 1)):
        speed = {"pack": pack, "micro_batch_size": size, "keep_layers": keep}
        ours = gradients(model, causal_lm_loss(model, ids, labels, keep_logits=bool(keep), **speed))
        torch.testing.assert_close(ours, stock, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_each_rows_log_probability_is_its_own(seed):
    model, (ids, labels) = tiny.model(layers=2), ragged(seed, rows=5)
    labels[seed % 5] = -100
    with torch.no_grad():
        alone = torch.cat([causal_lm_logps(model, ids[[n]], labels[[n]]) for n in range(5)])
        packed = causal_lm_logps(model, ids, labels, pack=True, micro_batch_size=1 + seed % 4)
    torch.testing.assert_close(packed, alone)


def test_a_shared_prefix_is_packed_once_and_stops_before_the_first_target():
    ids = torch.arange(16).repeat(3, 1)
    ids[2, 12] = 99
    targets = torch.full_like(ids, -100)
    targets[0, 10:14], targets[1, 11:12], targets[2, 15] = 1, 2, 3
    pack = Pack.of(ids, targets, 3)
    assert pack.groups == [Group(10, (4, 2, 6))]
    positions = [*range(10), *range(10, 14), *range(10, 12), *range(10, 16)]
    assert pack.inputs["position_ids"].tolist() == [positions]
    assert pack.targets[pack.targets >= 0].tolist() == [1, 1, 1, 1, 2, 3]


def test_a_model_that_cannot_be_split_says_so():
    with pytest.warns(UserWarning, match="cannot be split into micro-batches"):
        causal_lm_loss(tiny.model("bloom", layers=1), *ragged(0), micro_batch_size=1)


@pytest.mark.parametrize("pack", [False, True])
def test_a_layer_sees_all_micro_batches_and_steps_before_the_next_begins(pack):
    model, events = tiny.model(), []
    batching_of(model)
    optimizer = SpectralAdafactor(model)
    for number, layer in enumerate(find_layers(model)):
        layer.mlp.register_forward_pre_hook(lambda *_, n=number: events.append(("run", n)))
        last = layer.input_layernorm.weight
        last.register_post_accumulate_grad_hook(lambda _, n=number: events.append(("step", n)))
    causal_lm_loss(model, *ragged(0), micro_batch_size=2, keep_layers=0, pack=pack).backward()
    optimizer.step()
    forward = [("run", n) for n in range(3) for _ in range(2)]
    backward = [(event, n) for n in (2, 1, 0) for event in ("run", "run", "step")]
    assert events == forward + backward


@pytest.mark.parametrize("pack", [False, True])
def test_bf16_products_are_those_of_float32_apart_from_rounding(pack):
    model, (ids, labels) = tiny.model().bfloat16(), ragged(0)
    exact, seen = gradients(model, causal_lm_loss(model, ids, labels)), set()
    batching_of(model)
    model.model.layers[0].mlp.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    speed = {"pack": pack, "keep_logits": True, "micro_batch_size": 2, "bf16_products": True}
    loss, found = gradients(model, causal_lm_loss(model, ids, labels, **speed))
    assert seen == {torch.bfloat16} and loss.item() == pytest.approx(exact[0].item(), rel=5e-3)
    for name, gradient in exact[1].items():
        assert (found[name] - gradient).float().norm() < 0.05 * gradient.float().norm()
