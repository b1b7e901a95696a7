"""Tighter Performance Theory of FedExProx.

Time against gradient descent, with the planned gamma; and rounds against FedProx. The controls are
FedAvg with a server step, FedAdam and server momentum, all tuned.
"""

import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from thalweg._report import Block, Grid, Lines, Series
from thalweg.distributed import plan_gamma
from thalweg.verify import _kernel, _nonconvex
from thalweg.verify._kernel import KernelDigits
from thalweg.verify._paper import Claim, Evidence, Paper

FASTER, NEAR, FEWER, BEHIND = 5, 0.10, 20, 1.5
GAMMA, RATIOS = 100.0, (0.1, 1, 10, 100, 1000, 10_000)
OURS, FEDPROX, ADAM, MOMENTUM = '"grads"', "FedProx", "FedAdam, tuned", "server momentum, tuned"
BOTH, _MOST = '"grads" with momentum=True', 5000
_COLUMNS = {
    "gamma": "planned gamma",
    "predicted": "predicted",
    "planned": "measured",
    "best": "best gamma on a grid",
    "rough": "gamma from smoothness",
    "fedavg": "FedAvg, tuned",
}


@dataclass(frozen=True)
class _Scale:
    digits: int
    grid: int
    nearby: int


QUICK, FULL = _Scale(200, 80, 9), _Scale(200, 400, 41)


@dataclass(frozen=True)
class _Smoothness:
    smoothness: float


def _cost(problem: KernelDigits, gamma: float) -> tuple[int, int]:
    """Return the rounds, and the local steps in each. A gamma of 0 is gradient descent."""
    steps = math.ceil(1 + gamma * problem.steepest - 1e-9)
    return problem.constant_rounds(problem.operator(gamma or math.inf, steps)), steps


def _speedups(problem: KernelDigits, points: int) -> tuple[list[dict[str, float]], list[Block]]:
    # Each gamma is the largest that its whole number of local steps pays for.
    counts = np.unique(np.geomspace(1, 10 * RATIOS[-1], points).round()).tolist()
    gammas = [(count - 1) / problem.steepest for count in counts]
    grid = [_cost(problem, gamma) for gamma in gammas]
    fedavg = [(problem.constant_rounds(problem.operator(math.inf, n)), n) for n in counts]
    rows, series = [], list[Series]()
    for ratio in RATIOS:

        def speedup(cost: tuple[int, float], ratio: float = ratio) -> float:
            return grid[0][0] * (ratio + 1) / (cost[0] * (ratio + cost[1]))

        plan = plan_gamma(problem.clients, comm_time=ratio, step_time=1)
        rough = plan_gamma([_Smoothness(problem.steepest)], comm_time=ratio, step_time=1)
        row = {"ratio": ratio, "gamma": plan.gamma, "predicted": plan.speedup or 1.0}
        row |= {"planned": speedup(_cost(problem, plan.gamma)), "best": max(map(speedup, grid))}
        row |= {"rough": speedup(_cost(problem, rough.gamma)), "fedavg": max(map(speedup, fedavg))}
        rows.append(row)
        if ratio >= 10:
            label = f"round trip {ratio:,}"
            series.append(Series(label, gammas[1:], [*map(speedup, grid[1:])], group=len(series)))
    planned = [(row["gamma"], row["planned"]) for row in rows if row["gamma"]]
    series.append(Series("planned", [x for x, _ in planned], [y for _, y in planned], "points"))
    cells = [[f"{row[key]:,.3g}" for key in _COLUMNS] for row in rows]
    header = ("round trip, in local steps", *_COLUMNS.values())
    table = Grid(header, [[f"{r:,}", *row] for r, row in zip(RATIOS, cells, strict=True)])
    return rows, [Lines("Speed-up over gradient descent", "gamma", series, log_x=True), table]


def _rounds(problem: KernelDigits, nearby: int) -> dict[str, float]:
    """Return each method's rounds; one more than the limit for a run that did not arrive."""
    exact, late = problem.operator(GAMMA), _MOST + 1
    found: dict[str, float] = {"gradient descent": _cost(problem, 0)[0]}
    found[FEDPROX] = problem.constant_rounds(exact, 1.0)
    found['"optimal"'] = problem.solver_rounds(_MOST, gamma=GAMMA, alpha="optimal") or late
    # The adaptive rules are chaotic, so one gamma would be one draw.
    gammas = np.linspace(0.99 * GAMMA, 1.01 * GAMMA, nearby).tolist()
    rules: dict[str, Any] = {'"stops"': {"alpha": "stops"}, OURS: {}, BOTH: {"momentum": True}}
    for name, options in rules.items():
        runs = [problem.solver_rounds(_MOST, gamma=gamma, **options) or late for gamma in gammas]
        found[name] = statistics.median(runs)
    found[ADAM] = problem.tuned_rounds(exact, map(_kernel.server_adam, _kernel.ADAM_RATES), _MOST)
    servers = itertools.starmap(_kernel.server_momentum, _kernel.MOMENTUM_SETTINGS)
    return found | {MOMENTUM: problem.tuned_rounds(exact, servers, _MOST)}


def _experiment(full: bool) -> Evidence:
    scale = FULL if full else QUICK
    problem = KernelDigits(scale.digits)
    (speedups, blocks), rounds = _speedups(problem, scale.grid), _rounds(problem, scale.nearby)
    rows = [(name, f"{count:,.0f}") for name, count in rounds.items()]
    described = (
        f"Kernel least squares on {scale.digits} of scikit-learn's digits, which one point fits, "
        f"with {_kernel.CLIENTS} clients sorted by label, to {_kernel.ACCURACY:g} of the first "
        "distance. Time is counted in local steps and round trips, not by a clock. The adaptive "
        f"rules' rounds are medians over {scale.nearby} gammas within 1% of {GAMMA:g}. It says "
        "nothing of networks, or of clients that no one point fits."
    )
    table = Grid((f"exact prox, gamma = {GAMMA:g}", "rounds"), rows)
    rules: dict[str, Any] = {FEDPROX: 1.0, '"optimal"': "optimal", '"stops"': "stops"}
    nonconvex = {name: _nonconvex.rounds_by_decade(alpha) for name, alpha in rules.items()}
    figures = {"speedups": speedups, "rounds": rounds, "nonconvex": nonconvex}
    return Evidence(described, figures, [*blocks, table])


def _slow_links(figures: dict[str, Any]) -> list[dict[str, float]]:
    return [row for row in figures["speedups"] if row["ratio"] >= 100]


def _listed(rows: list[dict[str, float]], key: str) -> str:
    return ", ".join(f"{row[key]:.1f}" for row in rows)


def _beats_descent(figures: dict[str, Any]) -> tuple[bool, str]:
    rows = _slow_links(figures)
    return all(row["planned"] >= FASTER for row in rows), (
        f"{_listed(rows, 'planned')} times as fast where a round trip costs 100, 1,000 and 10,000 "
        f"local steps (exact). Tuned FedAvg with a server step has {_listed(rows, 'fedavg')}."
    )


def _plans_gamma(figures: dict[str, Any]) -> tuple[bool, str]:
    slower = max(row["best"] / row["planned"] - 1 for row in _slow_links(figures))
    fast = figures["speedups"][0]["gamma"]
    measured = f"At most {slower:.1%} slower than the best gamma; on the fast link, gamma {fast:g}."
    return slower <= NEAR and fast == 0, measured


def _beats_fedprox(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, theirs, constant = (figures["rounds"][name] for name in (OURS, FEDPROX, '"optimal"'))
    return ours <= _MOST and theirs >= FEWER * ours, (
        f"{ours:,.0f} rounds against {theirs:,.0f}, {theirs / ours:.0f} times fewer. The theory's "
        f"constant step takes {constant:,.0f}."
    )


def _needs_no_tuning(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, adam, momentum = (figures["rounds"][name] for name in (OURS, ADAM, MOMENTUM))
    return ours <= min(_MOST, BEHIND * adam), (
        f"{ours:,.0f} rounds against {adam:,.0f} for the best of {len(_kernel.ADAM_RATES)} rates. "
        f"Server momentum takes {momentum:,.0f}, at the best of "
        f"{len(_kernel.MOMENTUM_SETTINGS)} settings, and our untuned momentum=True "
        f"{figures['rounds'][BOTH]:,.0f}."
    )


def _linear_without_convexity(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, plain, polyak = (figures["nonconvex"][name] for name in ('"optimal"', FEDPROX, '"stops"'))
    linear = None not in ours and ours[2] - ours[1] <= 1.5 * (ours[1] - ours[0])
    listed = [", ".join(str(one or "never") for one in each) for each in (ours, plain, polyak)]
    return linear and ours[2] < (plain[2] or math.inf), (
        f"On random rows under the loss r² + 3 sin² r, the rounds for 4, 8 and 12 digits are "
        f"{listed[0]} with the theory's constant step; {listed[1]} for FedProx; and {listed[2]} "
        "with Polyak's step."
    )


PAPER = Paper(
    authors="Anyszka, Gruntkowska, Tyurin and Richtárik, ICLR 2026",
    link="https://arxiv.org/abs/2410.15368",
    experiment=_experiment,
    claims=[
        Claim(
            "On a slow link, FedExProx takes less time than gradient descent.",
            "Proved for quadratics, once a round trip costs a few local steps.",
            f"At least {FASTER} times as fast wherever a round trip costs 100 local steps or more.",
            _beats_descent,
        ),
        Claim(
            "The costs of a round trip and a local step give the best gamma.",
            "Time against gamma is U-shaped, in its model and in its experiments.",
            f"On those links within {NEAR:.0%} of the best gamma's time; gamma 0 on a fast one.",
            _plans_gamma,
        ),
        Claim(
            "The adaptive server step needs far fewer rounds than FedProx.",
            "Implied: that is what the longer step is for. The factor is ours.",
            f"At least {FEWER} times fewer rounds, at the same gamma.",
            _beats_fedprox,
        ),
        Claim(
            "With nothing tuned, it stays near a tuned FedAdam.",
            "Not the paper's claim but ours.",
            f"At most {BEHIND} times the rounds of FedAdam at its best rate.",
            _needs_no_tuning,
        ),
        Claim(
            "It converges linearly without convexity, under the Polyak-Łojasiewicz condition.",
            "Proved.",
            "Digits 9 to 12 take at most 1.5 times the rounds of 5 to 8, and FedProx is behind.",
            _linear_without_convexity,
        ),
    ],
)
