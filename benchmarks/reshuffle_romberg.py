"""ReshuffleRomberg on AUC maximisation over the 569 breast cancer samples, in batches of 16.

    python benchmarks/reshuffle_romberg.py [speed] [accuracy] [longer] [coverage]

Only ``speed`` measures time, on one thread.
"""

import itertools
import statistics
import warnings
from collections.abc import Callable

import torch
from _measure import Rows, in_turn, ratio, run_parts, scaled
from torch import Tensor

from thalweg.minmax import ReshuffleRomberg
from thalweg.verify._games import Auc

AUC, BATCH, STEPS_AN_EPOCH = Auc(), 16, 36


def sgd_loops() -> Callable[[], None]:
    """Return an epoch of two chains, each under its own torch.optim.SGD."""
    chains = []
    for lr in (0.012, 0.024):
        params = {
            name: part.clone().requires_grad_() for name, part in AUC.named(AUC.start).items()
        }
        *descending, dual = params.values()
        groups = [{"params": descending}, {"params": [dual], "maximize": True}]
        chains.append((params, torch.optim.SGD(groups, lr)))

    def epoch() -> None:
        for rows in torch.randperm(AUC.n).split(BATCH):
            for params, optimizer in chains:
                optimizer.zero_grad()
                (AUC.loss(params, rows) * (len(rows) / BATCH)).backward()
                optimizer.step()

    return epoch


def speed() -> Rows:
    """The time of a step of two chains."""
    options, start = {"lr": 0.012, "batch_size": BATCH}, AUC.named(AUC.start)
    solvers = {
        name: ReshuffleRomberg.from_loss(AUC.loss, start, AUC.n, maximize="q", trace=on, **options)
        for name, on in (("from_loss", False), ("from_loss, traced", True))
    }
    solvers["an operator written out"] = ReshuffleRomberg(AUC.operator, AUC.start, AUC.n, **options)
    jobs = {name: lambda solver=solver: solver.run(1) for name, solver in solvers.items()}
    seconds = in_turn({"two SGD loops": sgd_loops()} | jobs, 40)
    base = seconds["two SGD loops"]
    return [
        {"": name, "µs a step": scaled(taken, 1e6 / STEPS_AN_EPOCH), "gain": ratio(base, taken)}
        for name, taken in seconds.items()
    ]


def constant(levels: int, budget: int, lr: float, seed: int) -> Tensor:
    """Return the mean over the second half of the epochs, which the chains share."""
    options = {"lr": lr, "batch_size": BATCH, "levels": levels, "seed": seed}
    epochs = budget // levels
    solver = ReshuffleRomberg(AUC.operator, AUC.start, AUC.n, burn_in=epochs // 2, **options)
    return solver.run(epochs).estimate()


def decaying(power: int, budget: int, lr: float, seed: int) -> Tensor:
    """Return the last point of reshuffling whose step falls to 0, as a power of the time left."""
    generator, x = torch.Generator().manual_seed(seed), AUC.start[None]
    for epoch in range(budget):
        step = lr * (1 - epoch / budget) ** power / BATCH
        for rows in torch.randperm(AUC.n, generator=generator).split(BATCH):
            x = x - step * len(rows) * AUC.operator(x, rows)
    return x[0]


def errors(budgets: tuple[int, ...], levels: tuple[int, ...], seeds: int) -> Rows:
    """Root mean square error at equal evaluations. A quarter as many other seeds tune the step."""

    def error(run: Callable[..., Tensor], options: tuple[float, ...], seeds: range) -> float:
        return statistics.fmean(AUC.error(run(*options, seed)) ** 2 for seed in seeds) ** 0.5

    ways = {f"{k} chain{'s' if k > 1 else ''}": (constant, [k]) for k in levels}
    rows = []
    for name, (run, kinds) in (ways | {"1 chain, decaying step": (decaying, [2, 4])}).items():
        for budget in budgets:
            # The fewer epochs a chain gets, the longer its best step.
            centre = (3 * kinds[0] if run is constant else 8) / budget
            rates = [centre * 2 ** (k / 2) for k in range(-2, 3)]
            grid = [(kind, budget, lr) for kind, lr in itertools.product(kinds, rates)]
            best = min(
                grid, key=lambda options, run=run: error(run, options, range(100, 100 + seeds // 4))
            )
            found = {"": name, "epochs": budget, "error": error(run, best, range(seeds))}
            rows.append(found | {"lr": best[2], "at an edge": best[2] in (rates[0], rates[-1])})
    return rows


def coverage() -> Rows:
    """How often a 95% interval holds the saddle's coordinate: 20 seeds of 160 + 640 epochs."""
    rows = []
    for levels in (1, 2, 3):
        found: dict[bool, list[Tensor]] = {bias: [] for bias in (False, True)[:levels]}
        warned = 0
        for seed in range(20):
            options = {"lr": 0.05, "batch_size": BATCH, "levels": levels, "burn_in": 160}
            solver = ReshuffleRomberg(AUC.operator, AUC.start, AUC.n, seed=seed, **options).run(800)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for bias, bounds in found.items():
                    bounds.append(torch.stack(solver.interval(bias=bias)))
            warned += bool(caught)
        for bias, bounds in found.items():
            low, high = torch.stack(bounds).unbind(1)
            held = ((low <= AUC.saddle) & (high >= AUC.saddle)).double().mean()
            row = {"chains": levels, "bias": bias, "runs that warn": warned}
            rows.append(row | {"covered": float(held), "width": float((high - low).mean())})
    return rows


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The first and the second half")
    torch.set_num_threads(1)
    parts = {"speed": speed, "coverage": coverage}
    parts["accuracy"] = lambda: errors((150, 600), (1, 2, 3), 24)
    parts["longer"] = lambda: errors((2400,), (1, 2), 12)
    run_parts("reshuffle_romberg", parts)
