"""From the command's options to a task, a program to start from, and a proposer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from thalweg._checks import check_integer
from thalweg._io import Source
from thalweg.errors import InputError
from thalweg.policy import _car, _lander
from thalweg.policy._evaluate import evaluate
from thalweg.policy._export import bare
from thalweg.policy._providers import connect
from thalweg.policy._sandbox import Limits
from thalweg.policy._task import LOG, Task, gymnasium

_READY = {_lander.NAME: _lander.lunar_lander, _car.NAME: _car.car_racing}
_STEPS_WITHOUT_LIMIT, _FIRST_TEST_SEED = 1000, 10000


def flag(name: str) -> str:
    """Return an option as the command spells it."""
    return "--" + name.replace("_", "-")


def refuse_unused(reason: str, **options: object) -> None:
    """Raise ``InputError`` for an option that was given and would have no effect."""
    if given := [flag(name) for name, value in options.items() if value is not None]:
        raise InputError(f"{given[0]} {reason}.")


def make_task(
    env: str,
    *,
    plain: bool,
    description: str | None,
    max_steps: int | None,
    train_seeds: int | None,
    test_seeds: int | None,
) -> Task:
    """Return the paper's task for one of its ids, and else one that is scored by mean return."""
    if not isinstance(env, str):
        raise InputError(
            f"env must be a Gymnasium id, got {env!r}. For a Task, use Search or tune."
        )
    seeds: dict[str, Any] = {}
    for name, count in (("train_seeds", train_seeds), ("test_seeds", test_seeds)):
        if count is not None:
            check_integer(flag(name), count, least=1)
    # If either count is given, both seed sets are replaced, since the paper's could overlap them.
    if train_seeds is not None or test_seeds is not None:
        usual = _READY[env]() if env in _READY and not plain else Task(env)
        seeds["train_seeds"] = range(train_seeds or len(usual.train_seeds))
        last = _FIRST_TEST_SEED + (test_seeds or len(usual.test_seeds))
        seeds["test_seeds"] = range(_FIRST_TEST_SEED, last)
    if env in _READY and not plain:
        reason = f"does not apply to the paper's {env}. Pass --plain for the bare environment"
        refuse_unused(reason, max_steps=max_steps)
        task = _READY[env](**seeds)
        task.description = description or task.description
        LOG.info("%s has the paper's rules and score. --plain gives the bare environment.", env)
        return task
    task = Task(env, description=description or "", max_steps=max_steps, **seeds)
    if max_steps is None and gymnasium().spec(task.name).max_episode_steps is None:
        LOG.info("%s has no limit on steps, so --max-steps is %s.", env, _STEPS_WITHOUT_LIMIT)
        return Task(env, description=task.description, max_steps=_STEPS_WITHOUT_LIMIT, **seeds)
    return task


def read_start(path: Path, encoding: str | None, task: Task, limits: Limits) -> str:
    """Return the program in a file, once it has played an episode."""
    code = bare("".join(Source(path, encoding, LOG.warning).blocks()))
    trial = evaluate(code, task, seeds=task.train_seeds[:1], limits=limits)
    if trial.score is None:
        raise InputError(f"{path}: the program fails ({trial.status}): {trial.error}.")
    return code


def make_proposer(
    provider: str,
    *,
    model: str | None,
    price: Sequence[float] | None,
    max_spend: float | None,
    base_url: str | None,
    **options: Any,
) -> Any:
    """Return the proposer. One that costs money must have a cap."""
    if model is None or price is None:
        raise InputError(
            "--provider needs --model NAME, and --price IN OUT: the cost of a million input and "
            "output tokens."
        )
    if any(price) and max_spend is None:
        raise InputError("A paid provider needs a cap. Pass --max-spend, such as --max-spend 5.")
    return connect(provider, model, base_url, price=price, **options)
