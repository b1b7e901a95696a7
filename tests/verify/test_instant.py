"""The check on a tiny random backbone, with a clock that counts compressed layers."""

import types

import pytest
import torch
import transformers

from thalweg.lowrank import _products
from thalweg.verify import _vision, verify
from thalweg.verify._papers import instant as paper

BACKWARD = _products._LinearBackward.backward


def backbone():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "mlp_ratio": 2, "initializer_range": 0.1}
    config = transformers.Dinov2Config(num_hidden_layers=4, patch_size=2, image_size=10, **sizes)
    return transformers.Dinov2Model(config)


@pytest.fixture
def check(monkeypatch, tmp_path):
    ticks = [0.0]

    def now():
        """A second passes at each look, and each compressed layer's backward gives some back."""
        ticks[0] += 1
        return ticks[0]

    def cheaper(ctx, grad):
        ticks[0] -= 0.06 * (ctx.recipe.p is not None)
        return BACKWARD(ctx, grad)

    monkeypatch.delenv("THALWEG_DATA", raising=False)
    for name, value in {"load_backbone": backbone, "_PIXELS": 10, "_DEBIAN": tmp_path}.items():
        monkeypatch.setattr(_vision, name, value)
    monkeypatch.setattr(_vision, "time", types.SimpleNamespace(perf_counter=now))
    monkeypatch.setattr(_products._LinearBackward, "backward", staticmethod(cheaper))
    monkeypatch.setattr(paper, "QUICK", paper._Scale(320, 200, 20, (3e-3,), 2))
    # Two hundred images are far noisier than the rule allows for.
    monkeypatch.setattr(paper, "POINTS", 10)

    def run():
        (entry,) = verify("instant")["papers"]
        assert entry["error"] is None, entry["error"]
        return [claim["verdict"] for claim in entry["claims"]], entry

    return run


def test_the_modest_claims_can_hold_and_the_headlines_do_not(check):
    verdicts, entry = check()
    assert verdicts == ["holds"] * 2 + ["not shown"] * 2, entry["claims"]
    assert "digits" in entry["scale"]


def test_a_backward_pass_that_saves_nothing_and_points_uphill_is_not_shown(check, monkeypatch):
    def uphill(ctx, grad):
        for_x, for_weight, *rest = BACKWARD(ctx, grad)
        return for_x, -for_weight, *rest

    monkeypatch.setattr(_products._LinearBackward, "backward", staticmethod(uphill))
    assert check()[0] == ["not shown"] * 4


def test_without_the_model_nothing_is_tested(monkeypatch):
    def offline(*_, **__):
        raise OSError("no connection")

    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", offline)
    (entry,) = verify("instant")["papers"]
    assert all("model hub" in claim["measured"] for claim in entry["claims"])
