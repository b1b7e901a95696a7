"""Shuffling the Data, Stretching the Step-size: Sharper Bias in constant step-size SGD.

The bias is computed exactly, with no sampling, and its order is the slope of its logarithm. Then
the solver itself runs, with and without each of the two ideas.
"""

import functools
import statistics
from typing import Any

import numpy as np
import torch

from thalweg._report import Block, Grid, Lines, Paragraph, Series
from thalweg.compare import Arm, compare
from thalweg.compare.internal import View
from thalweg.minmax import ReshuffleRomberg
from thalweg.verify import _games
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper

ONE, TWO, THREE = "reshuffling", "reshuffling, 2 chains", "reshuffling, 3 chains"
WAYS = {
    "SGD": ("iid", 1),
    "SGD, 2 chains": ("iid", 2),
    ONE: ("reshuffle", 1),
    TWO: ("reshuffle", 2),
    THREE: ("reshuffle", 3),
}
WITHIN, GAIN, EPOCHS, NODES = 0.15, 4, 300, 20
_STEPS = (1e-3, 2e-3, 4e-3, 8e-3)


def _biases(auc: _games.Auc) -> dict[str, dict[str, list[float]]]:
    """Return each way's bias at the four steps, on each problem. On an affine one, SGD has none."""
    blocks = [
        np.array([part.sum(0) * 8 / auc.n for part in np.array_split(each.numpy(), 8)])
        for each in (auc.slopes, auc.shifts)
    ]
    found: dict[str, dict[str, list[float]]] = {"AUC": {}, "nonlinear game": {}}
    for problem, order, bias in (
        ("AUC", "reshuffle", functools.partial(_games.affine_bias, blocks[0], blocks[1])),
        ("nonlinear game", "iid", lambda s: _games.nonlinear_bias(NODES, 2 * s, reshuffle=False)),
        (
            "nonlinear game",
            "reshuffle",
            lambda s: _games.nonlinear_bias(NODES, 2 * s, reshuffle=True),
        ),
    ):
        names = {levels: name for name, (own, levels) in WAYS.items() if own == order}
        for levels, sizes in _games.extrapolated_biases(bias, _STEPS, list(names)).items():
            found[problem][names[levels]] = sizes
    return found


def _solve(auc: _games.Auc, way: str, tuned: dict[str, Any], seed: int) -> dict[str, float]:
    options: dict[str, Any] = dict(zip(("order", "levels"), WAYS[way], strict=True))
    options |= {"lr": 0.012, "batch_size": 16, "burn_in": EPOCHS // 2, "seed": seed}
    solver = ReshuffleRomberg(auc.operator, auc.start, auc.n, **options).run(EPOCHS)
    return dict.fromkeys(("validation", "test"), 1e6 * auc.error(solver.estimate()))


def _not_monotone() -> dict[str, Any]:
    """Return the exact orders on such a game, and the solver's errors from a far start."""
    bias = functools.partial(
        _games.nonlinear_bias, NODES, reshuffle=True, operator=_games.wavy_operator, reach=0.4
    )
    orders = [
        float(np.polyfit(np.log(_STEPS), np.log(sizes), 1)[0])
        for sizes in _games.extrapolated_biases(bias, _STEPS, [1, 2]).values()
    ]

    def operator(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(_games.wavy_operator(int(rows), *x.numpy().T).T)

    start = torch.tensor([4.0, -5.0], dtype=torch.float64)
    solvers = [ReshuffleRomberg(operator, start, 4, lr=0.03, levels=count) for count in (1, 2)]
    errors = [float(solver.run(10 * EPOCHS).estimate().norm()) for solver in solvers]
    return {"orders": orders, "errors": errors}


def _experiment(full: bool) -> Evidence:
    auc, seeds = _games.Auc(), 16 if full else 4
    biases = _biases(auc)
    slopes = {
        problem: {n: float(np.polyfit(np.log(_STEPS), np.log(b), 1)[0]) for n, b in ways.items()}
        for problem, ways in biases.items()
    }
    arms = {way: Arm(functools.partial(_solve, auc, way)) for way in WAYS}
    result = compare(arms, baseline=ONE, direction="min", seeds=seeds)
    if failed := [arm for arm in result.values() if arm.verdict == "failed"]:
        raise NotTestedError(f"A run failed: {failed[0].failures[0].error}")
    rows = [(n, *(f"{s[n]:.2f}" if n in s else "no bias" for s in slopes.values())) for n in WAYS]
    series = [
        Series(way, [2 * step for step in _STEPS], np.log10(sizes).tolist(), "joined", group)
        for group, (way, sizes) in enumerate(biases["nonlinear game"].items())
    ]
    view = View(result, arm="method", score="relative error, millionths")
    blocks: list[Block] = [
        Grid(("order of the bias", *slopes), rows),
        Lines("The nonlinear game's exact bias, log10", "step", series, log_x=True),
        view.table(),
        Paragraph(f"All take the step 0.012 and {EPOCHS} epochs a chain, of which half count."),
    ]
    described = (
        "Exact stationary means on AUC maximisation over scikit-learn's breast cancer data, and on "
        f"a nonlinear game in two variables; and the solver on the first, with {seeds} seeds. We "
        "did not have the paper's full text, so its theorem may assume something that these lack."
    )
    figures = {"slopes": slopes, "biases": biases, "arms": result.to_dict()["arms"]}
    return Evidence(described, figures | {"not monotone": _not_monotone()}, blocks)


def _has_orders(orders: dict[str, int], figures: dict[str, Any]) -> tuple[bool, str]:
    found = {way: [slopes[way] for slopes in figures["slopes"].values()] for way in orders}
    holds = all(abs(slope - orders[way]) <= WITHIN for way in orders for slope in found[way])
    words = [f"{way}: {first:.2f} and {second:.2f}" for way, (first, second) in found.items()]
    return holds, f"The exact order on the two problems is, for {'; for '.join(words)}."


def _more_accurate(figures: dict[str, Any]) -> tuple[bool, str]:
    one, two, plain = (
        statistics.fmean(score**2 for score in figures["arms"][way]["scores"]) ** 0.5 / 1e6
        for way in (ONE, TWO, "SGD, 2 chains")
    )
    return one >= GAIN * two, (
        f"A root mean square error of {two:.1e}, against {one:.1e} for reshuffling alone "
        f"({one / two:.1f} times) and {plain:.1e} for extrapolation alone."
    )


def _without_monotonicity(figures: dict[str, Any]) -> tuple[bool, str]:
    (one, two), errors = (figures["not monotone"][name] for name in ("orders", "errors"))
    return abs(one - 1) <= WITHIN and abs(two - 2) <= WITHIN and errors[1] < errors[0], (
        f"The exact order is {one:.2f} for one chain and {two:.2f} for two. From a far start, "
        f"their errors are {errors[0]:.1e} and {errors[1]:.1e} (one seed)."
    )


def _order_claim(sentence: str, paper: str, orders: dict[str, int]) -> Claim:
    wanted = " and ".join(f"{order} for {way}" for way, order in orders.items())
    rule = f"On both problems the order is within {WITHIN} of {wanted}."
    return Claim(sentence, paper, rule, functools.partial(_has_orders, orders))


PAPER = Paper(
    authors="Emmanouilidis, Vlatakis-Gkaragkounis and Vidal, ICLR 2026",
    link="https://arxiv.org/abs/2604.10373",
    experiment=_experiment,
    claims=[
        _order_claim(
            "Extrapolation cancels the linear term of reshuffling's bias.",
            "Reshuffling alone leaves a bias of the order of the step.",
            {ONE: 1, TWO: 2},
        ),
        _order_claim("With two chains, the bias is cubic in the step.", "Its headline.", {TWO: 3}),
        _order_claim("With three chains, it is cubic.", "Not in the paper.", {THREE: 3}),
        Claim(
            "Both ideas together are far more accurate than either, at one step size.",
            "Experiments on quadratic games.",
            f"Two chains have at most 1/{GAIN} of one chain's error.",
            _more_accurate,
        ),
        Claim(
            "The linear term also cancels on a game that is not monotone.",
            "It assumes only quasi-strong monotonicity.",
            f"The orders are within {WITHIN} of 1 and 2, and two chains have the smaller error.",
            _without_monotonicity,
        ),
    ],
)
