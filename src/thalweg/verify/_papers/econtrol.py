"""Composite Optimization with Error Feedback: the Dual Averaging Approach.

Sparse softmax regression on simulated workers that send 5% of the entries. The controls are both
uncompressed methods, and dual averaging with classic error feedback.
"""

import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Any

from thalweg._report import Block, Grid, Lines, Paragraph, Series
from thalweg.compare import Arm, compare
from thalweg.compare.internal import View, draw_seeds, paired_interval
from thalweg.verify import _softmax
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper
from thalweg.verify._softmax import RATIO, Method, SparseSoftmax, density, ours

OURS, EF, EF21, CLASSIC = "EControl", "proximal EF", "proximal EF21", "classic feedback"
DENSE = "uncompressed averaging"
SHARE, DENSITY, GAIN = 0.5, 0.25, 8
_WORKERS, _BATCH, _EVERY, _MARK = 8, 32, 20, 1e-2
_THEORY = RATIO / (3 * math.sqrt(1 - RATIO) * (1 + math.sqrt(1 - RATIO)))


@dataclass(frozen=True)
class _Scale:
    steps: int
    rates: tuple[float, ...]
    seeds: int
    # For the gain from more workers: their numbers, the gap to reach, and the rates of one worker.
    teams: tuple[int, ...]
    gap: float
    unit_rates: tuple[float, ...]


QUICK = _Scale(1000, (1, 2, 4, 8, 16), 3, (1, 4, 16), 1e-2, (1 / 4, 1 / 8, 1 / 2))
FULL = _Scale(
    1000,
    (0.25, 0.5, 1, 2, 4, 8, 16, 32),
    8,
    (1, 2, 4, 8, 16),
    1e-2,
    (1 / 4, 1 / 8, 1 / 2, 1 / 16, 1),
)


def _methods() -> dict[str, Method]:
    methods = {OURS: ours(), EF: _softmax.proximal_ef, EF21: _softmax.proximal_ef21}
    methods |= {"the theory's eta": ours(eta=_THEORY), CLASSIC: ours(feedback="classic")}
    return methods | {"uncompressed SGD": _softmax.proximal_sgd}


def _count(steps: float) -> str:
    return "not reached" if math.isnan(steps) else f"{steps:,.0f}"


def _race(problem: SparseSoftmax, scale: _Scale) -> tuple[dict[str, Any], list[Block]]:
    def arm(method: Method) -> Arm:
        def run(settings: dict[str, Any], seed: int) -> dict[str, Any]:
            batches = problem.batches(_WORKERS, _BATCH, seed, sorted_=True)
            path = problem.descend(method, settings["lr"], batches, _EVERY)
            seen = list(itertools.islice(path, scale.steps // _EVERY))
            _, gap, weights = seen[-1]
            found = {"validation": gap, "test": gap, "density": density(weights)}
            found["steps"] = next((step for step, one, _ in seen if one <= _MARK), math.inf)
            return found | {"curve": [(step, math.log10(abs(one))) for step, one, _ in seen]}

        return Arm(run, {"lr": list(scale.rates)})

    methods = _methods() | {DENSE: _softmax.dual_averaging}
    arms = {name: arm(method) for name, method in methods.items()}
    trials = len(scale.rates)
    result = compare(arms, baseline=OURS, direction="min", trials=trials, seeds=scale.seeds)
    if failed := [one for one in result.values() if one.verdict == "failed"]:
        raise NotTestedError(f"A run failed: {failed[0].failures[0].error}")
    extra = {
        "not zero": lambda one: f"{one.means['density']:.0%}",
        f"steps to {_MARK:g}": lambda one: _count(one.means.get("steps", math.nan)),
    }
    view = View(result, arm="method", score="final gap", extra=extra, curve=("log10 gap", "step"))
    blocks = [view.table(), Paragraph(view.method()), *view.notes(), *view.plots()]
    return result.to_dict()["arms"], blocks


def _steps(problem: SparseSoftmax, method: Method, workers: int, scale: _Scale) -> dict[str, Any]:
    """Return the best rate, and each seed's steps to the gap; None where it was not reached."""

    def reach(lr: float, seed: int, most: int) -> int | None:
        # One row a worker, all from the same pool: so noise sets the pace, and is the same for all.
        path = problem.descend(method, lr, problem.batches(workers, 1, seed, sorted_=False), _EVERY)
        within = itertools.islice(path, most // _EVERY)
        return next((step for step, gap, _ in within if gap <= scale.gap), None)

    tuning, *seeds = draw_seeds(0, 1 + scale.seeds)
    most = round(400 / scale.gap / math.sqrt(workers))
    fewest, best = most, workers * scale.unit_rates[0]
    for rate in scale.unit_rates:
        if steps := reach(workers * rate, tuning, fewest):
            fewest, best = steps, workers * rate
    return {"workers": workers, "lr": best, "steps": [reach(best, seed, most) for seed in seeds]}


def _scaling(problem: SparseSoftmax, scale: _Scale) -> tuple[dict[str, Any], list[Block]]:
    methods = {OURS: ours(), DENSE: _softmax.dual_averaging}
    found = {
        name: [_steps(problem, method, workers, scale) for workers in scale.teams]
        for name, method in methods.items()
    }
    rows, series = [], list[Series]()
    for name, teams in found.items():
        means = [statistics.fmean(steps or math.nan for steps in team["steps"]) for team in teams]
        for team, mean in zip(teams, means, strict=True):
            rows.append((name, str(team["workers"]), f"{team['lr']:g}", _count(mean)))
        gains = [means[0] / mean for mean in means]
        series.append(Series(name, scale.teams, gains, "joined", group=len(series)))
    series.append(Series("1/n", scale.teams, scale.teams, group=4))
    table = Grid(("method", "workers", "tuned rate", f"steps to {scale.gap:g}"), rows)
    return found, [Lines("Times fewer steps than one worker", "workers", series), table]


def _experiment(full: bool) -> Evidence:
    scale, problem = FULL if full else QUICK, SparseSoftmax.digits()
    (arms, race), (scaling, plots) = _race(problem, scale), _scaling(problem, scale)
    described = (
        f"Softmax with an l1 penalty on scikit-learn's digits, 640 weights. {_WORKERS} simulated "
        f"workers, sorted by label, send the top {RATIO:.0%} for {scale.steps:,} steps, with "
        f"{len(scale.rates)} rates and {scale.seeds} seeds a method. For the gain from more "
        f"workers, each draws one row a step from all the data, to a gap of {scale.gap:g}. The "
        "problem is convex, as the theory needs; it says nothing of networks."
    )
    figures = {"arms": arms, "scaling": scaling, "best_density": problem.best_density}
    return Evidence(described, figures, [*race, *plots])


def _share(figures: dict[str, Any], other: str) -> tuple[float, float, str]:
    """Return EControl's gap as a share of another's, the interval's high end, and both in words."""
    ours, theirs = (figures["arms"][name]["scores"] for name in (OURS, other))
    share, low, high = _ratio(ours, theirs)
    words = (
        f"{statistics.fmean(theirs):.1e} for {other} ({share:.2f} of it, {low:.2f} to {high:.2f})"
    )
    return share, high, words


def _ratio(above: list[float], below: list[float]) -> tuple[float, float, float]:
    """Return the geometric mean of paired ratios, and the ends of its 95% interval."""
    mean, (low, high) = paired_interval([*map(math.log, above)], [*map(math.log, below)], 0.95)
    return math.exp(mean), math.exp(low), math.exp(high)


def _closer(figures: dict[str, Any]) -> tuple[bool, str]:
    shares, gap = [_share(figures, name) for name in (EF, EF21)], figures["arms"][OURS]["means"]
    measured = f"Gap {gap['test']:.1e}, against {' and '.join(words for *_, words in shares)}."
    return all(share <= SHARE for share, *_ in shares), measured


def _sparse(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, ef, ef21 = (figures["arms"][name]["means"]["density"] for name in (OURS, EF, EF21))
    return ours <= DENSITY, (
        f"{ours:.0%} of the weights are not zero, as {figures['best_density']:.0%} at the optimum; "
        f"{ef:.0%} for {EF} and {ef21:.0%} for {EF21}."
    )


def _gain(teams: list[dict[str, Any]]) -> tuple[float, str]:
    one, many = teams[0]["steps"], teams[-1]["steps"]
    if None in one + many:
        return 0.0, "a run did not reach the gap"
    gain, low, high = _ratio(one, many)
    return gain, f"{gain:.1f} times fewer steps (95% interval {low:.1f} to {high:.1f})"


def _scales(figures: dict[str, Any]) -> tuple[bool, str]:
    (gain, words), (_, dense) = (_gain(figures["scaling"][name]) for name in (OURS, DENSE))
    return gain >= GAIN, f"From 1 to 16 workers, {words}. Uncompressed, {dense}."


def _needs_control(figures: dict[str, Any]) -> tuple[bool, str]:
    _, high, words = _share(figures, CLASSIC)
    return high < 1, f"Gap {figures['arms'][OURS]['means']['test']:.1e}, against {words}."


PAPER = Paper(
    authors="Gao, Rodomanov, Rack and Stich, ICLR 2026",
    link="https://arxiv.org/abs/2510.03507",
    experiment=_experiment,
    claims=[
        Claim(
            "It ends closer to the optimum than error feedback with a prox after each step.",
            "Ahead of proximal EF and proximal EF21, with the top 10% sent.",
            f"With all rates tuned, its final gap is at most {SHARE} of each one's.",
            _closer,
        ),
        Claim(
            "The model that it returns is sparse.",
            "Implied: every iterate is a proximal point.",
            f"At most {DENSITY:.0%} of the weights are not exactly zero.",
            _sparse,
        ),
        Claim(
            "With n workers it needs 1/n of the rounds.",
            "The leading term of its bound falls as 1/n, whatever the compression.",
            f"With the rate tuned for each, 16 workers need at least {GAIN} times fewer steps.",
            _scales,
        ),
        Claim(
            "The gain needs EControl, and not just dual averaging.",
            "Implied: it does not compare with classic feedback under dual averaging.",
            "The whole 95% interval of its final gap lies below classic feedback's.",
            _needs_control,
        ),
    ],
)
