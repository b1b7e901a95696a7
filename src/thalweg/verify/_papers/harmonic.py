"""Harmonized Cone for Feasible and Non-conflict Directions in Training Physics-Informed Networks.

Small networks solve a wave equation, and the updates of each method are audited on the way. The
full check adds the paper's best case, Poisson2d-C. Tuned fixed weights are the control in both.
"""

import functools
from collections.abc import Callable
from typing import Any

from thalweg._report import Block, Grid, Paragraph
from thalweg.compare import Arm, Comparison, compare
from thalweg.compare.internal import View
from thalweg.verify import _pinn
from thalweg.verify._balancing import OURS, PEER, WEIGHTS, WIDE_PEER, train
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper

SUM = "plain sum"
WAVE_STEPS, POISSON_STEPS, SEEDS = 750, 16_000, 3
ERROR, SHARE = 0.1, 3
_WAVE = {"lr": [3e-3, 1e-2]}, [1, 10, 100]
_POISSON = {"lr": [1e-3, 3e-3]}, [1e2, 1e4]


def _compare(
    make: Callable[[int], _pinn.Problem], steps: int, space: dict[str, Any], weights: list[Any]
) -> Comparison:
    """Tune the rate of each, and for fixed weights that of the conditions too."""
    spaces = dict.fromkeys((OURS, PEER) if make is _pinn.wave else (OURS, PEER, WIDE_PEER), space)
    spaces[WEIGHTS] = space | {"weight": weights}
    arms = {
        name: Arm(functools.partial(train, make, name, steps, audited=make is _pinn.wave), own)
        for name, own in spaces.items()
    }
    result = compare(arms, baseline=OURS, direction="min", seeds=SEEDS)
    if failed := [arm for arm in result.values() if arm.verdict == "failed"]:
        raise NotTestedError(f"A run failed: {failed[0].failures[0].error}")
    return result


def _shown(result: Comparison, problem: str) -> list[Block]:
    words = f"{problem} error"
    view = View(result, arm="method", score=words, curve=(f"Relative L2 error, {problem}", "step"))
    return [view.table(), Paragraph(view.method()), *view.plots()]


def _experiment(full: bool) -> Evidence:
    wave = _compare(_pinn.wave, WAVE_STEPS, *_WAVE)
    audits = {name: wave[name].means for name in (OURS, PEER)}
    rate = wave[OURS].settings or {}
    for name, method in {SUM: WEIGHTS, "PCGrad": "PCGrad", "UPGrad": "UPGrad"}.items():
        audits[name] = train(_pinn.wave, method, WAVE_STEPS, rate, 0, audited=True)
    audits = {n: {k: found[k] for k in ("conflicts", "infeasible")} for n, found in audits.items()}
    rows = [(name, *(f"{share:.1%}" for share in found.values())) for name, found in audits.items()]
    header = "updates on the wave", "raise a loss", "weigh a loss below 0"
    blocks: list[Block] = [Grid(header, rows), *_shown(wave, "wave")]
    figures = {"audits": audits, "wave": wave.to_dict()["arms"]}
    described = (
        f"Networks of 3 x 32 units, {SEEDS} seeds after tuning. The wave gets {WAVE_STEPS} steps, "
        "in which no method converges, and every fifth update is audited."
    )
    if full:
        poisson = _compare(_pinn.poisson, POISSON_STEPS, *_POISSON)
        blocks += _shown(poisson, "Poisson2d-C")
        figures["poisson"] = poisson.to_dict()["arms"]
        source = _pinn.poisson_reference()[2]
        described += f" Poisson2d-C gets {POISSON_STEPS:,}, and is scored against {source}."
    return Evidence(described + " The paper takes 50,000 steps.", figures, blocks)


def _errors(arms: dict[str, Any]) -> str:
    return "; ".join(
        f"{name} {arm['means']['test']:.3f} ({min(arm['scores']):.3f} to {max(arm['scores']):.3f})"
        for name, arm in arms.items()
    )


def _stays_in_cone(figures: dict[str, Any]) -> tuple[bool, str]:
    audits = figures["audits"]
    ours, plain = audits[OURS], audits[SUM]
    return not any(ours.values()) and plain["conflicts"] > 0, (
        f"{ours['conflicts']:.1%} of its updates conflict and {ours['infeasible']:.1%} are "
        f"infeasible. Of the plain sum's, {plain['conflicts']:.0%} conflict; of ConFIG's, "
        f"{audits[PEER]['infeasible']:.0%} are infeasible. Errors: {_errors(figures['wave'])}."
    )


def _beats(peer: str, figures: dict[str, Any]) -> tuple[bool, str]:
    if "poisson" not in figures:
        raise NotTestedError("It takes twenty to forty minutes. Pass --full.")
    ours, theirs = (figures["poisson"][name]["means"]["test"] for name in (OURS, peer))
    return ours < min(ERROR, theirs / SHARE), f"Mean errors, tuned: {_errors(figures['poisson'])}."


PAPER = Paper(
    authors="Bu, Byun and Lee, ICLR 2026",
    link="https://openreview.net/forum?id=PRYl1mO1go",
    experiment=_experiment,
    claims=[
        Claim(
            "Its update raises no loss, and gives none a negative weight.",
            "By construction.",
            "No audited update does either by over 1e-4, while the plain sum conflicts.",
            _stays_in_cone,
        ),
        Claim(
            "It solves Poisson2d-C, where ConFIG fails.",
            "A relative error of 0.021 against 0.686.",
            f"The mean error is under {ERROR}, and under 1/{SHARE} of ConFIG's.",
            functools.partial(_beats, PEER),
        ),
        Claim(
            "That lead is the method's, and not its arithmetic's.",
            "Not examined.",
            "The same, against ConFIG solved in float64.",
            functools.partial(_beats, WIDE_PEER),
        ),
    ],
)
