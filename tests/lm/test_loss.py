import copy
import warnings

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from thalweg.lm import _products, causal_lm_logps, causal_lm_loss
from thalweg.lm._head import LogitTransform, tiled_losses
from thalweg.optim import ABSignSGD, LayerwiseSignSGD
from thalweg.verify._allocations import peak_bytes

on_cpu = pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="about the CPU's passes")
HEADS = {
    "llama": {},
    "gpt2": {},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "phi": {},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"num_local_experts": 4},
}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


def assert_as_stock(model, batch):
    stock = model(**batch).loss
    expected = gradients(model, stock)
    lean = causal_lm_loss(model, **batch)
    torch.testing.assert_close(lean, stock)
    torch.testing.assert_close(gradients(model, lean), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", HEADS)
def test_loss_and_gradients_are_the_stock_ones_with_no_fallback(family):
    model = tiny.model(family, vocabulary=2500, **HEADS[family])
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    batch = tiny.batch(vocabulary=2500)
    batch["attention_mask"] = torch.ones_like(batch["labels"])
    batch["attention_mask"][0, :2] = 0
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(falls back|stock pass)")
        assert_as_stock(model, batch)


@given(
    st.integers(1, 9),
    st.sampled_from([1, 7, 1024, 1025, 2100]),
    st.sampled_from([0.1, 30.0]),
    st.sampled_from([LogitTransform(), LogitTransform(0.5), LogitTransform(2.0, 5.0)]),
    st.booleans(),
)
def test_tiles_match_the_whole_softmax(count, vocabulary, spread, transform, bias):
    torch.manual_seed(count)
    head = torch.nn.Linear(6, vocabulary, bias=bias, dtype=torch.float64)
    hidden = (spread * torch.randn(count, 6, dtype=torch.float64)).requires_grad_()
    labels, upstream = torch.randint(vocabulary, (count,)), torch.randn(count, dtype=torch.float64)
    labels[0] = vocabulary - 1
    logits = head(hidden) * transform.scale
    if transform.cap:
        logits = transform.cap * torch.tanh(logits / transform.cap)
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    got, inputs = tiled_losses(hidden, labels, head, transform), [hidden, *head.parameters()]
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        torch.autograd.grad(got, inputs, upstream), torch.autograd.grad(expected, inputs, upstream)
    )


def test_num_items_makes_micro_batches_add_up():
    model, batch = tiny.model(), tiny.batch()
    count = (batch["labels"][:, 1:] != -100).sum()
    rows = zip(batch["input_ids"][:, None], batch["labels"][:, None], strict=True)
    parts = sum(causal_lm_loss(model, ids, labels, num_items=count) for ids, labels in rows)
    torch.testing.assert_close(parts, model(**batch).loss)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.filterwarnings("ignore:.*falls back")
def test_no_labels_give_a_loss_and_gradients_of_zero(hooked):
    model, ids = tiny.model(), tiny.batch()["input_ids"]
    if hooked:
        model.lm_head.register_forward_hook(lambda module, args, out: out.relu())
    loss = causal_lm_loss(model, ids, torch.full_like(ids, -100))
    found = gradients(model, loss)
    assert loss == 0
    assert found and not any(gradient.any() for gradient in found.values())


class LateCap(transformers.LlamaForCausalLM):
    """Caps its logits in a way that no config shows, and that small logits do not reveal."""

    def forward(self, input_ids, labels=None, **options):
        out = super().forward(input_ids, **options)
        out["logits"] = 40 * torch.tanh(out.logits / 40)
        if labels is not None:
            out["loss"] = self.loss_function(out.logits, labels, self.config.vocab_size)
        return out


class NeedsCache(transformers.LlamaForCausalLM):
    def forward(self, input_ids, use_cache=True, **options):
        return super().forward(input_ids if use_cache else input_ids.flip(1), **options)


@pytest.mark.parametrize(("kind", "words"), [(LateCap, "falls back"), (NeedsCache, "cache")])
def test_a_model_that_the_lean_pass_would_get_wrong_falls_back(kind, words):
    model = kind(tiny.model().config).to(tiny.DEVICE).eval()
    with pytest.warns(UserWarning, match=words):
        assert_as_stock(model, tiny.batch())


def test_an_auxiliary_loss_is_not_dropped():
    model = tiny.model("mixtral", num_local_experts=4, output_router_logits=True)
    with pytest.warns(UserWarning, match="falls back"):
        assert_as_stock(model, tiny.batch())


def test_an_auxiliary_loss_is_kept_where_the_probe_tells_nothing(monkeypatch):
    monkeypatch.setattr("thalweg.lm._probe._probe", lambda *_, **__: None)
    model = tiny.model("mixtral", num_local_experts=4, output_router_logits=True)
    assert_as_stock(model, tiny.batch())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_adapters_get_their_gradients_also_on_the_head(targets):
    config = peft.LoraConfig(target_modules=targets, task_type="CAUSAL_LM")
    assert_as_stock(peft.get_peft_model(tiny.model("qwen3"), config), tiny.batch())


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_host_checkpointing_is_neither_doubled_nor_changed(reentrant):
    model, calls = tiny.model().train(), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_as_stock(model, tiny.batch())
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    causal_lm_loss(model, **tiny.batch()).backward()
    assert len(calls) == 2
    assert model.model.layers[0].gradient_checkpointing
    assert not any("forward" in vars(module) for module in model.modules())


def test_recomputing_replays_dropout_and_changes_no_bit():
    model, found = tiny.model("gpt2").train(), []
    for keep in (0, 3):
        torch.manual_seed(0)
        found.append(gradients(model, causal_lm_loss(model, **tiny.batch(), keep_layers=keep)))
    assert not tiny.moved(*found)
    assert model.training


def test_packed_rows_do_not_see_each_other():
    model, ids = tiny.model(), tiny.batch()["input_ids"]
    labels = ids.clone()
    labels[:, 0] = -100
    positions = torch.arange(12, device=tiny.DEVICE).repeat(2)[None]
    packed = causal_lm_loss(model, ids.view(1, -1), labels.view(1, -1), position_ids=positions)
    torch.testing.assert_close(packed, model(ids, labels=labels).loss)


@on_cpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_are_computed_with_in_float32(family, dtype, monkeypatch):
    monkeypatch.setattr(_products, "_UPCAST_ELEMENTS", 1)
    monkeypatch.setattr(_products, "_UPCAST_ROWS", 48)
    half = tiny.model(family, width=64).to(dtype)
    full, batch = copy.deepcopy(half).float(), tiny.batch()
    stock, lean = full(**batch).loss, causal_lm_loss(half, **batch)
    torch.testing.assert_close(lean, stock, rtol=1e-5, atol=1e-5)
    expected = gradients(full, stock)
    for name, gradient in gradients(half, lean).items():
        assert gradient.dtype == dtype
        assert (gradient - expected[name]).norm() <= 0.01 * expected[name].norm() + 1e-6


@on_cpu
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_the_onednn_products_give_the_stock_gradients(family, monkeypatch):
    monkeypatch.setattr(_products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(_products, "_ONEDNN_LEAST", 1)
    assert_as_stock(tiny.model(family, vocabulary=1500), tiny.batch())


def test_autocast_gives_about_the_stock_loss():
    model, batch = tiny.model(), tiny.batch()
    with torch.autocast(tiny.DEVICE.type, torch.bfloat16):
        stock, lean = model(**batch).loss, causal_lm_loss(model, **batch)
    torch.testing.assert_close(lean, stock, rtol=1e-2, atol=0)
    assert gradients(model, lean).keys() == dict(model.named_parameters()).keys()


@on_cpu
@pytest.mark.parametrize("kind", [ABSignSGD, LayerwiseSignSGD])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 0.15), (torch.bfloat16, 0.3)])
def test_no_step_forms_the_logits_or_the_vocabulary_gradient(kind, dtype, bound):
    model = tiny.model(vocabulary=150_000, layers=4, width=256).to(dtype)
    batch = tiny.batch(length=64, vocabulary=150_000)
    optimizer = kind(model, **({"order": "cyclic"} if kind is ABSignSGD else {}))

    def steps():
        for _ in range(5 if kind is ABSignSGD else 1):
            causal_lm_loss(model, **batch).backward()
            optimizer.step()

    assert peak_bytes(steps) < bound * sum(p.nbytes for p in model.parameters())


def test_bad_arguments_are_named():
    model, ids = tiny.model(), tiny.batch()["input_ids"]
    with pytest.raises(ValueError, match="shape"):
        causal_lm_loss(model, ids, ids[:, 1:])
    with pytest.raises(ValueError, match="from 0 to 299, got 300"):
        causal_lm_loss(model, ids, torch.full_like(ids, 300))
    with pytest.raises(TypeError, match="causal language model"):
        causal_lm_loss(torch.nn.Linear(2, 2), ids, ids)


@pytest.mark.filterwarnings("ignore:.*falls back")
@pytest.mark.parametrize("tiled", [True, False])
def test_each_rows_log_probability_and_its_gradient_are_those_of_the_logits(tiled):
    model, batch = tiny.model("gemma2"), tiny.batch(rows=3)
    batch["labels"][1] = -100
    if not tiled:
        model.lm_head.__class__ = type("Head", (torch.nn.Linear,), {})
    labels, weights = batch["labels"][:, 1:], torch.tensor([1.0, 5.0, -2.0], device=tiny.DEVICE)
    logits = model(batch["input_ids"]).logits[:, :-1].transpose(1, 2)
    wanted = -torch.nn.functional.cross_entropy(logits, labels, reduction="none").sum(dim=1)
    found = causal_lm_logps(model, **batch)
    ours, theirs = (torch.autograd.grad(x @ weights, model.parameters()) for x in (found, wanted))
    torch.testing.assert_close((found, ours), (wanted, theirs), rtol=1e-4, atol=1e-4)
