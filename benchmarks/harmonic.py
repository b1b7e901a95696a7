"""HARMONIC's time beside a plain sum, TorchJD and conflictfree, on one thread; and a long run.

    make peers && python benchmarks/harmonic.py [PART ...]

``poisson`` and ``kovasznay`` take a quarter of an hour each, and measure no time.
"""

import os

os.environ["DDE_BACKEND"] = "pytorch"

import math
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import deepxde as dde
import numpy as np
import torch
from _measure import Rows, in_turn, ratio, run_parts, scaled
from conflictfree.grad_operator import ConFIG_update
from torch import Tensor, nn
from torchjd import aggregation, autojac

from thalweg import multiloss
from thalweg.integrations.deepxde import use_harmonic
from thalweg.verify import _balancing, _pinn

OURS = "HARMONIC"


def timed(jobs: dict[str, Callable[[], object]], calls: int, rounds: int) -> dict[str, Any]:
    """Return each job's seconds a call, in every round."""
    many = {name: lambda job=job: [job() for _ in range(calls)] for name, job in jobs.items()}
    return {name: scaled(taken, 1 / calls) for name, taken in in_turn(many, rounds).items()}


def against(seconds: dict[str, Any], base: str) -> Rows:
    """Return a row for each job."""
    return [
        {"": name, "ms": scaled(taken, 1000), f"÷ {base}": ratio(taken, seconds[base])}
        for name, taken in seconds.items()
    ]


def aggregator() -> Rows:
    """The aggregators alone, on ten random Jacobians of each size."""
    rows, peers = [], {"conflictfree": ConFIG_update, "UPGrad": aggregation.UPGrad()}
    for m, d in ((2, 5301), (4, 5301), (6, 5301), (8, 5301), (10, 5301), (4, 10**6)):
        # Mixed rows conflict, as real gradients do. Independent ones are nearly orthogonal.
        drawn = [torch.randn(m, m) @ torch.randn(m, d) for _ in range(10)]
        ways = {OURS: multiloss.Harmonic()} | peers
        jobs = {n: lambda way=way, drawn=drawn: list(map(way, drawn)) for n, way in ways.items()}
        seconds = timed(jobs, 5 if d < 10**5 else 1, 9 if d < 10**5 else 5)
        micro = {f"{name}, µs": scaled(v, 1e6 / len(drawn)) for name, v in seconds.items()}
        gain = {"conflictfree ÷ ours": ratio(seconds["conflictfree"], seconds[OURS])}
        rows.append({"losses": m, "weights": d} | micro | gain)
    return rows


def step() -> Rows:
    """A whole step on the wave equation: 4 losses, 3 x 50 units, 2,048 + 510 points."""
    hidden = [part for size in (2, 50, 50) for part in (nn.Linear(size, 50), nn.Tanh())]
    net = nn.Sequential(*hidden, nn.Linear(50, 1))
    params, inside = list(net.parameters()), torch.rand(2048, 2, requires_grad=True)
    start = (torch.rand(170, 2) * torch.tensor([1, 0])).requires_grad_()
    walls = torch.stack([torch.arange(340) % 2.0, torch.rand(340)], 1)
    optimizer = torch.optim.Adam(params, 1e-3)

    def slopes(values: Tensor, at: Tensor) -> Tensor:
        return torch.autograd.grad(values.sum(), at, create_graph=True)[0].T

    def take(fill: Callable[[list[Tensor]], object]) -> None:
        (u_x, u_t), first = slopes(net(inside), inside), net(start)[:, 0]
        misses = [slopes(u_t, inside)[1] - 4 * slopes(u_x, inside)[0], net(walls)]
        misses += [first - (math.pi * start[:, 0]).sin(), slopes(first, start)[1]]
        optimizer.zero_grad()
        fill([miss.square().mean() for miss in misses])
        optimizer.step()

    def in_torchjd(losses: list[Tensor], chunk: int | None) -> None:
        autojac.backward(losses, inputs=params, parallel_chunk_size=chunk)
        autojac.jac_to_grad(params, aggregation.UPGrad())

    fills = {
        "plain sum": lambda losses: sum(losses).backward(inputs=params),
        OURS: lambda losses: multiloss.backward(losses, params),
        "TorchJD's UPGrad": lambda losses: in_torchjd(losses, None),
        "TorchJD's UPGrad, without vmap": lambda losses: in_torchjd(losses, 1),
    }
    seconds = timed({name: lambda fill=fill: take(fill) for name, fill in fills.items()}, 5, 25)
    return against(seconds, "plain sum")


def deepxde() -> Rows:
    """The same inside DeepXDE. Indexing its stack is our stand-in for the authors' way."""

    def residual(x: Tensor, u: Tensor) -> Tensor:
        return dde.grad.hessian(u, x, i=1, j=1) - 4 * dde.grad.hessian(u, x)

    def compiled() -> Any:
        space = dde.geometry.GeometryXTime(
            dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1)
        )
        conditions = [
            dde.icbc.DirichletBC(space, lambda x: 0, lambda _, on: on),
            dde.icbc.IC(space, lambda x: np.sin(np.pi * x[:, :1]), lambda _, on: on),
            dde.icbc.OperatorBC(
                space, lambda x, u, _: dde.grad.jacobian(u, x, j=1), lambda x, _: x[1] == 0
            ),
        ]
        data = dde.data.TimePDE(space, residual, conditions, 2048, 340, 170)
        model = dde.Model(data, dde.nn.FNN([2, 50, 50, 50, 1], "tanh", "Glorot normal"))
        model.compile("adam", lr=1e-3, verbose=0)
        return model

    plain, ours, indexed = compiled(), use_harmonic(compiled()), compiled()
    batch = plain.data.train_next_batch()

    def by_index() -> None:
        indexed.opt.zero_grad()
        multiloss.backward(list(indexed.outputs_losses_train(*batch)[1]), indexed.net.parameters())
        indexed.opt.step()

    jobs = {"plain sum": lambda: plain.train_step(*batch), OURS: lambda: ours.train_step(*batch)}
    return against(timed(jobs | {"indexing the stack": by_index}, 5, 15), "plain sum")


def poisson() -> Rows:
    """Relative L2 error on Poisson2d-C, at the paper's 50,000 steps and rate, on three seeds."""
    rows, settings = [], {"lr": 1e-3, "weight": 1e4}
    with ProcessPoolExecutor(2) as pool:
        runs = {
            method: [
                pool.submit(_balancing.train, _pinn.poisson, method, 50_000, settings, seed)
                for seed in range(3)
            ]
            for method in (OURS, _balancing.PEER, _balancing.WIDE_PEER, _balancing.WEIGHTS)
        }
        for method, found in runs.items():
            rows.append({"": method, "errors": [run.result()["test"] for run in found]})
            print(rows[-1], flush=True)
    return rows


def kovasznay() -> Rows:
    """Relative L2 error on one seed. Two methods go at a time."""
    rates = [{"lr": lr} for lr in (1e-3, 3e-3, 1e-2)]
    weighted = [rate | {"weight": weight} for rate in rates for weight in (10, 100)]
    names = (OURS, _balancing.WIDE_PEER, "plain sum", "tuned fixed weights")
    methods = (OURS, _balancing.WIDE_PEER, _balancing.WEIGHTS, _balancing.WEIGHTS)
    with ProcessPoolExecutor(2) as pool:
        rows = pool.map(tuned_flow, methods, (rates, rates, rates, weighted))
        return [{"": name} | row for name, row in zip(names, rows, strict=True)]


def tuned_flow(method: str, grid: list[dict[str, Any]]) -> dict[str, Any]:
    """Tune at 8,000 steps: at 1,200, a method may be on its plateau at every rate."""

    def run(steps: int, settings: dict[str, Any]) -> dict[str, Any]:
        return _balancing.train(_pinn.kovasznay, method, steps, settings, 0)

    tried = [(run(8000, settings), settings) for settings in grid]
    found, best = min(tried, key=lambda pair: pair[0]["validation"])
    runs = {1200: run(1200, best), 8000: found, 32_000: run(32_000, best)}
    return best | {f"{steps:,} steps": one["test"] for steps, one in runs.items()}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (aggregator, step, deepxde, poisson, kovasznay)}
    run_parts("harmonic", parts, ("torchjd", "conflictfree", "deepxde", "numba"))
