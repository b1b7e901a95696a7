"""The job behind ``thalweg evolve``."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from thalweg._checks import check_integer, import_extra
from thalweg.errors import InputError
from thalweg.policy._evaluate import check_start
from thalweg.policy._files import RESULTS
from thalweg.policy._folder import RunFolder, check_apart
from thalweg.policy._page import UNGUARDED, ends
from thalweg.policy._providers import worded_errors
from thalweg.policy._results import finish, write_policy
from thalweg.policy._sandbox import Limits, check_limits
from thalweg.policy._search import Search
from thalweg.policy._setup import make_proposer, make_task, read_start, refuse_unused
from thalweg.policy._source import digest
from thalweg.policy._task import LOG, Task
from thalweg.policy._template import template
from thalweg.policy._tune import NOT_THE_PAPER, check_budget, obstacle
from thalweg.policy._tuning_run import tune_in

_EPISODES, _PROPOSALS = 2000, 200
_BLIND = ("e1", "e2", "m1", "m2")
Progress = Callable[[dict[str, Any]], None]


def evolve(
    env: str,
    *,
    out: str | os.PathLike[str],
    provider: str | None = None,
    model: str | None = None,
    price: Sequence[float] | None = None,
    max_spend: float | None = None,
    base_url: str | None = None,
    start: str | os.PathLike[str] | None = None,
    proposals: int | None = None,
    population: int = 16,
    concurrency: int = 4,
    pictures: bool = True,
    max_tokens: int | None = None,
    reasoning_effort: str | None = None,
    image_tokens: int = 40000,
    episodes: int | None = None,
    target: float | None = None,
    description: str | None = None,
    plain: bool = False,
    max_steps: int | None = None,
    train_seeds: int | None = None,
    test_seeds: int | None = None,
    limits: Limits | None = None,
    seed: int = 0,
    encoding: str | None = None,
    force: bool = False,
    on_step: Progress | None = None,
) -> dict[str, Any]:
    """Search for a control program, and write it to a folder with a report and an animation.

    With a provider this runs :class:`Search`. Without one it runs :func:`tune`, which is not the
    paper's method. The same call again resumes. The options are those of ``thalweg evolve``.

    Args:
        env: A Gymnasium id. ``LunarLander-v3`` and ``CarRacing-v3`` are the paper's tasks.
        out: The run folder.
        provider: ``"openai"`` or ``"anthropic"``. Its key comes from the SDK's usual variable.
        model: The model's name.
        price: The price of a million input tokens and of a million output tokens.
        max_spend: The cap on the total cost of all runs in the folder. Any price above zero needs
            one.
        base_url: The URL of another server that implements the provider's API.
        start: A file with the program to start from. By default it is the task's own. If the task
            has none, ``tune`` starts from the linear :func:`template`.
        proposals: The total number of model replies in the folder; 200 by default.
        population: The number of programs that survive, which is also the size of a generation.
        concurrency: The maximum number of concurrent model calls.
        pictures: Whether to show the model a picture of a parent's worst episode.
        max_tokens: The longest reply, reasoning included. By default 25,000, or less if the model
            cannot write that many.
        reasoning_effort: How much a reasoning model thinks, such as ``"low"``.
        image_tokens: An upper bound on the tokens that one picture is billed as.
        episodes: For ``tune``, the total number of episodes in the folder; 2,000 by default.
        target: For ``tune``, the training score at which to stop.
        description: What the model is told of the task.
        plain: Treat one of the paper's ids like any other environment, scored by mean return.
        max_steps: The number of steps after which an episode is truncated.
        train_seeds: The number of training seeds, from 0.
        test_seeds: The number of test seeds, from 10,000.
        limits: The resource limits of each evaluation; by default ``Limits()``, in the sandbox.
        seed: The random seed of the search.
        encoding: The text encoding of ``start``.
        force: Delete an earlier run in ``out``, with its record of what was spent.
        on_step: Called with the fraction ``done``, the ``count`` and ``total`` of proposals or
            episodes, their ``unit``, the ``best`` training score, ``spent`` and ``max_spend``.

    Returns:
        The content of ``result.json``.

    Raises:
        ValueError: If an option, the start or the folder cannot be used, or the sandbox cannot
            start. All of that is checked before any call.
        RuntimeError: If the provider refuses a call, or keeps failing.
    """
    limits = check_limits(limits)
    paid: dict[str, Any] = {"model": model, "price": price, "max_spend": max_spend}
    paid |= {"base_url": base_url, "reasoning_effort": reasoning_effort}
    if provider is None:
        refuse_unused("needs --provider", **paid, proposals=proposals, description=description)
        total = _EPISODES if episodes is None else episodes
        check_budget(total, seed, target)
    else:
        refuse_unused("is for a run without --provider", episodes=episodes, target=target)
        total = _PROPOSALS if proposals is None else proposals
        check_integer("proposals", total, least=0)
        proposer = make_proposer(provider, **paid, max_tokens=max_tokens, image_tokens=image_tokens)
    task = make_task(
        env, plain=plain, description=description, max_steps=max_steps,
        train_seeds=train_seeds, test_seeds=test_seeds,
    )  # fmt: skip
    check_start(limits)
    if limits.isolation == "process":
        LOG.warning(UNGUARDED)
    code, source = task.start, None if start is None else Path(start).expanduser()
    if source is not None:
        check_apart(out, source)
        code = read_start(source, encoding, task, limits)
    report = on_step or (lambda step: None)
    if provider is None:
        code = code or template(task)
        folder = _tuning_folder(task, code, out, total, seed, force)
        with _held(folder, source):
            return _tune(folder, code, limits, total, seed, target, report)
    options: dict[str, Any] = {"initial": [code] if code else [], "population": population}
    options |= {"max_spend": max_spend, "concurrency": concurrency, "limits": limits, "seed": seed}
    options |= {} if pictures else {"operators": _BLIND}
    search = Search(task, proposer, run_dir=out, force=force, **options)
    with _held(search._folder, source), worded_errors(proposer):
        return _search(search, total, max_spend, limits, report)


@contextlib.contextmanager
def _held(folder: RunFolder, source: Path | None) -> Iterator[None]:
    """Lock the folder for the whole job, and check that no result would replace a user's file."""
    if source is not None:
        folder.keep_as_private_as(source)
    with folder.held():
        folder.check_free(RESULTS)
        yield


def _tuning_folder(
    task: Task, code: str, out: str | os.PathLike[str], episodes: int, seed: int, force: bool
) -> RunFolder:
    if cause := obstacle(code, task, episodes):
        raise InputError(cause)
    import_extra("cma", extra="policy", purpose="Tuning a policy")
    LOG.warning(NOT_THE_PAPER)
    folder = RunFolder(out, task, {"method": "tune", "seed": seed, "initial": [digest(code)]})
    if force:
        folder.clear()
    return folder


def _tune(
    folder: RunFolder,
    code: str,
    limits: Limits,
    episodes: int,
    seed: int,
    target: float | None,
    report: Progress,
) -> dict[str, Any]:
    rounds = tune_in(folder, code, limits, episodes, seed, target)
    with contextlib.closing(rounds):
        advance = _progress_reporter(folder, report, unit="episodes", total=episodes)
        for used in rounds:
            best = advance(used)
        advance(used, done=1.0)
        reason = "target" if target is not None and best is not None and best >= target else None
        return finish(folder, limits, {"stop_reason": reason or "episodes", "episodes": used})


def _search(
    search: Search, proposals: int, cap: float | None, limits: Limits, report: Progress
) -> dict[str, Any]:
    folder, history = search._folder, search._folder.history
    advance = _progress_reporter(folder, report, unit="proposals", total=proposals, max_spend=cap)

    def step(_: object = None, **last: float) -> int:
        count = sum(one.operator != "initial" for one in history.candidates.values())
        advance(count, spent=search.spent, **last)
        return count

    step()
    search.run(proposals, on_candidate=step, report=False)
    effort: dict[str, Any] = {"stop_reason": search.stop_reason, "proposals": step(done=1.0)}
    effort |= {"spent": search.spent, "unbilled": float(sum(history.unbilled.values()))}
    return finish(folder, limits, effort | {"max_spend": cap})


def _progress_reporter(
    folder: RunFolder, report: Progress, **fixed: Any
) -> Callable[..., float | None]:
    """Return the function that reports progress, and keeps ``policy.py`` the best so far."""
    written = ends(folder)[1]

    def advance(count: int, **now: float) -> float | None:
        nonlocal written
        if (best := ends(folder)[1]) is not None and best != written:
            write_policy(folder, written := best)
        step: dict[str, Any] = {"count": count, "best": best.score if best else None}
        step |= {"spent": 0.0, "max_spend": None} | fixed | now
        of_the_cap = step["spent"] / step["max_spend"] if step["max_spend"] else 0
        report({"done": min(0.99, max(count / max(1, step["total"]), of_the_cap))} | step)
        return step["best"]

    return advance
