"""The finished runs of a comparison, and getting more of them."""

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
    """A run that is wanted."""

    arm: str
    train: Train
    settings: dict[str, Any]
    seed: int


class Ledger:
    """Runs by arm, settings and seed. With a folder, which the caller holds, they are journalled.

    Whether a run tunes or measures is no part of its identity, so more trials or seeds reuse all
    that was done, and a new winner is measured afresh.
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
        """Refuse any arm's space that is not the journalled one, and journal those of new arms."""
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
        outcomes = _in_turn(missing) if executor is None else _in_workers(missing, executor)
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


def _in_turn(tasks: list[Task]) -> Iterator[tuple[Task, dict[str, Any]]]:
    for task in tasks:
        yield task, attempt(task.train, task.settings, task.seed)


def _in_workers(
    tasks: list[Task], executor: futures.Executor
) -> Iterator[tuple[Task, dict[str, Any]]]:
    """Yield outcomes as they come. A fault of the executor is no verdict on an arm, and raises."""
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
