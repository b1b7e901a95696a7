import copy

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tests import tiny
from tests.lm.test_loss import HEADS, assert_as_stock, gradients, on_cpu
from thalweg.lm import causal_lm_loss
from thalweg.lm._probe import support_of

pytestmark = on_cpu


def padded(*lengths, length=12):
    batch = tiny.batch(rows=len(lengths), length=length)
    for row, kept in zip(batch["labels"], lengths, strict=True):
        row[kept:] = -100
    return batch


def layer_flops(model, batch):
    support_of(model)
    with FlopCounterMode(display=False) as counter:
        causal_lm_loss(model, **batch).backward()
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("family", [*HEADS, "mamba"])
def test_loss_and_gradients_are_the_stock_ones(family, masked):
    model, batch = tiny.model(family, **HEADS.get(family, {})), padded(12, 5, 8)
    if masked:
        batch["attention_mask"] = (torch.arange(12) < torch.tensor([[12], [5], [8]])).long()
    assert support_of(model).positionwise
    assert_as_stock(model, batch)
    assert not any("forward" in vars(module) for module in model.modules())


@given(st.lists(st.integers(0, 6), min_size=1, max_size=6), st.integers(0, 4))
def test_any_lengths_and_gaps_in_the_labels(lengths, gap):
    batch = padded(6, *lengths, length=6)
    batch["labels"][:, gap] = -100
    assert_as_stock(tiny.model(layers=2), batch)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_padding_costs_no_product_forward_backward_or_recomputed(family):
    model = tiny.model(family)
    assert layer_flops(model, padded(12, 5, 8, length=24)) == layer_flops(model, padded(12, 5, 8))


def test_adapters_and_half_weights():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    assert_as_stock(peft.get_peft_model(tiny.model("qwen3"), config), padded(12, 5, 8))
    half, batch = tiny.model().bfloat16(), padded(12, 5, 8)
    full = copy.deepcopy(half).float()
    expected = gradients(full, full(**batch).loss)
    for name, gradient in gradients(half, causal_lm_loss(half, **batch)).items():
        assert (gradient - expected[name]).norm() <= 0.01 * expected[name].norm() + 1e-6


def test_a_model_that_looks_ahead_keeps_its_padding():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.BertConfig(
        vocab_size=300, num_hidden_layers=2, initializer_range=0.1, **sizes
    )
    torch.manual_seed(0)
    model = transformers.BertLMHeadModel(config).eval()
    support = support_of(model)
    assert support.tiled and not support.positionwise
    assert_as_stock(model, padded(12, 5, 8))
