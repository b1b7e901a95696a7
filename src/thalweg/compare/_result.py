"""What a comparison found."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thalweg.compare._arm_result import ArmResult
from thalweg.compare._space import describe
from thalweg.compare._view import View

VERSION = 1


@dataclass(frozen=True)
class Comparison(Mapping[str, ArmResult]):
    """Each arm's result by name. ``str()`` gives a table for the terminal.

    Attributes:
        arms: The results, in the order in which the arms were given.
        baseline: The name of the arm that the others were compared with.
        direction: ``"min"`` or ``"max"``.
        level: The confidence level of all intervals together.
    """

    arms: dict[str, ArmResult]
    baseline: str
    direction: str
    level: float

    def __getitem__(self, name: str) -> ArmResult:
        return self.arms[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arms)

    def __len__(self) -> int:
        return len(self.arms)

    def __str__(self) -> str:
        return self._view().text()

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the per-example scores, as a JSON-serialisable dict."""
        arms = {}
        for name, arm in self.items():
            own = {f.name: getattr(arm, f.name) for f in dataclasses.fields(arm)}
            own |= {"means": arm.means, "seconds": arm.seconds}
            for stage in ("trials", "runs", "failures"):
                own[stage] = [
                    {key: value for key, value in vars(run).items() if key != "per_example"}
                    for run in getattr(arm, stage)
                ]
            if arm.interval and math.isinf(arm.interval[0]):
                own["interval"] = [None, None]
            arms[name] = describe(own)
        terms = {"baseline": self.baseline, "direction": self.direction, "level": self.level}
        return {"version": VERSION} | terms | {"arms": arms}

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that opens offline: the verdicts, intervals, curves and trials."""
        self._view().write(Path(path).expanduser())

    def _view(self) -> View:
        return View(self)
