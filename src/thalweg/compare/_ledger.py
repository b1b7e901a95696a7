"""The record of a comparison's finished runs, and the execution of the missing ones."""

import concurrent.futures as futures
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thalweg._io import Journal
from thalweg.compare._runs import Run, Train, attempt
from thalweg.compare._space import describe, key
from thalweg.errors import InputError, TrainingError

VERSION = 2
JOURNAL = "journal.jsonl"


@dataclass(frozen=True)
class Task:
    """One run to do: an arm with its settings and seed."""

    arm: str
    train: Train
    settings: dict[str, Any]
    seed: int


class Ledger:
    """Finished runs by arm, settings and seed, journalled in a folder that the caller has locked.

    With no folder they are kept in memory only. A run's key does not include its stage, so a call
    with more trials or seeds reuses every finished run, and new best settings are measured afresh.
    """

    def __init__(self, folder: Path | None, direction: str, *, retry_failed: bool = False) -> None:
        self._outcomes: dict[tuple[str, str, int], dict[str, Any]] = {}
        self._spaces: dict[str, Any] = {}
        self.journal = None
        if folder is not None:
            self.journal = Journal(folder / JOURNAL, {"version": VERSION, "direction": direction})
            self._replay(self.journal, direction)
        if retry_failed:
            self._outcomes = {k: v for k, v in self._outcomes.items() if "error" not in v}

    def _replay(self, journal: Journal, direction: str) -> None:
        if (was := journal.header.get("direction")) != direction:
            raise InputError(
                f"{journal.path}: holds a comparison with direction {was!r}, not {direction!r}. "
                "Repeat it, or give another run_dir."
            )
        for line, entry in journal.entries.items():
            try:
                arm = entry.pop("arm")
                if "space" in entry:
                    self._spaces[arm] = dict(entry["space"])
                    continue
                identity = (arm, key(entry.pop("settings")), entry.pop("seed"))
                entry["curve"] = [(float(x), float(y)) for x, y in entry.get("curve", [])]
                entry["per_example"] = [float(one) for one in entry.get("per_example", [])]
                if (run := Run({}, 0, **entry)).error is None:
                    float(run.values["validation"] + run.values["test"])
                self._outcomes[identity] = entry
            except (KeyError, TypeError, ValueError):
                raise journal.damaged(line) from None

    def pin_spaces(self, spaces: dict[str, dict[str, Any]]) -> None:
        """Raise if an arm's search space differs from the journal's; record those of new arms."""
        if self.journal is None:
            return
        for arm, space in spaces.items():
            was = self._spaces.get(arm, space)
            for name in sorted(was.keys() | space.keys()):
                if key(was.get(name)) != key(space.get(name)):
                    raise InputError(
                        f"{self.journal.path}: arm {arm!r} had another space for {name!r}: "
                        f"{json.dumps(was.get(name))}. Restore it, or give another run_dir."
                    )
        for arm, space in spaces.items():
            if arm not in self._spaces:
                self.journal.append({"arm": arm, "space": space})

    def find(self, task: Task) -> Run | None:
        """Return a task's run, if it is finished."""
        outcome = self._outcomes.get((task.arm, key(task.settings), task.seed))
        return None if outcome is None else Run(dict(task.settings), task.seed, **outcome)

    def complete(
        self,
        tasks: Sequence[Task],
        executor: futures.Executor | None,
        finished: Callable[[Task, Run], None],
    ) -> dict[str, list[Run]]:
        """Do the tasks that are not yet done, in order, and return all of their runs by arm."""
        missing = [task for task in tasks if self.find(task) is None]
        outcomes = (
            _run_serially(missing) if executor is None else _run_on_executor(missing, executor)
        )
        for task, outcome in outcomes:
            if self.journal is not None:
                given = {"arm": task.arm, "settings": describe(task.settings), "seed": task.seed}
                self.journal.append(given | outcome)
            self._outcomes[task.arm, key(task.settings), task.seed] = outcome
            finished(task, Run(dict(task.settings), task.seed, **outcome))
        runs: dict[str, list[Run]] = {}
        for task in tasks:
            runs.setdefault(task.arm, []).extend(filter(None, [self.find(task)]))
        return runs


def _run_serially(tasks: list[Task]) -> Iterator[tuple[Task, dict[str, Any]]]:
    for task in tasks:
        yield task, attempt(task.train, task.settings, task.seed)


def _run_on_executor(
    tasks: list[Task], executor: futures.Executor
) -> Iterator[tuple[Task, dict[str, Any]]]:
    """Yield outcomes as they finish. An executor error raises, and is not held against the arm."""
    pending: dict[futures.Future[dict[str, Any]], Task] = {}
    faults: list[tuple[Task, Exception]] = []
    try:
        for task in tasks:
            # A partial, so that Dask does not look for tasks of its own in the settings.
            work = functools.partial(attempt, task.train, task.settings, task.seed)
            try:
                pending[executor.submit(work)] = task
            except Exception as error:
                faults.append((task, error))
                break
        while pending:
            done = futures.wait(pending, return_when=futures.FIRST_COMPLETED).done
            for future in [future for future in pending if future in done]:
                task = pending.pop(future)
                try:
                    outcome = future.result()
                except Exception as error:
                    faults.append((task, error))
                else:
                    yield task, outcome
            if faults:
                # Those that have begun are awaited, so that their work is kept.
                pending = {future: task for future, task in pending.items() if not future.cancel()}
    finally:
        for future in pending:
            future.cancel()
    if faults:
        task, fault = faults[0]
        raise TrainingError(
            f"The executor could not run arm {task.arm!r} ({type(fault).__name__}: {fault}). "
            "Workers must stay alive, and a process pool needs run at the top level of a module."
        ) from fault
