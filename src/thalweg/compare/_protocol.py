"""The three stages of a comparison: tune, measure, judge."""

import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from thalweg.compare._arm_result import ArmResult
from thalweg.compare._ledger import Ledger, Task
from thalweg.compare._result import Comparison
from thalweg.compare._runs import Arm, Run
from thalweg.compare._space import at_edge, check_space, trial_settings
from thalweg.compare._statistics import draw_seeds, paired_interval, verdict_of
from thalweg.errors import TrainingError

OnRun = Callable[[dict[str, Any]], None]


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """A comparison with validated options; :func:`thalweg.compare.compare` describes each."""

    arms: Mapping[str, Arm]
    baseline: str
    direction: str
    trials: int
    seeds: int
    level: float
    seed: int

    def runs_left(self, ledger: Ledger) -> int:
        """Return how many runs are still to do, at most."""
        tuning, winners, undecided = self._tuning(), {}, 0
        for name in self.arms:
            runs = [ledger.find(task) for task in tuning if task.arm == name]
            if None in runs:
                undecided += 1
            else:
                winners[name] = self._winner(list(filter(None, runs)))
        known = [*tuning, *self._measuring(winners)]
        return sum(ledger.find(task) is None for task in known) + undecided * self.seeds

    def conduct(
        self, ledger: Ledger, executor: Executor | None, on_run: OnRun | None
    ) -> Comparison:
        """Do the runs that the ledger lacks, and return the verdicts."""

        def stage(name: str, tasks: list[Task]) -> dict[str, list[Run]]:
            left = self.runs_left(ledger) if on_run else 0

            def finished(task: Task, run: Run) -> None:
                nonlocal left
                left -= 1
                if on_run is not None:
                    on_run({"arm": task.arm, "stage": name, "run": run, "left": left})

            return {arm: [] for arm in self.arms} | ledger.complete(tasks, executor, finished)

        trials = stage("tune", self._tuning())
        winners = {name: self._winner(runs) for name, runs in trials.items()}
        if winners[self.baseline] is None:
            self._check_baseline(trials[self.baseline], ledger)
        runs = stage("measure", self._measuring(winners))
        self._check_baseline(runs[self.baseline], ledger)
        results = {
            name: self._judge(name, winners[name], trials[name], runs[name], runs[self.baseline])
            for name in self.arms
        }
        return Comparison(results, self.baseline, self.direction, self.level)

    def _tuning(self) -> list[Task]:
        (seed,), rows = draw_seeds(self.seed, 1), []
        for name, arm in self.arms.items():
            if space := check_space(arm.space):
                points = trial_settings(space, self.trials, self.seed)
                rows.append([Task(name, arm.run, settings, seed) for settings in points])
        # The arms take turns, so that drift in the machine hits them all.
        return [task for turn in itertools.zip_longest(*rows) for task in turn if task]

    def _winner(self, trials: list[Run]) -> dict[str, Any] | None:
        """Return the first of the best settings; None if every trial failed."""
        sound = [run for run in trials if run.error is None]
        if not sound:
            return None if trials else {}
        best = max if self.direction == "max" else min
        return best(sound, key=lambda run: run.values["validation"]).settings

    def _measuring(self, winners: dict[str, dict[str, Any] | None]) -> list[Task]:
        return [
            Task(name, self.arms[name].run, settings, seed)
            for seed in draw_seeds(self.seed, 1 + self.seeds)[1:]
            for name, settings in winners.items()
            if settings is not None
        ]

    def _check_baseline(self, runs: list[Run], ledger: Ledger) -> None:
        if errors := [run.error for run in runs if run.error is not None]:
            kept = (
                " (Failed runs stay in the journal; retry_failed, or --retry-failed, repeats them.)"
                if ledger.journal is not None
                else ""
            )
            raise TrainingError(
                f"The baseline {self.baseline!r} failed, so nothing can be compared with it: "
                f"{errors[0]}{kept}"
            )

    def _judge(
        self,
        name: str,
        winner: dict[str, Any] | None,
        trials: list[Run],
        runs: list[Run],
        reference: list[Run],
    ) -> ArmResult:
        edges = at_edge(winner or {}, [run.settings for run in trials])
        if winner is None or any(run.error is not None for run in runs):
            return ArmResult(winner, [], None, None, "failed", edges, trials, runs)
        scores, theirs = ([run.values["test"] for run in side] for side in (runs, reference))
        lengths = {len(run.per_example) for run in runs + reference}
        examples, gaps = lengths.pop() if len(lengths) == 1 else 0, None
        if examples:
            gaps = np.subtract([r.per_example for r in runs], [r.per_example for r in reference])
        difference, interval = paired_interval(
            scores, theirs, self.level, comparisons=max(1, len(self.arms) - 1), per_example=gaps
        )
        if name == self.baseline:
            interval = (0.0, 0.0)
        verdict = "baseline" if name == self.baseline else verdict_of(interval, self.direction)
        return ArmResult(
            winner, scores, difference, interval, verdict, edges, trials, runs, examples
        )
