"""The ``compare`` function, which checks its options, opens the journal and runs all stages."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from thalweg._checks import check_choice, check_integer, check_number
from thalweg._io import claim_folder
from thalweg.compare._ledger import JOURNAL, Ledger
from thalweg.compare._protocol import Protocol
from thalweg.compare._result import Comparison
from thalweg.compare._runs import Arm
from thalweg.compare._space import check_space, describe_space
from thalweg.errors import InputError


def compare(
    arms: Mapping[str, Arm],
    *,
    baseline: str,
    direction: str,
    trials: int = 8,
    seeds: int = 5,
    level: float = 0.95,
    run_dir: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    retry_failed: bool = False,
    on_run: Callable[[dict[str, Any]], None] | None = None,
) -> Comparison:
    """Tune every arm with the same budget, rerun the best settings on fresh seeds, and compare.

    Each arm with a search space gets ``trials`` runs on one tuning seed, and the settings with the
    best ``validation`` score are kept. Those then run on ``seeds`` other seeds, the same for all
    arms. An arm is better or worse than the baseline if the t interval of their paired ``test``
    differences excludes 0. The intervals are widened for the number of arms, so that the chance of
    any false verdict is about ``1 - level``. They cover the variation between seeds, and the
    sampling noise of the test set if the runs return ``per_example`` scores. If a difference varies
    with neither, there is no verdict.

    Args:
        arms: The methods by name.
        baseline: The name of the arm that the others are compared with.
        direction: ``"min"`` if lower values are better, and ``"max"`` if higher ones are.
        trials: The number of tuning runs per arm: scrambled Sobol points, or the whole grid if it
            is no larger.
        seeds: The number of measuring runs per arm; at least 2.
        level: The confidence level of all intervals together.
        run_dir: A folder in which each finished run is saved. Calling again reuses those runs, also
            with more trials, seeds or arms. A change to the code of ``run`` is not detected.
        executor: Where the runs execute, such as a process pool or Dask's
            ``client.get_executor()``. It is not shut down.
        seed: The seed from which the Sobol points and all other seeds are drawn.
        retry_failed: Whether to repeat the runs that ``run_dir`` records as failed.
        on_run: Called after each new run with its ``arm``, its ``stage`` (``"tune"`` or
            ``"measure"``), the ``run`` and how many are ``left`` at most.

    Raises:
        ValueError: If an option is out of range, or ``run_dir`` is in use, is damaged, or holds
            another direction or another space for an arm.
        RuntimeError: If the baseline fails, or the executor does.

    Example:
        >>> import random
        >>> def noisy(floor):
        ...     def run(settings, seed):
        ...         noise = random.Random(seed).random() / floor
        ...         loss = floor + (settings["lr"] - 0.2) ** 2 + noise
        ...         return {"validation": loss, "test": loss * 1.01}
        ...     return Arm(run, {"lr": [0.1, 0.2, 0.4]})
        >>> result = compare({"old": noisy(4), "new": noisy(2)}, baseline="old", direction="min")
        >>> result["new"].settings, result["new"].verdict
        ({'lr': 0.2}, 'better')
    """
    named = isinstance(arms, Mapping) and all(isinstance(name, str) for name in arms)
    if not named or not arms or not all(isinstance(arm, Arm) for arm in arms.values()):
        raise InputError(f"arms must map one or more names to Arm objects, got {arms!r}.")
    check_choice("baseline", baseline, list(arms))
    check_choice("direction", direction, ("min", "max"))
    check_integer("trials", trials, least=1)
    check_integer("seeds", seeds, least=2)
    check_integer("seed", seed, least=0)
    check_number("level", level, positive=True)
    if level >= 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, got {level!r}.")
    if executor is not None and not isinstance(executor, Executor):
        raise InputError(
            f"executor must be a concurrent.futures.Executor, got {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    protocol = Protocol(
        arms=dict(arms), baseline=baseline, direction=direction,
        trials=int(trials), seeds=int(seeds), level=float(level), seed=int(seed),
    )  # fmt: skip
    if run_dir is None:
        return protocol.conduct(Ledger(None, direction), executor, on_run)
    spaces = {name: describe_space(check_space(arm.space), name) for name, arm in arms.items()}
    folder = Path(run_dir).expanduser()
    with claim_folder(folder, folder / JOURNAL):
        ledger = Ledger(folder, direction, retry_failed=retry_failed)
        ledger.pin_spaces(spaces)
        return protocol.conduct(ledger, executor, on_run)
