"""Align-SAM: Seeking Flatter Minima for Better Cross-Subset Alignment.

Under label noise, Align-SAM beside SAM at the same radius, at twice that, and with both tuned; and
beside SGD, run to the end and stopped early.
"""

import functools
import statistics
from dataclasses import dataclass
from typing import Any

from thalweg._report import Block, Paragraph
from thalweg.compare import Arm, compare
from thalweg.compare.internal import View, paired_interval
from thalweg.optim import AlignSAM
from thalweg.verify import _noisy_digits as digits
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper

# The authors' radius under label noise.
RHO = 0.1
OURS, SAM, SGD, STOPPED = "Align-SAM, tuned", "SAM, tuned", "SGD", "SGD, stopped early"
OURS_EQUAL, SAM_EQUAL, SAM_TWICE = f"Align-SAM, rho {RHO}", f"SAM, rho {RHO}", f"SAM, rho {2 * RHO}"


@dataclass(frozen=True)
class _Scale:
    steps: int
    seeds: int
    sam: tuple[float, ...]
    ours: tuple[float, ...]


QUICK = _Scale(500, 5, (0.2, 0.5, 0.6), (0.2, 0.25, 0.3))
FULL = _Scale(500, 20, (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8), (0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4))


def _experiment(full: bool) -> Evidence:
    scale, task = FULL if full else QUICK, digits.NoisyDigits()

    @functools.cache
    def curve(aligned: bool, rho: float, seed: int) -> list[tuple[int, float, float]]:
        def wrap(sgd: Any) -> tuple[Any, int]:
            if aligned:
                return AlignSAM(sgd, rho=rho), digits.BATCH // 4
            return (AlignSAM(sgd, rho=rho, ratio=1) if rho else sgd), 0

        return task.run(wrap, scale.steps, seed)

    def arm(aligned: bool, radii: tuple[float, ...], *, stop: bool = False) -> Arm:
        def run(tuned: dict[str, Any], seed: int) -> dict[str, Any]:
            points = curve(aligned, tuned.get("rho", radii[0]), seed)
            _, validation, test = max(points, key=lambda point: point[1 if stop else 0])
            found = {"validation": validation, "test": test}
            # The tuned arms and SGD are enough for one plot.
            drawn = len(radii) > 1 or not (radii[0] or stop)
            return found | ({"curve": [(point[0], point[2]) for point in points]} if drawn else {})

        return Arm(run, {"rho": list(radii)} if len(radii) > 1 else None)

    arms = {SAM: arm(False, scale.sam), OURS: arm(True, scale.ours)}
    arms |= {OURS_EQUAL: arm(True, (RHO,)), SAM_EQUAL: arm(False, (RHO,))}
    arms |= {SAM_TWICE: arm(False, (2 * RHO,)), SGD: arm(False, (0,))}
    arms[STOPPED] = arm(False, (0,), stop=True)
    result = compare(arms, baseline=SAM, direction="max", seeds=scale.seeds)
    if failed := [one for one in result.values() if one.verdict == "failed"]:
        raise NotTestedError(f"A run failed: {failed[0].failures[0].error}")
    view = View(result, arm="training", score="accuracy, %", curve=("Test accuracy, %", "step"))
    blocks: list[Block] = [view.table(), Paragraph(view.method()), *view.notes(), *view.plots()]
    described = (
        f"An MLP on {digits.TRAIN} of scikit-learn's digits with {digits.NOISE:.0%} of the labels "
        f"wrong: {scale.steps} steps and {scale.seeds} paired seeds, all with one SGD setting. The "
        f"radii and the early stop are chosen on {digits.VALIDATION} images that are as noisy. One "
        "small task cannot refute a result on ImageNet."
    )
    return Evidence(described, {"arms": result.to_dict()["arms"]}, blocks + view.tuning())


def _leads(figures: dict[str, Any], first: str, second: str) -> tuple[bool, str]:
    ours, theirs = (figures["arms"][name]["scores"] for name in (first, second))
    lead, (low, high) = paired_interval(ours, theirs, 0.95)
    error = statistics.stdev(a - b for a, b in zip(ours, theirs, strict=True)) / len(ours) ** 0.5
    return lead > 2 * error, (
        f"{statistics.mean(ours):.1f}% against {statistics.mean(theirs):.1f}% (standard error of "
        f"the gap {error:.1f}, 95% interval {low:+.1f} to {high:+.1f})."
    )


def _at_equal_radius(figures: dict[str, Any]) -> tuple[bool, str]:
    holds, measured = _leads(figures, OURS_EQUAL, SAM_EQUAL)
    twice = figures["arms"][SAM_TWICE]["means"]["test"]
    return (
        holds,
        f"{measured} It climbs twice as far, and SAM at twice the radius has {twice:.1f}%.",
    )


def _when_tuned(figures: dict[str, Any]) -> tuple[bool, str]:
    holds, measured = _leads(figures, OURS, SAM)
    ours, theirs = (figures["arms"][name]["settings"]["rho"] for name in (OURS, SAM))
    return holds, f"{measured} The radii are {ours} and {theirs}."


def _over_sgd(figures: dict[str, Any]) -> tuple[bool, str]:
    holds, measured = _leads(figures, OURS, SGD)
    return holds, f"{measured} With SGD stopped early, {_leads(figures, OURS, STOPPED)[1]}"


_RULE = "It leads by more than two paired standard errors."
PAPER = Paper(
    authors="V.-A. Nguyen, M. Harandi, T.-T. Do, L. Ngo Van, D. Phung and T. Le, ICLR 2026",
    link="https://openreview.net/forum?id=LvllbDxKZt",
    experiment=_experiment,
    claims=[
        Claim(
            "At the same radius, Align-SAM is more accurate than SAM.",
            "83.72% against 83.00% on CIFAR-100, and 63.64% against 62.46% on ImageNet.",
            _RULE,
            _at_equal_radius,
        ),
        Claim(
            "It is more accurate than SAM when each has its own tuned radius.",
            "Its headline; the authors' scripts as a rule give both the same radius.",
            _RULE,
            _when_tuned,
        ),
        Claim(
            "Under label noise it beats SGD that runs as many steps.",
            "Gains with 20% to 80% of the labels wrong.",
            _RULE,
            _over_sgd,
        ),
    ],
)
