"""Seesaw: Accelerating Training by Balancing Learning Rate and Batch Size Scheduling.

Exact recursions for SGD and normalised SGD, and a character model under Adam. The control is a
constant batch that takes as few steps as Seesaw.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from thalweg._report import Lines, Series
from thalweg.batching import Plan, seesaw
from thalweg.batching.internal import Shape
from thalweg.compare.internal import paired_interval
from thalweg.verify._characters import Characters
from thalweg.verify._paper import Claim, Evidence, Paper
from thalweg.verify._regression import Regression

BASE, OURS, CONTROL = "cosine", "Seesaw", "larger constant batch"
FEWER, RISK, MARGIN, FASTER = 0.35, 0.02, 0.01, 0.30
_COSINE = Shape("cosine", 0.1, 1.0, 0.0)


@dataclass(frozen=True)
class _Scale:
    samples: int
    batch: int
    rates: tuple[float, ...]
    seeds: int


QUICK = _Scale(2**19, 512, (0.01, 0.02, 0.04, 0.08), 4)
FULL = _Scale(2**19, 512, (0.007, 0.01, 0.014, 0.02, 0.028, 0.04, 0.056, 0.08), 12)


def _exact(rule: str, *, normalised: bool = False) -> tuple[dict[str, Any], Lines]:
    steps, batch = 5000, 128
    problem = Regression(np.arange(1.0, 101) ** -2, np.ones(100), 1.0)
    factors = np.cos(np.linspace(0, math.pi / 2, steps, endpoint=False))
    options: dict[str, Any] = {"max_batch_size": 1000 * batch, "rule": rule}
    plans = {BASE: Plan([batch] * steps, factors)}
    plans[OURS] = seesaw(factors, batch_size=batch, total_samples=steps * batch, **options)
    # Once noise rules the gradient, both optimizers take steps of the same size.
    lr = 0.1 * math.sqrt(problem.spectrum.sum() / batch) if normalised else 0.1
    risks = {name: problem.risks(plan, lr, normalised=normalised) for name, plan in plans.items()}
    series = []
    for group, (name, risk) in enumerate(risks.items()):
        shown = np.linspace(300, len(risk), 100).astype(int)
        series.append(Series(name, shown.tolist(), risk[shown - 1].tolist(), group=group))
    found = {name: {"steps": len(risk), "risk": float(risk[-1])} for name, risk in risks.items()}
    return found, Lines(
        f"Exact risk of {'normalised SGD' if normalised else 'SGD'}", "step", series
    )


def _cosine(samples: int, steps: int) -> Plan:
    sizes = np.diff(np.linspace(0, samples, steps + 1).round())
    return Plan(sizes, [_COSINE(step / steps) for step in range(steps)])


def _experiment(full: bool) -> Evidence:
    scale, task, (exact, risk_plot) = FULL if full else QUICK, Characters(), _exact("linear")
    normalised, normalised_plot = _exact("sqrt", normalised=True)
    figures = {"exact": exact, "normalised": normalised}
    figures["normalised, linear rule"] = _exact("linear", normalised=True)[0]
    base = _cosine(scale.samples, scale.samples // scale.batch)
    ramp = seesaw(
        base.lr_factors,
        batch_size=scale.batch,
        total_samples=scale.samples,
        multiple_of=scale.batch // 16,
    )
    plans = {OURS: ramp, BASE: base, CONTROL: _cosine(scale.samples, len(ramp))}
    arms, blocks = task.race(plans, scale.rates, scale.seeds)
    described = (
        f"Exact SGD on a regression with 100 modes; and a character model under Adam on a CPU, on "
        f"{scale.samples:,} samples of {task.name}, from a batch of {scale.batch}, with "
        f"{len(scale.rates)} rates and {scale.seeds} seeds a plan. The paper trains models of up "
        "to 600M weights on devices that run a larger batch in parallel, which this cannot refute."
    )
    return Evidence(described, figures | {"arms": arms}, [*blocks, risk_plot, normalised_plot])


def _same_risk(figures: dict[str, Any], run: str = "exact") -> tuple[bool, str]:
    ours, base = (figures[run][name] for name in (OURS, BASE))
    fewer, ratio = 1 - ours["steps"] / base["steps"], ours["risk"] / base["risk"]
    measured = f"{fewer:.1%} fewer steps, at {ratio:.3f} times the risk (exact)."
    return fewer >= FEWER and ratio <= 1 + RISK, measured


def _same_normalised_risk(figures: dict[str, Any]) -> tuple[bool, str]:
    return _same_risk(figures, "normalised")


def _linear_rule_fails(figures: dict[str, Any]) -> tuple[bool, str]:
    holds, measured = _same_risk(figures, "normalised, linear rule")
    return not holds, measured


def _gap(figures: dict[str, Any], other: str) -> tuple[float, float, str]:
    """Return Seesaw's loss less another's, the interval's high end, and both in words."""
    ours, theirs = (figures["arms"][name] for name in (OURS, other))
    low, high = (-end for end in theirs["interval"][::-1])
    words = (
        f"loss {ours['means']['test']:.3f} against {theirs['means']['test']:.3f} (95% interval of "
        f"the gap {low:+.3f} to {high:+.3f})"
    )
    return -theirs["difference"], high, words


def _same_loss(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, base, control = (figures["arms"][name]["means"] for name in (OURS, BASE, CONTROL))
    fewer, (gap, _, words) = 1 - ours["steps"] / base["steps"], _gap(figures, BASE)
    return fewer >= FEWER and gap <= MARGIN, (
        f"{fewer:.1%} fewer steps, in {ours['train_seconds']:.2f} s against "
        f"{base['train_seconds']:.2f}; {words}. A constant batch with as few steps has "
        f"{control['test']:.3f}."
    )


def _beats_control(figures: dict[str, Any]) -> tuple[bool, str]:
    _, high, words = _gap(figures, CONTROL)
    return high < 0, f"{words.capitalize()}."


def _less_time(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, base = (
        [run["values"]["train_seconds"] for run in figures["arms"][name]["runs"]]
        for name in (OURS, BASE)
    )
    (saved, (low, high)), whole = paired_interval(base, ours, 0.95), sum(base) / len(base)
    return low / whole >= FASTER, (
        f"{saved / whole:.0%} less time (95% interval {low / whole:.0%} to {high / whole:.0%})."
    )


PAPER = Paper(
    authors="Meterez, Morwani, Wu, Oncescu, Pehlevan and Kakade, ICLR 2026",
    link="https://arxiv.org/abs/2510.14717",
    experiment=_experiment,
    claims=[
        Claim(
            "For SGD, growing the batch is as good as lowering the rate, in fewer steps.",
            "The same risk, and up to 36.3% fewer steps.",
            f"At least {FEWER:.0%} fewer steps, with the exact risk at most {RISK:.0%} higher.",
            _same_risk,
        ),
        Claim(
            "Under Adam it matches cosine decay in fewer steps.",
            "About 36% fewer steps; loss 3.0346 against 3.0353 at 150M weights.",
            f"At least {FEWER:.0%} fewer steps, at a mean held-out loss at most {MARGIN} higher.",
            _same_loss,
        ),
        Claim(
            "A larger constant batch would not do as well.",
            "Implied: it starts at the critical batch size.",
            "The whole 95% interval of its loss lies below a constant batch's with as few steps.",
            _beats_control,
        ),
        Claim(
            "It saves about a third of the time.",
            "About 36% less, given enough devices.",
            f"The 95% interval of the time saved lies above {FASTER:.0%}.",
            _less_time,
        ),
        Claim(
            "The square-root rule does the same for normalised SGD, the paper's stand-in for Adam.",
            "The same risk while the gradient's noise outweighs its mean.",
            f"At least {FEWER:.0%} fewer steps, with the exact risk at most {RISK:.0%} higher.",
            _same_normalised_risk,
        ),
        Claim(
            "Normalised SGD would not do as well with SGD's linear rule.",
            "Implied: the two optimizers have different rules.",
            "The linear rule fails the test that the square-root rule meets.",
            _linear_rule_fails,
        ),
    ],
)
