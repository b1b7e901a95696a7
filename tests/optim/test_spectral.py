"""SpectralAdafactor against its formulas. Run on two ranks, this file checks the mean."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import Trainer, TrainingArguments

from tests import processes, tiny
from thalweg.lm import causal_lm_loss
from thalweg.optim import LayerwiseSignSGD, SpectralAdafactor, _update
from thalweg.optim._spectral_rule import first_basis

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


class Reference:
    """The method's page, line by line, with every matrix formed and a full SVD."""

    def __init__(self, model, lr):
        self.model, self.lr, self.history, self.bases = model, lr, {}, {}

    def average(self, key, value):
        self.history.setdefault(key, []).append(value)
        weights = [0.99**age for age in range(len(self.history[key]))][::-1]
        return sum(w * v for w, v in zip(weights, self.history[key], strict=True)) / sum(weights)

    def matrix(self, key, g):
        if len(g) < g.shape[1]:
            return self.matrix(key, g.T).T
        r, c = (self.average((key, axis), g.square().mean(axis)) for axis in (1, 0))
        u = g / (r[:, None] * c / c.mean()).sqrt()
        start = self.bases.get(key, first_basis(g.shape[1], g).bfloat16()).to(g)
        basis = torch.linalg.qr(u.T @ u @ start).Q
        left, values, right = torch.linalg.svd(u @ basis, full_matrices=False)
        self.bases[key] = (basis @ right.T).bfloat16()
        level = ((u.square().sum() - values.square().sum()) / (g.shape[1] - len(values))).sqrt()
        u = u - left * (values - level).clamp(min=0) @ right @ basis.T
        return math.sqrt(len(g)) * u / level

    def table(self, key, g):
        earlier = self.bases.get(key, g.square().mean(0))
        self.bases[key] = self.average((key, "columns"), g.square().mean(0))
        g = g / (earlier / earlier.mean()).sqrt()
        rows = self.average((key, "rows"), g.square().mean(1))
        return g / (rows[:, None] + len(g) * earlier.mean() / 4096).sqrt()

    @torch.no_grad()
    def step(self):
        for name, parameter in self.model.named_parameters():
            g, parameter.grad = parameter.grad, None
            if "embed" in name or "lm_head" in name:
                update = self.table(name, g)
            elif g.ndim == 1:
                update = g / self.average(name, g.square()).sqrt()
            elif g.ndim == 3:
                update = torch.stack([self.matrix((name, n), one) for n, one in enumerate(g)])
            else:
                update = self.matrix(name, g)
            parameter -= self.lr * update


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_it_matches_the_reference_over_several_steps(family, monkeypatch):
    monkeypatch.setattr(_update, "_CPU_CHUNK", 2000)
    model = tiny.model(family, layers=2, **(EXPERTS if "moe" in family else {}))
    twin, start = copy.deepcopy(model), tiny.weights(model)
    optimizer, reference = SpectralAdafactor(model, lr=1e-3), Reference(twin, 1e-3)
    for step in range(4):
        batch = tiny.batch(step, rows=4, length=32)
        causal_lm_loss(model, **batch).backward()
        optimizer.step()
        twin(**batch).loss.backward()
        reference.step()
    for name, wanted in tiny.weights(twin).items():
        gap = model.get_parameter(name) - wanted
        assert gap.norm() < 2e-3 * (wanted - start[name]).norm(), name


def step_of(gradient, steps=1):
    layer = nn.Linear(*gradient.shape[::-1], bias=False, device=tiny.DEVICE)
    optimizer = SpectralAdafactor(layer, lr=1.0)
    for _ in range(steps):
        nn.init.zeros_(layer.weight)
        layer.weight.backward(gradient.to(tiny.DEVICE).clone())
        optimizer.step()
    return -layer.weight.detach().cpu(), optimizer


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
def test_a_step_has_no_ruling_direction_and_ignores_the_gradients_size(seed, scale):
    generator = torch.Generator().manual_seed(seed)
    rows, columns = torch.randint(40, 200, (2,), generator=generator).tolist()
    noise, left, right = (
        torch.randn(shape, generator=generator)
        for shape in ((rows, columns), (rows, 2), (2, columns))
    )
    gradient = noise + left @ right
    step, _ = step_of(gradient * scale, steps=3)
    torch.testing.assert_close(step, step_of(gradient, steps=3)[0], atol=0.02, rtol=0)
    assert step.square().mean().sqrt() == pytest.approx(1, abs=1e-3)
    ruling = [torch.linalg.matrix_norm(m, 2) / m.norm() for m in (step, gradient)]
    assert ruling[0] < 0.5 * ruling[1] and (step * gradient).sum() > 0


def test_the_gradient_of_one_token_is_not_turned_into_noise():
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(96, 1, generator=generator), torch.randn(1, 64, generator=generator)
    step, _ = step_of(left @ right)
    # Scaled by its rows and columns, such a gradient is its own sign.
    torch.testing.assert_close(step, (left @ right).sign() / 8, atol=0.02, rtol=0)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_gradient_that_is_not_finite_or_overflows_moves_nothing(value):
    with pytest.warns(UserWarning, match="skipped"):
        step, optimizer = step_of(torch.full((8, 8), value))
    assert not step.any() and optimizer.skipped_tensors == 1
    assert not any(optimizer.state.values())


def test_an_idle_expert_stays_put_and_a_token_never_seen_hardly_moves():
    model = tiny.model("qwen3_moe", layers=1, vocabulary=20_000, **EXPERTS)
    experts = model.model.layers[0].mlp.experts.down_proj
    experts.register_hook(lambda grad: grad * torch.tensor([0, 1, 1]).to(grad)[:, None, None])
    before, optimizer = tiny.weights(model), SpectralAdafactor(model, lr=1e-3)
    for step in range(4):
        causal_lm_loss(model, **tiny.batch(step, vocabulary=20)).backward()
        optimizer.step()
    moved = (experts - before["model.layers.0.mlp.experts.down_proj"]).flatten(1).any(1)
    assert moved.tolist() == [False, True, True]
    change = (model.lm_head.weight - before["lm_head.weight"]).norm(dim=1)
    assert change[20:].mean() < 0.05 * change[:20].mean()


def test_its_state_is_small_and_no_sign_optimizers():
    model = tiny.model(width=512, layers=1)
    optimizer = SpectralAdafactor(model)
    causal_lm_loss(model, **tiny.batch()).backward()
    optimizer.step()
    held = [v for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v)]
    assert sum(v.nbytes for v in held) < 0.03 * sum(p.nbytes for p in model.parameters())
    saved, sign = optimizer.state_dict(), LayerwiseSignSGD(model)
    with pytest.raises(ValueError, match="not the state"):
        sign.load_state_dict(saved)
    with pytest.raises(ValueError, match="not the state"):
        SpectralAdafactor(model).load_state_dict(sign.state_dict())


def test_the_stock_trainer_resumes_exactly_and_cannot_accumulate(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny.batch(rows=8)["input_ids"].tolist()]

    def train(resume=None, **more):
        model = tiny.model(layers=1)
        settings = TrainingArguments(
            tmp_path, per_device_train_batch_size=2, max_steps=4, save_steps=2, report_to=[], **more
        )
        optimizers = (SpectralAdafactor(model, lr=1e-2), None)
        Trainer(model, settings, train_dataset=rows, optimizers=optimizers).train(resume)
        return tiny.weights(model)

    whole = train()
    assert tiny.moved(whole, tiny.weights(tiny.model(layers=1))) == whole.keys()
    assert not tiny.moved(whole, train(str(tmp_path / "checkpoint-2")))
    with pytest.raises(RuntimeError, match="cannot accumulate"):
        train(gradient_accumulation_steps=2)


def test_two_processes_equal_one_with_all_the_rows():
    processes.succeed("-m", "tests.optim.test_spectral", ranks=2)


if __name__ == "__main__":
    alone, shared = (tiny.model("qwen3_moe", layers=1, **EXPERTS) for _ in range(2))
    batches = [tiny.batch(step, rows=4, length=32) for step in range(3)]

    def train(model, rows):
        optimizer = SpectralAdafactor(model, lr=1e-3)
        for batch in batches:
            causal_lm_loss(model, **{k: v[rows] for k, v in batch.items()}, num_items=1).backward()
            optimizer.step()
        return tiny.weights(model)

    with pytest.warns(UserWarning, match="works alone"):
        wanted = train(alone, slice(None))
    dist.init_process_group("gloo")
    torch.testing.assert_close(
        train(shared, slice(dist.get_rank(), None, 2)), wanted, atol=1e-5, rtol=0
    )
    dist.destroy_process_group()
