"""How to build and to step each optimizer, and the network that all of them train."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

import thalweg.optim
from tests import tiny
from thalweg.optim import AdagradAR, AdamAR, AlignSAM, Signum


def backward_then_step(optimizer, backward):
    backward()
    optimizer.step()


@dataclass(frozen=True)
class Subject:
    """``make(parameters, lr=, seed=, weight_decay=)``; it gets the model if it ``owns_model``."""

    make: Callable
    step: Callable = backward_then_step
    owns_model: bool = False
    accumulates: bool = True


def regularized(kind):
    """Their decay is alpha, which acts on idle rows only."""

    def make(parameters, weight_decay=0.0, **options):
        return kind(parameters, alpha=weight_decay, **options)

    return Subject(make)


def sharpness_aware(parameters, **options):
    return AlignSAM(regularized(AdamAR).make(parameters, **options), rho=0.01)


SUBJECTS = {
    "ABSignSGD": Subject(thalweg.optim.ABSignSGD, owns_model=True),
    "LayerwiseSignSGD": Subject(thalweg.optim.LayerwiseSignSGD, owns_model=True, accumulates=False),
    "SpectralAdafactor": Subject(
        thalweg.optim.SpectralAdafactor, owns_model=True, accumulates=False
    ),
    "AdagradAR": regularized(AdagradAR),
    "AdamAR": regularized(AdamAR),
    "AlignSAM": Subject(sharpness_aware, lambda optimizer, backward: optimizer.step(backward)),
    "Signum": Subject(Signum),
}
# An optimizer without an entry above fails here, and so cannot dodge the suite.
NAMES = thalweg.optim.__all__
OWNERS = [name for name in NAMES if SUBJECTS[name].owns_model]
GROUPED = [name for name in NAMES if name not in OWNERS]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.last = nn.Linear(16, 1)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.gain * self.last(x)


def network(dtype=torch.float32):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Net().to(tiny.DEVICE, dtype)


def build(name, model, **options):
    target = model if name in OWNERS else model.parameters()
    optimizer = SUBJECTS[name].make(target, **{"lr": 1e-3} | options)
    assert type(optimizer).__name__ == name
    return optimizer


def loss_of(model, step, rows=slice(None)):
    x = torch.randn(32, 5, generator=torch.Generator().manual_seed(step))[rows]
    x = x.to(next(model.parameters()))
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def train(model, optimizer, steps, scheduler=None, parts=(slice(None),)):
    """Each of ``parts`` is a micro-batch."""
    for step in steps:

        def backward(step=step):
            for rows in parts:
                (loss_of(model, step, rows) / len(parts)).backward()

        subject = SUBJECTS.get(type(optimizer).__name__)
        (subject.step if subject else backward_then_step)(optimizer, backward)
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()
    return tiny.weights(model)
