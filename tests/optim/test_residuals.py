import copy

import pytest
import torch
from torch import nn

from tests import tiny
from thalweg.finetune._optimizers._adamw import RoundedAdamW
from thalweg.optim import ABSignSGD, LayerwiseSignSGD, SpectralAdafactor
from thalweg.optim._residuals import Residual, keep_residuals

BUILDERS = {
    "spectral": SpectralAdafactor,
    "layerwise": LayerwiseSignSGD,
    "absignsgd": ABSignSGD,
    "adamw": lambda model, lr: RoundedAdamW(model.parameters(), lr, seed=0),
}


def stored(exact, key=0):
    weights = torch.empty_like(exact, dtype=torch.bfloat16)
    residual = Residual(torch.empty_like(exact, dtype=torch.int8).flatten(), 0)
    residual.store_(weights, exact.clone(), (key,))
    return weights, residual.exact(weights)


def test_a_value_is_kept_to_24_bits_and_the_weight_is_its_nearest():
    generator = torch.Generator().manual_seed(0)
    exact = torch.randn(300, 200, generator=generator) * torch.logspace(-20, 20, 200)
    exact[0, :4] = torch.tensor([0.0, -0.0, 1 - 2**-12, -2 + 2**-20])
    weights, kept = (part.cpu() for part in stored(exact.to(tiny.DEVICE)))
    assert ((kept - exact).abs() <= 2**-15 * exact.abs()).all()
    assert torch.equal((weights - kept).abs(), (kept.bfloat16() - kept).abs())
    assert torch.equal(stored(kept.to(tiny.DEVICE), key=1)[1].cpu(), kept)


def test_a_step_below_the_last_bit_is_right_on_average():
    kept = stored(torch.full((2**16,), -1.5 - 2**-17, device=tiny.DEVICE))[1].cpu().double()
    assert kept.mean() + 1.5 == pytest.approx(-(2**-17), rel=0.03)


@pytest.mark.parametrize("name", BUILDERS)
def test_small_steps_follow_those_in_float32(name):
    """The loss is linear, so that the gradients do not depend on how the weights were rounded."""
    torch.manual_seed(0)
    layers = [nn.Linear(12, 20), nn.Linear(20, 12), nn.Embedding(30, 12)]
    start = nn.ModuleList(layers).bfloat16().to(tiny.DEVICE)

    def train(model, residuals):
        optimizer, generator = BUILDERS[name](model, lr=1e-4), torch.Generator().manual_seed(0)
        assert not residuals or len(keep_residuals(optimizer)) == 5
        for _ in range(12):
            pulls = [
                torch.randn(p.shape, generator=generator).bfloat16() for p in start.parameters()
            ]
            pairs = zip(model.parameters(), pulls, strict=True)
            sum((p * pull.to(p)).sum() for p, pull in pairs).backward()
            optimizer.step()
            optimizer.zero_grad()
        kept = optimizer._residuals
        exact = [kept[p].exact(p.detach()) if kept else p.detach() for p in model.parameters()]
        return torch.cat([part.float().flatten().cpu() for part in exact])

    wanted = train(copy.deepcopy(start).float(), False)
    rounded, kept = (
        (train(copy.deepcopy(start), keeps) - wanted).norm() for keeps in (False, True)
    )
    assert kept < rounded / 10
