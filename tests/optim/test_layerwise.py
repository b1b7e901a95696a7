import copy

import pytest
import torch
from torch import nn

from tests import tiny
from tests.optim.reference import reference_step
from thalweg.lm import causal_lm_loss
from thalweg.optim import LayerwiseSignSGD
from thalweg.optim._signs import sign_step
from thalweg.optim._update import Gradient, StepSize


def stock_loss(model, **batch):
    return model(**batch).loss


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "phi"])
@pytest.mark.parametrize("loss", [causal_lm_loss, stock_loss])
def test_steps_match_the_reference(family, loss):
    model = tiny.model(family, vocabulary=2100).double()
    twin = copy.deepcopy(model)
    optimizer = LayerwiseSignSGD(model, lr=5e-2, weight_decay=0.1)
    for step in range(3):
        batch = tiny.batch(step, vocabulary=2100)
        twin.load_state_dict(model.state_dict())
        reference_step(twin, [twin(**batch).loss], list(tiny.weights(twin)), 5e-2, 0.1)
        loss(model, **batch).backward()
        assert all(p.grad is None for p in model.parameters())
        optimizer.step()
        assert tiny.share_apart(tiny.weights(model), tiny.weights(twin)) < 1e-3


@pytest.mark.filterwarnings("error:.*(falls back|stock pass)")
def test_layers_that_share_keys_and_values():
    options = {"layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 8, "pad_token_id": 0}
    options |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
    options |= {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8}
    model, twin = (tiny.model("gemma4_text", **options) for _ in range(2))
    optimizer = LayerwiseSignSGD(model, lr=5e-2)
    causal_lm_loss(model, **tiny.batch()).backward()
    optimizer.step()
    reference_step(twin, [twin(**tiny.batch()).loss], list(tiny.weights(twin)), 5e-2)
    assert tiny.share_apart(tiny.weights(model), tiny.weights(twin)) < 1e-3


def test_a_shared_weight_moves_once_by_its_whole_gradient():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(layer, nn.Tanh(), layer)
    twin, x = copy.deepcopy(model), torch.linspace(-1, 1, 8).view(2, 4)
    optimizer = LayerwiseSignSGD(model, lr=0.1)
    model(x).square().sum().backward()
    optimizer.step()
    reference_step(twin, [twin(x).square().sum()], ["0.weight", "0.bias"], 0.1)
    torch.testing.assert_close(tiny.weights(model), tiny.weights(twin))


@pytest.mark.parametrize("loss", [causal_lm_loss, stock_loss])
def test_a_second_backward_raises_and_changes_nothing(loss):
    results = []
    for twice in (False, True):
        model = tiny.model()
        optimizer = LayerwiseSignSGD(model, lr=1e-2)
        loss(model, **tiny.batch()).backward()
        if twice:
            with pytest.raises(RuntimeError, match=r"cannot accumulate.*ABSignSGD"):
                loss(model, **tiny.batch(1)).backward()
            with pytest.raises(RuntimeError, match=r"step\(\) first"):
                optimizer.state_dict()
        optimizer.step()
        results.append(tiny.weights(model))
    assert not tiny.moved(*results)


def test_two_losses_in_one_backward_are_one_step():
    model, twin, batches = tiny.model(), tiny.model(), [tiny.batch(0), tiny.batch(1)]
    optimizer = LayerwiseSignSGD(model, lr=1e-2)
    sum(causal_lm_loss(model, **batch) for batch in batches).backward()
    optimizer.step()
    reference_step(twin, [sum(twin(**b).loss for b in batches)], list(tiny.weights(twin)), 1e-2)
    assert tiny.share_apart(tiny.weights(model), tiny.weights(twin)) < 1e-3


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_only_the_tensor_with_a_non_finite_gradient_is_left_alone():
    model = tiny.model()
    optimizer, before = LayerwiseSignSGD(model), tiny.weights(model)
    model.model.norm.weight.register_hook(lambda g: g.index_fill(0, g.argmax()[None], torch.inf))
    causal_lm_loss(model, **tiny.batch()).backward()
    optimizer.step()
    assert tiny.moved(before, tiny.weights(model)) == before.keys() - {"model.norm.weight"}
    assert optimizer.skipped_tensors == 1


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_an_infinite_loss_with_finite_gradients_skips_the_step():
    model, batch = tiny.model("phi"), tiny.batch()
    causal_lm_loss(model, **batch)
    model.lm_head.bias.data[batch["labels"][1, 5]] = -torch.inf
    optimizer, before = LayerwiseSignSGD(model, weight_decay=0.1), tiny.weights(model)
    (loss := causal_lm_loss(model, **batch)).backward()
    optimizer.step()
    assert loss.isinf()
    assert not tiny.moved(before, tiny.weights(model))


def test_embeddings_can_be_left_out_and_rates_set_apart():
    model, name = tiny.model(), "model.layers.0.mlp.up_proj.weight"
    before = tiny.weights(model)
    optimizer = LayerwiseSignSGD(model, lr=1e-2, embeddings=False, lr_scales={name: 0.25})
    causal_lm_loss(model, **tiny.batch()).backward()
    optimizer.step()
    for key, weight in tiny.weights(model).items():
        expected = 0.0025 if key == name else 0.01 * ("layers" in key)
        assert (weight - before[key]).abs().max().item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("finite", [False, True])
def test_the_branchless_step_of_accelerators_equals_the_branch(dtype, finite):
    start = torch.linspace(-1, 1, 60).view(6, 10).to(dtype)
    gradient = Gradient(start.cos() if finite else start / 0, [])
    got, expected, size = start.clone(), start.clone(), StepSize(0.01, 0.1, (0,))
    sign_step(got, gradient, size, only_if=gradient.is_finite(start.device))
    if finite:
        sign_step(expected, gradient, size)
    assert torch.equal(got, expected)
