"""Neural Collapse in Multi-Task Learning.

One backbone learns to name two overlaid digits, with both labels on every sample, with one, with
correlated labels, with less weight decay, and with fixed heads.
"""

import functools
import math
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits

from thalweg._report import Block, Grid, Lines, Paragraph, Series
from thalweg.compare import Arm, compare
from thalweg.compare.internal import View
from thalweg.verify._overlaid import (
    BOTH,
    CORRELATED,
    FIXED,
    MEASURES,
    ONE,
    SETTINGS,
    WEAK,
    WIDTH,
    Overlaid,
)
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper


@dataclass(frozen=True)
class _Scale:
    epochs: int
    per_pair: int
    seeds: int
    control_seeds: int


QUICK, FULL = _Scale(100, 20, 3, 1), _Scale(100, 20, 10, 10)


def _experiment(full: bool) -> Evidence:
    scale, digits = FULL if full else QUICK, load_digits()
    images, labels = torch.tensor(digits.images / 16).float(), torch.tensor(digits.target).long()
    task = Overlaid(images, labels, offset=4, per_pair=scale.per_pair, hidden=128)
    runs: dict[str, dict[int, Any]] = {name: {} for name in SETTINGS}

    def run(name: str, _: dict[str, Any], seed: int) -> dict[str, float]:
        found = runs[name][seed] = task.run(SETTINGS[name], scale.epochs, seed)
        # Nothing is tuned, so nothing is chosen by the first of these.
        return {"validation": found["train"][-1]["accuracy"], "test": found["test"]["accuracy"]}

    arms = {"learned heads": BOTH, FIXED: FIXED}
    result = compare(
        {arm: Arm(functools.partial(run, name)) for arm, name in arms.items()},
        baseline="learned heads", direction="max", seeds=scale.seeds,
    )  # fmt: skip
    if failures := result[FIXED].failures:
        raise NotTestedError(f"A run failed: {failures[0].error}")
    for name in (WEAK, ONE, CORRELATED):
        for seed in list(runs[BOTH])[: scale.control_seeds]:
            run(name, {}, seed)
    view = View(result, arm="heads", score="accuracy, %")
    ends = {name: [_ends(one) for one in found.values()] for name, found in runs.items()}
    blocks = [_table(ends), _plot(next(iter(runs[BOTH].values()))), view.table()]
    described = (
        f"Two of scikit-learn's digits on a 12 by 12 canvas, {100 * scale.per_pair:,} samples, an "
        f"MLP with {WIDTH} features, and {scale.epochs} epochs of SGD with weight decay "
        f"{SETTINGS[BOTH].decay}; {scale.seeds} seeds, of which the controls take "
        f"{scale.control_seeds}. The measures are ours, and are taken on the training samples. One "
        "small MLP cannot refute a result on ResNets."
    )
    figures = {"runs": ends, "arms": result.to_dict()["arms"]}
    return Evidence(described, figures, [*blocks, Paragraph(view.method())])


def _ends(run: dict[str, Any]) -> dict[str, Any]:
    rest = {key: run[key] for key in ("test", "cosine", "expected") if key in run}
    return {"first": run["train"][0], "last": run["train"][-1]} | rest


def _mean(runs: list[dict[str, Any]], stage: str, key: str) -> float:
    return statistics.fmean(run[stage][key] for run in runs)


def _table(ends: dict[str, list[dict[str, Any]]]) -> Block:
    shown = [(f"{BOTH}, epoch 1", BOTH, "first"), *((name, name, "last") for name in ends)]
    rows = [
        [title]
        + [f"{_mean(ends[name], at, k):.3f}" if k in ends[name][0][at] else "" for k in MEASURES]
        for title, name, at in [*shown, (f"{BOTH}, held out", BOTH, "test")]
    ]
    return Grid(("run", *MEASURES), rows)


def _plot(run: dict[str, Any]) -> Block:
    series = [
        Series(
            key, run["epochs"], [math.log10(max(one[key], 1e-9)) for one in run["train"]], group=n
        )
        for n, key in enumerate(MEASURES)
    ]
    return Lines("log10 of each measure, with both labels", "epoch", series)


def _falls(name: str, keys: tuple[str, ...], figures: dict[str, Any]) -> tuple[bool, str]:
    runs = figures["runs"][name]
    holds = all(5 * run["last"][key] <= run["first"][key] for run in runs for key in keys)
    listed = "; ".join(
        f"{key} {_mean(runs, 'first', key):.3f} to {_mean(runs, 'last', key):.3f}" for key in keys
    )
    return holds, f"From the first epoch to the last: {listed}."


def _orthogonal(figures: dict[str, Any]) -> tuple[bool, str]:
    holds, measured = _falls(BOTH, ("cross/0-1", "joint/feature_sum"), figures)
    return holds, f"{measured} Random heads have a cross of {math.sqrt(2 / math.pi / WIDTH):.3f}."


def _by_itself(figures: dict[str, Any]) -> tuple[bool, str]:
    keys = [f"task{task}/{key}" for key in ("nc1", "self_duality") for task in (0, 1)]
    runs = figures["runs"][ONE]
    listed = "; ".join(f"{key} {_mean(runs, 'last', key):.3f}" for key in keys)
    return all(run["last"][key] < 0.05 for run in runs for key in keys), f"At the end: {listed}."


def _aligned(figures: dict[str, Any]) -> tuple[bool, str]:
    runs, plain = figures["runs"][CORRELATED], figures["runs"][BOTH]
    cosine, expected, control = (
        statistics.fmean(run[key] for run in these)
        for these, key in ((runs, "cosine"), (runs, "expected"), (plain, "cosine"))
    )
    return all(run["cosine"] > 0.2 for run in runs), (
        f"With half the samples forced to equal labels the cosine is {cosine:.2f}, where the "
        f"labels predict {expected:.2f}. With independent labels it is {control:.3f}."
    )


def _fixed_heads(figures: dict[str, Any]) -> tuple[bool, str]:
    fixed, learned = figures["arms"][FIXED], figures["arms"]["learned heads"]
    low, high = fixed["interval"]
    return fixed["difference"] > -1, (
        f"Test accuracy {fixed['means']['test']:.1f}% against {learned['means']['test']:.1f}% (95% "
        f"interval of the gap {low:+.1f} to {high:+.1f})."
    )


_COLLAPSE = ("task0/nc1", "task0/head_equiangular", "task0/self_duality", "joint/within")
_FALL = "On every seed, each of these measures falls at least 5-fold after the first epoch."
PAPER = Paper(
    authors="The authors of OpenReview paper M4t2JUMlfI, ICLR 2026",
    link="https://openreview.net/forum?id=M4t2JUMlfI",
    experiment=_experiment,
    claims=[
        Claim(
            "With all labels, features collapse to their tuple's mean, and each head to a simplex.",
            "Its measures head to 0 for VGG and ResNet on Multi-MNIST, CIFAR and CelebA.",
            _FALL,
            functools.partial(_falls, BOTH, _COLLAPSE),
        ),
        Claim(
            "The heads become orthogonal, and a feature points along the sum of its rows of them.",
            "Proved for the global minima, with free features and balanced labels.",
            _FALL,
            _orthogonal,
        ),
        Claim(
            "With one label a sample, each task collapses by itself.",
            "Proved for the global minima.",
            "On every seed, nc1 and self_duality of both tasks end below 0.05.",
            _by_itself,
        ),
        Claim(
            "Correlated labels align the heads.",
            "A closed form for two binary tasks.",
            "On every seed, the two heads' rows for one class have a mean cosine above 0.2.",
            _aligned,
        ),
        Claim(
            "The collapse is as plain at the usual, weaker weight decay.",
            "Its theorems hold for any small decay, but say nothing of the time that it takes.",
            _FALL,
            functools.partial(_falls, WEAK, MEASURES),
        ),
        Claim(
            "Fixed heads are as accurate as learned ones.",
            "Not in the paper: the heads are ours.",
            "Their mean test accuracy is less than 1 point lower.",
            _fixed_heads,
        ),
    ],
)
