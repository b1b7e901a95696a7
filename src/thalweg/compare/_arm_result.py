"""The result of one arm (one method) of a comparison."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from thalweg.compare._runs import Run


@dataclass(frozen=True)
class ArmResult:
    """The result of one arm (one method) of a comparison.

    Attributes:
        settings: The best hyperparameters that tuning found. Empty if the arm was not tuned, and
            None if every trial failed.
        scores: The ``test`` score on each measuring seed. Empty if the arm failed.
        difference: The mean of its scores minus the baseline's. None if it failed.
        interval: The confidence interval of that difference. None if the arm failed, and unbounded
            if the difference was the same on every seed and example.
        verdict: "better", "worse", "no difference shown", "baseline" or "failed".
        at_edge: The settings whose best value is the smallest or largest of three or more numbers
            tried.
        trials: Its tuning runs.
        runs: Its measuring runs.
        examples: The number of test examples whose sampling noise the interval covers; 0 if it
            covers only the variation between seeds.
    """

    settings: dict[str, Any] | None
    scores: list[float]
    difference: float | None
    interval: tuple[float, float] | None
    verdict: str
    at_edge: list[str]
    trials: list[Run] = field(repr=False)
    runs: list[Run] = field(repr=False)
    examples: int = 0

    @property
    def failures(self) -> list[Run]:
        """The runs of both stages that failed, each with its ``error``."""
        return [run for run in self.trials + self.runs if run.error is not None]

    @property
    def seconds(self) -> float:
        """The time of all its runs, tuning included."""
        return sum(run.seconds for run in self.trials + self.runs)

    @property
    def means(self) -> dict[str, float]:
        """The mean of each value that every measuring run returned. Empty if the arm failed."""
        if self.verdict == "failed":
            return {}
        columns = {name: [r.values.get(name) for r in self.runs] for name in self.runs[0].values}
        whole = {name: [v for v in column if v is not None] for name, column in columns.items()}
        return {name: statistics.mean(v) for name, v in whole.items() if len(v) == len(self.runs)}
