"""Multimodal LLM-assisted Evolutionary Search for Programmatic Control Policies.

The paper's claim needs a model, and is tested only if one is named with a cap. What always runs is
the baseline that a model has to beat: tuning a program's constants.
"""

import statistics
from dataclasses import dataclass
from typing import Any

from thalweg._report import Block, Grid
from thalweg.compare.internal import paired_interval
from thalweg.errors import ThalwegError
from thalweg.policy import Limits, Search, Task, evaluate, lunar_lander, template, tune
from thalweg.policy.internal import fittest, money, worded_errors
from thalweg.verify._endpoint import Endpoint, find_endpoint
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper

GAIN, SOLVED = 0.10, 475
PICTURES, BLIND, TUNE = "with pictures", "without pictures", "tune"
_OPERATORS = {PICTURES: ("e1", "e2", "m1_m", "m2_m"), BLIND: ("e1", "e2", "m1", "m2")}
# For our own programs, so that they also run where the sandbox does not. A model's get the sandbox.
_OURS = Limits(isolation="process")


@dataclass(frozen=True)
class _Scale:
    seeds: int
    episodes: int
    population: int
    generations: int


QUICK = _Scale(3, 1000, 16, 4)
FULL = _Scale(5, 4000, 16, 25)


def cartpole() -> Task:
    """Return the second task of the baseline."""
    return Task("CartPole-v1")


def _held_out(code: str, task: Task, limits: Limits | None = _OURS) -> float:
    result = evaluate(code, task, seeds=task.test_seeds, limits=limits)
    if result.score is None:
        raise NotTestedError(f"A best program fails on the test seeds: {result.error}.")
    return result.score


def _tuned(code: str, task: Task, seeds: int, **options: Any) -> list[float]:
    programs = (tune(code, task, limits=_OURS, seed=seed, **options) for seed in range(seeds))
    return [_held_out(program, task) for program in programs]


def _advance(endpoint: Endpoint, task: Task, scale: _Scale) -> tuple[dict[Any, Search], int]:
    """Run all searches a generation at a time; return them, and the size that all have reached."""

    def opened(arm: str, seed: int, cap: float) -> Search:
        return Search(
            task, endpoint.proposer, run_dir=endpoint.folder / f"{arm.replace(' ', '-')}-{seed}",
            initial=[task.start or ""], population=scale.population, operators=_OPERATORS[arm],
            max_spend=cap, concurrency=4, seed=seed,
        )  # fmt: skip

    searches = {(a, seed): opened(a, seed, 0) for seed in range(scale.seeds) for a in _OPERATORS}
    for generation in range(scale.generations):
        for key in searches:
            others = sum(money(one.spent) for other, one in searches.items() if other != key)
            searches[key] = opened(*key, max(0.0, float(money(endpoint.cap) - others)))
            searches[key].run((generation + 1) * scale.population - 1, report=False)
            if searches[key].stop_reason == "no_code":
                raise NotTestedError(
                    "Several replies in a row had no program. Raise THALWEG_MLES_MAX_TOKENS, or "
                    "lower THALWEG_MLES_REASONING_EFFORT."
                )
            if searches[key].stop_reason == "spend":
                return searches, generation * scale.population
    return searches, scale.generations * scale.population


def _with_a_model(task: Task, scale: _Scale) -> dict[str, Any]:
    endpoint = find_endpoint()
    try:
        with worded_errors(endpoint.proposer):
            searches, size = _advance(endpoint, task, scale)
    except ThalwegError as error:
        raise NotTestedError(str(error)) from None
    spent = float(sum(money(search.spent) for search in searches.values()))
    if size < 2 * scale.population:
        raise NotTestedError(
            f"The searches stopped at {spent:.4g} of the cap of {endpoint.cap:g}, before each had "
            f"a generation with parents. {endpoint.folder} keeps the replies: raise the cap."
        )
    scores: dict[str, list[float]] = {arm: [] for arm in _OPERATORS}
    for (arm, _), search in searches.items():
        (best,) = fittest(search.candidates[:size], 1)
        scores[arm].append(_held_out(best.code, task, None))
    episodes = size * len(task.train_seeds)
    scores[TUNE] = _tuned(task.start or "", task, scale.seeds, episodes=episodes)
    return {"scores": scores, "programs": size, "spent": spent, "name": endpoint.proposer.model}


def _experiment(full: bool) -> Evidence:
    scale, lander, pole = FULL if full else QUICK, lunar_lander(), cartpole()
    start, zeros = lander.start or "", template(pole)
    figures: dict[str, Any] = {
        "lander": {"start": _held_out(start, lander)},
        "cartpole": {"start": _held_out(zeros, pole)},
    }
    figures["lander"]["tuned"] = _tuned(start, lander, scale.seeds, episodes=scale.episodes)
    figures["cartpole"]["tuned"] = _tuned(zeros, pole, scale.seeds, episodes=4000, target=500)
    rows = [
        (name, f"{found['start']:.4g}", _listed(found["tuned"])) for name, found in figures.items()
    ]
    blocks: list[Block] = [Grid(("task", "held-out score at the start", "tuned, by seed"), rows)]
    described = (
        f"The authors' lander protocol, tuned for {scale.episodes:,} episodes, and CartPole-v1; "
        f"{scale.seeds} seeds each. Tuning uses no model, and is not the paper's method. "
    )
    try:
        model = figures["model"] = _with_a_model(lander, scale)
    except NotTestedError as missing:
        figures["missing"] = str(missing)
        return Evidence(described + "No model was compared.", figures, blocks)
    arms = [(arm, _listed(scores)) for arm, scores in model["scores"].items()]
    described += (
        f"{model['name']} on the lander, {model['programs']} programs a search, for "
        f"{model['spent']:.4g} in all. The paper makes 2,000 queries a search."
    )
    return Evidence(described, figures, [*blocks, Grid(("arm", "held-out score by seed"), arms)])


def _listed(scores: list[float]) -> str:
    return ", ".join(f"{score:.4g}" for score in scores)


def _pictures_win(figures: dict[str, Any]) -> tuple[bool, str]:
    if "model" not in figures:
        raise NotTestedError(figures["missing"])
    scores, parts, gaps = figures["model"]["scores"], [], []
    for rival in (BLIND, TUNE):
        gap, (low, high) = paired_interval(scores[PICTURES], scores[rival], 0.95, comparisons=2)
        parts.append(f"{gap:+.3f} against {rival} (95% interval {low:+.3f} to {high:+.3f})")
        gaps.append(gap)
    mean = statistics.fmean(scores[PICTURES])
    return min(gaps) > 0, f"Mean held-out score {mean:.3f}: {' and '.join(parts)}."


def _tuning_gains(figures: dict[str, Any]) -> tuple[bool, str]:
    start, tuned = figures["lander"]["start"], figures["lander"]["tuned"]
    return statistics.median(tuned) >= start + GAIN, f"From {start:.4g} to {_listed(tuned)}."


def _tuning_solves(figures: dict[str, Any]) -> tuple[bool, str]:
    tuned = figures["cartpole"]["tuned"]
    return statistics.median(tuned) >= SOLVED, f"Held-out returns {_listed(tuned)}."


PAPER = Paper(
    authors="Hu, Tong, Yuan, Liu, Lu and Zhang, ICLR 2026",
    link="https://arxiv.org/abs/2508.05433",
    experiment=_experiment,
    claims=[
        Claim(
            "A model that sees pictures of a program's behaviour finds better programs.",
            "LunarLander test score 0.819, against 0.776 without pictures and 0.846 for PPO.",
            "At equal episodes, a mean held-out score above that without pictures, and tune's.",
            _pictures_win,
        ),
        Claim(
            "Our baseline, not the paper's: tuning constants improves the lander's start program.",
            "Its search takes the start program from 0.653 to 0.819, on other test seeds.",
            f"The median held-out score gains {GAIN:.2f}.",
            _tuning_gains,
        ),
        Claim(
            "Our baseline, not the paper's: tuning constants solves CartPole from zeros.",
            "Not in the paper.",
            f"The median held-out return is at least {SOLVED}.",
            _tuning_solves,
        ),
    ],
)
