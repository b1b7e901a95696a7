"""On Universality of Deep Equivariant Networks.

Shallow and deep networks are trained on two functions of four numbers, beside the error floor that
the analyser predicts. On all small graphs the analyser is held against Weisfeiler and Leman's test.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from thalweg._report import Block, Grid, Lines, Series
from thalweg.equivariant import Action, EquivariantMLP, separation
from thalweg.verify import _graphs
from thalweg.verify._paper import Claim, Evidence, Paper

PRODUCT, SQUARES = "x1·x2·x3·x4", "xi·(sum of squares)"


@dataclass(frozen=True)
class _Row:
    target: str
    depth: int
    lift: bool
    readout: bool
    width: int


# P is a full equivariant layer, I an invariant one, and C and L act on the channels alone.
ROWS = {
    "P,I": _Row(PRODUCT, 2, False, False, 128),
    "P,I,L": _Row(PRODUCT, 2, False, True, 32),
    "P,P,I": _Row(PRODUCT, 3, False, False, 32),
    "C,I,L": _Row(PRODUCT, 1, True, True, 32),
    "P,C": _Row(SQUARES, 1, False, True, 128),
    "C,P,C": _Row(SQUARES, 1, True, True, 32),
}


@dataclass(frozen=True)
class _Scale:
    steps: int
    seeds: int
    nodes: int


QUICK, FULL = _Scale(400, 3, 7), _Scale(2000, 5, 8)


def _fit(row: _Row, scale: _Scale) -> dict[str, Any]:
    x = torch.tensor(list(itertools.product((-1.0, 0.0, 1.0), repeat=4)))[..., None]
    points, invariant = Action.symmetric(4), row.target == PRODUCT
    y = x.prod(1, keepdim=True) if invariant else x * x.square().sum(1, keepdim=True)
    build = functools.partial(
        EquivariantMLP, points, points**0 if invariant else points, 1, 1,
        width=row.width, depth=row.depth, lift=row.lift, readout=row.readout,
    )  # fmt: skip
    errors = []
    for seed in range(scale.seeds):
        net = build(seed=seed)
        optimizer = torch.optim.Adam(net.parameters(), 1e-2, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, scale.steps)
        for _ in range(scale.steps):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(net(x), y).backward()
            optimizer.step()
            schedule.step()
        errors.append(float((net(x).detach().double() - y).square().mean()))
    found = separation(build(seed=0), x)
    counts = {"inputs": int(found.labels.max()) + 1, "entries": int(found.entry_labels.max()) + 1}
    return {
        "target": row.target,
        "width": row.width,
        "floor": found.floor(y),
        "errors": errors,
    } | counts


def _on_graphs(n: int) -> dict[str, Any]:
    graphs = _graphs.all_graphs(n)
    # From 8 nodes on, the published counts are of the connected ones.
    graphs = _graphs.connected(graphs) if n > 7 else graphs
    nodes, x = Action.symmetric(n), graphs.reshape(len(graphs), -1, 1)

    def analysed(depth: int, order: int = 2) -> Any:
        options: dict[str, Any] = {"depth": depth, "lift": False, "width": 1, "seed": 0}
        return separation(
            EquivariantMLP(nodes**2, nodes**0, 1, 1, hidden=nodes**order, **options), x
        )

    saturation = analysed(1).saturation_depth
    labels = [analysed(depth).labels.tolist() for depth in range(1, saturation + 3)]
    classic = _graphs.weisfeiler_leman(graphs)
    return {
        "nodes": n,
        "graphs": len(graphs),
        "saturation": saturation,
        "pairs": [_graphs.equal_pairs(one) for one in labels],
        "classic": _graphs.equal_pairs(classic),
        "in_both": _graphs.equal_pairs(zip(classic, labels[-1], strict=True)),
        "on_triples": _graphs.equal_pairs(analysed(2, 3).labels.tolist()) if n <= 7 else None,
    }


def _experiment(full: bool) -> Evidence:
    scale = FULL if full else QUICK
    fits, graphs = {name: _fit(row, scale) for name, row in ROWS.items()}, _on_graphs(scale.nodes)
    header = ("target", "layers", "width", "input classes", "entry colours", "floor", "trained")
    counts = ("width", "inputs", "entries")
    rows = [
        [one["target"], name, *(str(one[key]) for key in counts), _floor(one), _errors(one)]
        for name, one in fits.items()
    ]
    # Depth 1 counts only the edges, and would flatten the rest of the plot.
    depths = range(2, len(graphs["pairs"]) + 1)
    series = [
        Series("layers on pairs", depths, graphs["pairs"][1:], "joined"),
        Series("Weisfeiler-Leman", depths, [graphs["classic"]] * len(depths), group=1),
    ]
    blocks: list[Block] = [Grid(header, rows), Lines("Pairs of graphs confused", "depth", series)]
    described = (
        f"Sets of 4 numbers, on all 81 points of {{-1, 0, 1}}⁴: Adam for {scale.steps:,} "
        f"full-batch steps, and {scale.seeds} seeds. P is a full equivariant layer, I an invariant "
        "one, and C and L act on the channels alone. No tuning can pass a floor. The graphs are "
        f"all {graphs['graphs']:,}{' connected ones' if scale.nodes > 7 else ''} on {scale.nodes} "
        "nodes. These are instances of theorems, which bound neither the width nor the training."
    )
    return Evidence(described, {"fits": fits, "graphs": graphs}, blocks)


def _floor(fit: dict[str, Any]) -> str:
    return f"{round(fit['floor'], 12):.3g}"


def _errors(fit: dict[str, Any]) -> str:
    return f"{min(fit['errors']):.3g} to {max(fit['errors']):.3g}"


def _passes_floor(shallow: str, deep: str, figures: dict[str, Any]) -> tuple[bool, str]:
    low, high = figures["fits"][shallow], figures["fits"][deep]
    # The slack is for the rounding of a float32 network.
    stuck = low["floor"] > 1e-9 and min(low["errors"]) >= low["floor"] * (1 - 1e-5)
    return stuck and max(high["errors"]) < low["floor"] / 10, (
        f"{shallow} has a floor of {_floor(low)} and trains to {_errors(low)}; {deep} has "
        f"{_floor(high)} and trains to {_errors(high)}. They tell {low['inputs']} and "
        f"{high['inputs']} classes of inputs apart, with {low['entries']} and {high['entries']} "
        "colours of entries."
    )


def _saturates(figures: dict[str, Any]) -> tuple[bool, str]:
    found = figures["graphs"]
    pairs, triples = found["pairs"], found["on_triples"]
    holds = {*pairs[found["saturation"] - 1 :], found["in_both"]} == {found["classic"]}
    return holds, (
        f"Pairs of graphs confused at depth 1, 2, ...: {'; '.join(f'{n:,}' for n in pairs)}. It "
        f"saturates at {found['saturation']}, and Weisfeiler-Leman confuses {found['classic']}."
        + ("" if triples is None else f" A hidden layer on triples leaves {triples} at depth 2.")
    )


_RULE = "On every seed {} ends on or above its floor, which is above 0, and {} below a tenth of it."
PAPER = Paper(
    authors="M. Pacini, M. Petrache, B. Lepri, S. Trivedi and R. Walters, ICLR 2026",
    link="https://arxiv.org/abs/2510.15814",
    experiment=_experiment,
    claims=[
        Claim(
            "A dense readout lets an invariant network fit whatever it can separate.",
            "Theorem 1.",
            _RULE.format("P,I", "P,I,L"),
            functools.partial(_passes_floor, "P,I", "P,I,L"),
        ),
        Claim(
            "Enough depth does the same without a readout.",
            "Theorem 2.",
            _RULE.format("P,I", "P,P,I"),
            functools.partial(_passes_floor, "P,I", "P,P,I"),
        ),
        Claim(
            "For equivariant outputs, what counts is what each entry separates.",
            "Example 3 and Theorem 3.",
            _RULE.format("P,C", "C,P,C"),
            functools.partial(_passes_floor, "P,C", "C,P,C"),
        ),
        Claim(
            "Separation stops growing at a finite depth.",
            "Corollary 1. That graph layers stop at the Weisfeiler-Leman test was known before.",
            "From the predicted depth on, it confuses the graphs which that test confuses.",
            _saturates,
        ),
    ],
)
