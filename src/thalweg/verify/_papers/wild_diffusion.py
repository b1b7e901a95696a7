"""WILD-Diffusion: A WDRO Inspired Training Method for Diffusion Models under Limited Data.

A diffusion model of 50 digits, trained with worst-case twins; beside plain training, run to the end
and stopped early, beside twins that are only noise, and beside dropout.
"""

import statistics
from typing import Any

from thalweg._report import Block, Grid, Lines, Paragraph, Series
from thalweg.compare.internal import paired_interval
from thalweg.verify._few_digits import (
    CHECKPOINTS,
    DROPOUT,
    NOISE,
    PLAIN,
    RADIUS,
    STOPPED,
    THEMSELVES,
    WILD,
    FewDigits,
    Scale,
)
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper

QUICK, FULL = Scale(seeds=3, dropout_seeds=1), Scale(seeds=10, dropout_seeds=10)
_COLUMNS = {
    "distance": ("Frechet distance", ".1f"),
    "copies": ("copy rate", ".2f"),
    "loss": ("held-out loss", ".2f"),
    "shift": ("RMS shift", ".2f"),
}


def _experiment(full: bool) -> Evidence:
    scale = FULL if full else QUICK
    task = FewDigits(scale)
    runs = [task.run(seed) for seed in range(scale.seeds)]
    arms: dict[str, dict[str, list[float]]] = {}
    for name in (PLAIN, STOPPED, NOISE, WILD, RADIUS, DROPOUT, THEMSELVES):
        if scores := [run["arms"][name] for run in runs if name in run["arms"]]:
            arms[name] = {measure: [one[measure] for one in scores] for measure in scores[0]}
    described = (
        f"A residual MLP with EDM's loss, on {scale.digits} of scikit-learn's digits: "
        f"{scale.epochs:,} full-batch epochs, {scale.seeds} paired seeds, {scale.samples:,} "
        "samples, and the paper's settings. The Frechet distance is to the other digits, on a "
        f"small classifier's features; it also picks the early stop among {CHECKPOINTS} "
        "checkpoints, which flatters that. Images of 8x8 cannot refute a result on CIFAR-10."
    )
    return Evidence(described, {"arms": arms}, _blocks(arms, runs))


def _blocks(arms: dict[str, dict[str, list[float]]], runs: list[dict[str, Any]]) -> list[Block]:
    rows = [
        [name]
        + [
            " / ".join(f"{v:{form}}" for v in arm.get(key, ()))
            for key, (_, form) in _COLUMNS.items()
        ]
        for name, arm in arms.items()
    ]
    path = [
        [statistics.fmean(one[key] for one in same) for key in ("copies", "distance")]
        for same in zip(*(run["checkpoints"] for run in runs), strict=True)
    ]
    copies, distances = zip(*path, strict=True)
    series = [Series("plain, by checkpoint", copies, distances, "joined")]
    for group, name in enumerate([one for one in (WILD, RADIUS, NOISE, DROPOUT) if one in arms], 1):
        x, y = ([statistics.fmean(arms[name][key])] for key in ("copies", "distance"))
        series.append(Series(name, x, y, "scatter", group))
    return [
        Grid(["training", *(title for title, _ in _COLUMNS.values())], rows),
        Paragraph("A figure for each seed. Lower is better, and copying lowers the distance too."),
        Lines("Frechet distance against copying, mean of the seeds", "copy rate", series),
    ]


def _mean(figures: dict[str, Any], arm: str, measure: str) -> float:
    return statistics.fmean(figures["arms"][arm][measure])


def _gap(figures: dict[str, Any], measure: str) -> tuple[float, float]:
    arms = figures["arms"]
    ends = zip(arms[PLAIN]["distance"], arms[STOPPED]["distance"], strict=True)
    if any(last > 2 * best for last, best in ends):
        raise NotTestedError("A plain run blew up, and a lead over it would mean nothing.")
    return paired_interval(arms[WILD][measure], arms[PLAIN][measure], 0.95)[1]


def _copies_less(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, plain = (
        {key: _mean(figures, arm, key) for key in ("copies", "distance", "loss")}
        for arm in (WILD, PLAIN)
    )
    holds = (
        plain["copies"] > 0
        and ours["copies"] <= plain["copies"] / 2
        and ours["distance"] <= 1.05 * plain["distance"]
        and ours["loss"] < plain["loss"]
    )
    (low, high), ratio = _gap(figures, "copies"), ours["distance"] / plain["distance"]
    return holds, (
        f"{ours['copies']:.0%} of the samples are copies, against {plain['copies']:.0%} (95% "
        f"interval of the gap {low:+.0%} to {high:+.0%}), at {ratio:.2f} "
        f"times the Frechet distance. The held-out loss is {ours['loss']:.2f} against "
        f"{plain['loss']:.2f}. Noise twins: {_both(figures, NOISE)}. With our own radius=0.2: "
        f"{_both(figures, RADIUS)}."
    )


def _better_samples(figures: dict[str, Any]) -> tuple[bool, str]:
    low, high = _gap(figures, "distance")
    holds = _mean(figures, WILD, "distance") <= 0.9 * _mean(figures, PLAIN, "distance") and high < 0
    return holds, (
        f"WILD: {_both(figures, WILD)}. Plain: {_both(figures, PLAIN)} (95% interval of the gap in "
        f"distance {low:+.1f} to {high:+.1f}). Stopped early: {_both(figures, STOPPED)}."
    )


def _both(figures: dict[str, Any], arm: str) -> str:
    distance, copies = _mean(figures, arm, "distance"), _mean(figures, arm, "copies")
    return f"a distance of {distance:.1f} with {copies:.0%} copies"


PAPER = Paper(
    authors="USTC's DIAG lab, ICLR 2026",
    link="https://openreview.net/forum?id=OrCVuQAYzF",
    experiment=_experiment,
    claims=[
        Claim(
            "On little data, worst-case twins curb overfitting at no cost in quality.",
            "Its motive; it reports FID, and we count the copies too.",
            "Over the seeds, at most half of plain's copy rate, at most 1.05 times its Frechet "
            "distance, and a lower held-out loss.",
            _copies_less,
        ),
        Claim(
            "They lower the Frechet distance by 10% or more.",
            "With 20% of the data, FID 13.91 to 12.14 on CIFAR-10 and 9.38 to 7.89 on FFHQ.",
            "At most 0.9 times plain's distance, and the 95% interval of the gap is below 0.",
            _better_samples,
        ),
    ],
)
