"""Fast Catch-Up, Late Switching: Optimal Batch Size Scheduling via Functional Scaling Laws.

The planner on exact SGD, beside brute force and a tuned constant batch; the law on published
curves of language models; and switches on a character model under Adam.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from thalweg._report import Block, Grid, Lines, Series
from thalweg.batching import Curve, Plan, ScalingLaw, growing_batch, late_switch
from thalweg.batching.internal import Shape
from thalweg.verify import _recorded
from thalweg.verify._characters import Characters
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper, find_data
from thalweg.verify._regression import Regression

LATE, EARLY, DECAY = "switch at 87.5%", "switch at 25%", "cosine, no switch"
NEAR, LATER, GAIN, CAUGHT_UP, ERROR = 0.02, 0.70, 0.15, 0.80, 0.005
_TASKS = {"hard": 0.3, "easy": 1.0}
_SMALL, _LARGE, _LR, _PILOT, _TOTAL = 4, 32, 0.1, 8000, 32_000


@dataclass(frozen=True)
class _Scale:
    modes: int
    samples: int
    sizes: tuple[int, int]
    rates: tuple[float, ...]
    seeds: int


QUICK = _Scale(400, 2**18, (256, 2048), (0.005, 0.01, 0.02, 0.04), 4)
FULL = _Scale(400, 2**20, (256, 2048), (0.0025, 0.005, 0.01, 0.02, 0.04), 6)


def _switch(total: int, share: float, small: int = _SMALL, large: int = _LARGE) -> list[int]:
    late = round((1 - share) * total / large)
    return [small] * ((total - late * large) // small) + [large] * late


def _every_switch(problem: Regression) -> np.ndarray:
    """Return the final risk for a switch after 0%, 0.5%, ... 100% of the samples."""
    stretch, runs = _TOTAL // 200, problem.start[None]
    for _ in range(200):
        # The last run is still on the small batch; a copy of it switches now.
        small = runs[-1]
        for _ in range(stretch // _SMALL):
            small = problem.step(small, _LR, _SMALL)
        for _ in range(stretch // _LARGE):
            runs = problem.step(runs, _LR, _LARGE)
        runs = np.vstack([runs, small])
    return problem.risk(runs)


def _exact(name: str, modes: int) -> tuple[dict[str, float], Lines]:
    ranks = np.arange(1.0, modes + 1)
    problem = Regression(ranks**-2, ranks ** (2 - 2 * _TASKS[name]) / ranks, 2.0)
    pilots = [Plan(_switch(_PILOT, share)) for share in (1, 0, 0.5)]
    law = ScalingLaw.fit(Curve(range(1, len(p) + 1), problem.risks(p, _LR) / 2, p) for p in pilots)
    plan = late_switch(law, total_samples=_TOTAL, batch_sizes=[_SMALL, _LARGE])
    share = 1 - float(plan.batch_sizes[plan.batch_sizes == _LARGE].sum()) / _TOTAL
    loss, every = float(problem.risks(plan, _LR)[-1]) / 2, _every_switch(problem) / 2
    rates = np.geomspace(0.005, 1.0, 20)[:, None]
    with np.errstate(over="ignore", invalid="ignore"):
        tuned = [problem.risks(Plan([b] * (_TOTAL // b)), rates)[-1] / 2 for b in (_SMALL, _LARGE)]
    small, large, both = (
        problem.risks(Plan([first] * 4000 + [then] * 100), _LR)[-1]
        for first, then in ((_SMALL, _SMALL), (_LARGE, _LARGE), (_SMALL, _LARGE))
    )
    found = {"s": law.s, "gamma": law.gamma, "share": share, "loss": loss, "best": every.min()}
    found |= {"early": every[50], "constant": np.nanmin(tuned)}
    found["caught_up"] = (small - both) / (small - large)
    found |= _growth(problem, law)
    series = [
        Series("any switch", np.linspace(0, 100, len(every)).tolist(), every.tolist()),
        Series("constant, rate tuned", [0, 100], [found["constant"]] * 2, group=2),
        Series("planned", [100 * share], [loss], "points"),
    ]
    return found, Lines(f"Exact excess loss, {name} task", "switch, % of the data", series)


def _growth(problem: Regression, law: ScalingLaw) -> dict[str, float]:
    """Return the growing batch's figures, and the best constant batch at the same rate."""
    # The schedule is meant to leave the pilots' sizes, and here the exact risk judges it.
    law, sizes = replace(law, batch_range=None), [4, 8, 16, 20, 32, 40, 64, 80, 128, 256]
    plan = growing_batch(law, total_samples=_TOTAL, min_batch_size=_SMALL, max_batch_size=1024)
    losses = [
        problem.risks(one, _LR)[-1] / 2
        for one in (plan, *(Plan([b] * (_TOTAL // b)) for b in sizes))
    ]
    found = {"growing": losses[0], "any_constant": min(losses[1:])}
    return found | {"first": plan.batch_sizes[0], "last": plan.batch_sizes[-1]}


def _on_real_curves() -> tuple[dict[str, float], list[Block]]:
    if (path := find_data(_recorded.FILE)) is None:
        return {}, []
    errors = {
        model: _recorded.held_out_error(_recorded.fit(runs), runs)
        for model, runs in _recorded.read_curves(path).items()
    }
    rows = [(m, f"{error:.5f}", f"{_recorded.PUBLISHED[m]:.5f}") for m, error in errors.items()]
    return errors, [Grid(("model", "held-out error", "Multi-Power Law, as published"), rows)]


def _network_plans(scale: _Scale) -> dict[str, Plan]:
    shares = {LATE: 0.875, EARLY: 0.25}
    shares |= {f"always {size}": share for size, share in zip(scale.sizes, (1, 0), strict=True)}
    plans = {}
    for name, share in shares.items():
        sizes = _switch(scale.samples, share, *scale.sizes)
        plans[name] = Plan(sizes, np.minimum(np.arange(1, len(sizes) + 1) / 20, 1))
    steps, cosine = len(plans[LATE]), Shape("cosine", 0.02, 1.0, 0.0)
    even = np.diff(np.linspace(0, scale.samples, steps + 1).round())
    return plans | {DECAY: Plan(even, [cosine(step / steps) for step in range(steps)])}


def _experiment(full: bool) -> Evidence:
    scale, task = FULL if full else QUICK, Characters()
    exact = {name: _exact(name, scale.modes) for name in _TASKS}
    errors, table = _on_real_curves()
    arms, blocks = task.race(_network_plans(scale), scale.rates, scale.seeds)
    figures = {name: found for name, (found, _) in exact.items()} | {"errors": errors, "arms": arms}
    described = (
        f"Exact SGD on regressions with {scale.modes} modes, planned for {_TOTAL:,} samples from "
        f"pilots of {_PILOT:,}; and a character model under Adam on {scale.samples:,} samples of "
        f"{task.name}, with {len(scale.rates)} rates and {scale.seeds} seeds a plan. The paper "
        "trains models of up to 1.1B weights, which this cannot refute."
    )
    return Evidence(described, figures, [*(plot for _, plot in exact.values()), *table, *blocks])


def _finds_the_switch(figures: dict[str, Any]) -> tuple[bool, str]:
    tasks = {name: figures[name] for name in _TASKS}
    parts = [
        f"{name} task: at {task['share']:.0%}, {task['loss'] / task['best'] - 1:+.2%} from the best"
        for name, task in tasks.items()
    ]
    holds = all(task["loss"] <= (1 + NEAR) * task["best"] for task in tasks.values())
    return holds, f"{'; '.join(parts).capitalize()}."


def _late_when_hard(figures: dict[str, Any]) -> tuple[bool, str]:
    hard, easy = figures["hard"], figures["easy"]
    return hard["share"] > LATER and hard["loss"] <= (1 - GAIN) * hard["constant"], (
        f"{hard['loss']:.4f} with a switch at {hard['share']:.0%}, against {hard['early']:.4f} at "
        f"25% and {hard['constant']:.4f} for the best constant batch with a tuned rate. On the "
        f"easy task, {easy['loss']:.4f} against that control's {easy['constant']:.4f}."
    )


def _grows_when_easy(figures: dict[str, Any]) -> tuple[bool, str]:
    easy = figures["easy"]
    grows = _SMALL < easy["first"] < easy["last"]
    return grows and easy["growing"] < min(easy["best"], easy["any_constant"]), (
        f"{easy['growing']:.4f} with a batch from {easy['first']:.0f} to {easy['last']:.0f}, "
        f"against {easy['best']:.4f} for the best switch and {easy['any_constant']:.4f} for the "
        "best constant batch at that rate. With its rate tuned too, that has "
        f"{easy['constant']:.4f}."
    )


def _catches_up(figures: dict[str, Any]) -> tuple[bool, str]:
    closed = figures["hard"]["caught_up"]
    return closed >= CAUGHT_UP, f"{closed:.0%} of the gap is closed (exact)."


def _predicts(figures: dict[str, Any]) -> tuple[bool, str]:
    if not (errors := figures["errors"]):
        raise NotTestedError(f"Needs {_recorded.FILE} in the folder that THALWEG_DATA names.")
    listed = ", ".join(f"{error:.4f} at {model}" for model, error in errors.items())
    return max(errors.values()) <= ERROR, f"Mean error {listed}, in our extended form of the law."


def _late_in_a_network(figures: dict[str, Any]) -> tuple[bool, str]:
    arms = figures["arms"]
    rivals = [name for name in arms if name not in (LATE, DECAY)]
    losses = {name: arm["means"]["test"] for name, arm in arms.items()}
    best = min(rivals, key=losses.__getitem__)
    low, high = arms[best]["interval"]
    listed = ", ".join(f"{losses[name]:.3f} for {name}" for name in rivals)
    return all(arms[name]["verdict"] == "worse" for name in rivals), (
        f"Held-out loss {losses[LATE]:.3f}, against {listed} (95% interval of the gap to the best "
        f"{-high:+.3f} to {-low:+.3f}). Cosine decay in as many steps has {losses[DECAY]:.3f}."
    )


PAPER = Paper(
    authors="J. Wang, B. Li, Z. Zhou, M. Wang, Y. Sun, J. Zhang, X. Cai and L. Wu, ICLR 2026",
    link="https://arxiv.org/abs/2602.14208",
    experiment=_experiment,
    claims=[
        Claim(
            "The law gives the best time to switch.",
            "It derives the optimal schedule for SGD on linear regression.",
            f"From short pilots, within {NEAR:.0%} of the best switch on a hard and an easy task.",
            _finds_the_switch,
        ),
        Claim(
            "On a hard task the switch comes late, and beats any constant batch.",
            "The large batch gets a share of the data that shrinks with the budget.",
            f"Later than {LATER:.0%}, and {GAIN:.0%} below a constant batch with a tuned rate.",
            _late_when_hard,
        ),
        Claim(
            "After a switch, the loss soon catches up with a run that always had the large batch.",
            "Fast catch-up, at equal steps.",
            f"100 steps after a switch at step 4,000, {CAUGHT_UP:.0%} of the gap is closed.",
            _catches_up,
        ),
        Claim(
            "The law predicts the loss of language models under other schedules.",
            "It builds on a law that was shown to fit such curves.",
            f"A held-out mean absolute error of at most {ERROR} at each of three model sizes.",
            _predicts,
        ),
        Claim(
            "In a network, a late switch beats an early one and a constant batch.",
            "So in dense and mixture-of-experts models of up to 1.1B weights.",
            "With all rates tuned, each of the others is worse by its whole 95% interval.",
            _late_in_a_network,
        ),
        Claim(
            "On an easy task the best batch grows throughout.",
            "It derives that schedule: the square root of the forgetting kernel.",
            "It starts above the smallest size, and beats every switch and constant batch.",
            _grows_when_easy,
        ),
    ],
)
