"""``thalweg evolve``."""

import contextlib
import sys
from collections import deque
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from thalweg.cli import _options as shared
from thalweg.cli._options import option
from thalweg.cli._progress import progress_display
from thalweg.cli._terminal import print_fields, print_json, running

_NOT_PASSED_ON = ("as_json", "seconds", "memory_mb", "isolation")
_METHODS = {"search": "search with a model (MLES)", "tune": "tune (CMA-ES; not the paper's method)"}
_STOPS = {
    "spend": "stopped by the cap",
    "target": "stopped at the target",
    "no_code": "stopped by replies without a program",
}


def command(
    env: Annotated[
        str, Argument(help="A Gymnasium id, or module:Name-v0 for your own environment.")
    ],
    *,
    out: Annotated[str, option("The run folder.", "DIR")],
    provider: Annotated[
        str | None,
        option("The LLM provider: openai or anthropic. [default: none; tune with CMA-ES]", "NAME"),
    ] = None,
    model: Annotated[str | None, option("The provider's model.", "NAME")] = None,
    price: Annotated[
        tuple[float, float] | None,
        option(
            "The price in USD of a million input tokens and of a million output tokens.", "IN OUT"
        ),
    ] = None,
    max_spend: Annotated[
        float | None, option("The most that the run in this folder may spend in total.", "USD")
    ] = None,
    base_url: Annotated[
        str | None, option("The URL of another server with the provider's API.", "URL")
    ] = None,
    start: Annotated[
        str | None, option("The program to start from, which defines act(obs, memory).", "FILE")
    ] = None,
    description: Annotated[
        str | None, option("The task description for the model. [default: ENV's docstring]", "TEXT")
    ] = None,
    proposals: Annotated[
        int | None, option("The total number of programs to ask the model for. [default: 200]", "N")
    ] = None,
    population: Annotated[
        int,
        option("How many programs survive each generation, and how many are proposed in it.", "N"),
    ] = 16,
    concurrency: Annotated[int, option("The number of concurrent API calls.", "N")] = 4,
    pictures: Annotated[
        bool, option("Show the model a picture of the parent program's worst episode.")
    ] = True,
    max_tokens: Annotated[
        int | None,
        option("The most tokens in a reply, including reasoning. [default: up to 25000]", "N"),
    ] = None,
    reasoning_effort: Annotated[
        str | None, option("low, medium, high and so on. [default: the model's]", "LEVEL")
    ] = None,
    image_tokens: Annotated[
        int, option("The most tokens that one picture is assumed to cost.", "N")
    ] = 40000,
    episodes: Annotated[
        int | None,
        option("Without --provider: the number of episodes to tune for. [default: 2000]", "N"),
    ] = None,
    target: Annotated[
        float | None, option("Without --provider: stop at this training score.", "SCORE")
    ] = None,
    plain: Annotated[
        bool, Option("--plain", help="Run LunarLander or CarRacing without the paper's rules.")
    ] = False,
    max_steps: Annotated[
        int | None, option("The most steps in an episode. [default: ENV's]", "N")
    ] = None,
    train_seeds: Annotated[
        int | None,
        option("The number of training episodes, which select the programs. [default: 32]", "N"),
    ] = None,
    test_seeds: Annotated[
        int | None, option("The number of held-out test episodes. [default: 100]", "N")
    ] = None,
    seconds: Annotated[
        float, option("The time limit for a program's own code in one evaluation.", "S")
    ] = 30.0,
    memory_mb: Annotated[int, option("The limit on a program's address space.", "MB")] = 1024,
    isolation: Annotated[
        str,
        option(
            "How programs are isolated: sandbox, or process, which guards against accidents only.",
            "NAME",
        ),
    ] = "sandbox",
    seed: Annotated[int, option("The random seed of the search.", "N")] = 0,
    encoding: Annotated[
        str | None, option("The text encoding of --start, such as cp1251.", "NAME")
    ] = None,
    as_json: shared.AsJson = False,
    force: shared.Force = False,
) -> None:
    """Find a short Python program that controls a Gymnasium environment.

    With --provider, a language model writes and revises programs from pictures of their worst
    episodes (MLES). The programs run in a sandbox, and no API call is made that could exceed
    --max-spend. The API key comes from OPENAI_API_KEY or ANTHROPIC_API_KEY. Without a provider,
    CMA-ES tunes the constants of one program, which is not the paper's method. Repeat the command
    to resume.

    ENV is a Gymnasium id, or module:Name-v0 for one of your own. LunarLander-v3 and CarRacing-v3
    have the paper's rules, scores and pictures.

    \b
    Examples:
      thalweg evolve CartPole-v1 --out cartpole --target 500
      thalweg evolve LunarLander-v3 --out lander --provider openai \\
        --model gpt-4o-mini --price 0.15 0.60 --max-spend 2
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    options = {name: value for name, value in locals().items() if name not in _NOT_PASSED_ON}
    # Whatever the environment prints goes to stderr, since stdout is for results.
    with running(), progress_display(_describe) as show, contextlib.redirect_stdout(sys.stderr):
        from thalweg.policy import Limits, evolve

        limits = Limits(seconds=seconds, memory_mb=memory_mb, isolation=isolation)
        result = evolve(**options, limits=limits, on_step=show)
    if as_json:
        print_json(result)
    else:
        print_fields(_summary(result, Path(out)))
    if result["best"] is None or result["stop_reason"] == "no_code":
        raise Exit(1)


def _describe(recent: deque[dict[str, Any]]) -> str:
    from thalweg.policy.internal import figure

    step = recent[-1]
    text = f"{step['count']:,} of {step['total']:,} {step['unit']}  best {figure(step['best'])}"
    return text + (f"  spent {_spend(step)}" if step["unit"] == "proposals" else "")


def _spend(figures: dict[str, Any]) -> str:
    cap = "" if figures["max_spend"] is None else f" of ${figures['max_spend']:g}"
    return f"${figures['spent']:.4f}{cap}"


def _summary(result: dict[str, Any], out: Path) -> dict[str, str | None]:
    from thalweg.policy.internal import figure

    def scores(program: dict[str, Any]) -> str:
        test = figure(program["test_score"])
        test = f"fails ({program['test_error']})" if program["test_error"] else test
        return f"test {test}, training {figure(program['train_score'])}"

    unit = "episodes" if result["method"] == "tune" else "proposals"
    effort = [f"{result[unit]:,}", _STOPS.get(result["stop_reason"])]
    fields = {"Method": _METHODS[result["method"]], unit.title(): ", ".join(filter(None, effort))}
    if "spent" in result:
        unbilled = f"; ${result['unbilled']:.4f} is the worst case of calls without a bill"
        fields["Spent"] = _spend(result) + unbilled * bool(result["unbilled"])
    best = scores(result["best"]) if result["best"] else "none: no program is valid"
    if result["best"] and result["best"] == result["start"]:
        best = "no gain over the start, which is kept"
    files = ("policy", "report", "animation")
    return {
        **fields,
        "Start": result["start"] and scores(result["start"]),
        "Best": best,
        **{name.title(): result[name] and str(out / result[name]) for name in files},
    }
