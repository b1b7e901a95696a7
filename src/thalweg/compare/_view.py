"""A comparison in words, tables and plots, for the terminal and for a page."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from thalweg._plaintext import columns, duration, printable
from thalweg._report import (
    Badge,
    Block,
    Grid,
    Intervals,
    Lines,
    Notes,
    Paragraph,
    Section,
    Series,
    write_page,
)
from thalweg.compare._arm_result import ArmResult
from thalweg.compare._runs import Run
from thalweg.compare._space import describe, is_number

_TONES = {"better": "good", "worse": "bad", "failed": "bad", "no difference shown": "open"}
_CURVE_POINTS, _LONGEST_ERROR, _WIDTH = 200, 400, 100


class Outcome(Protocol):
    """The fields of a comparison that a view reads. The comparison prints itself through a view."""

    @property
    def arms(self) -> Mapping[str, ArmResult]: ...
    @property
    def baseline(self) -> str: ...
    @property
    def direction(self) -> str: ...
    @property
    def level(self) -> float: ...
    def to_dict(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class View:
    """Renders a comparison under the given labels. ``extra`` adds columns to its table."""

    comparison: Outcome
    title: str = "Comparison"
    arm: str = "arm"
    score: str = "test"
    curve: tuple[str, str] = ("Curves", "x")
    extra: Mapping[str, Callable[[ArmResult], str]] = field(default_factory=dict)
    notices: Sequence[str] = ()
    conditions: str = ""
    advice: Sequence[Block] = ()

    def text(self) -> str:
        """Return the table, how to read it, and the warnings."""
        table = self.table()
        notes = [self.method(), *(f"Warning: {note}" for note in self.warnings())]
        prose = "\n".join(textwrap.fill(printable(note), _WIDTH) for note in notes)
        return f"{columns([table.header, *table.rows])}\n\n{prose}"

    def write(self, path: Path) -> None:
        """Write the page."""
        opening = [self.table(), Paragraph(self.method()), *self.notes(), *self.advice]
        sections = [Section("", [*opening, *self.plots()]), Section("Tuning", self.tuning())]
        sections.append(Section("Runs", [self.runs()]))
        write_page(path, self.title, self.lead(), [s for s in sections if s.blocks])

    def lead(self) -> str:
        """Return the outcome in a sentence or a few."""
        baseline = self.comparison.baseline
        wording = {"better": f"Better than {baseline}", "worse": f"Worse than {baseline}"}
        wording |= {"no difference shown": f"No difference from {baseline} shown"}
        said = []
        for verdict, words in (wording | {"failed": "Failed"}).items():
            if names := [
                name for name, arm in self.comparison.arms.items() if arm.verdict == verdict
            ]:
                said.append(f"{words}: {', '.join(names)}.")
        return " ".join(said) or f"Only {baseline} was measured."

    def method(self) -> str:
        """Return a description of how the confidence intervals were computed."""
        result, others = self.comparison, len(self.comparison.arms) - 1
        widened = f" widened for {others} comparisons" if others > 1 else ""
        baseline = result.arms[result.baseline]
        covered = f" and {baseline.examples:,} test examples" if baseline.examples else ""
        return (
            f"{'Lower' if result.direction == 'min' else 'Higher'} is better. Differences from "
            f"{result.baseline} are paired over {len(baseline.runs)} seeds{covered}, with "
            f"{100 * result.level:g}% intervals{widened}. {self.conditions}"
        ).strip()

    def table(self) -> Grid:
        """Return a row for each arm."""
        rows, tuned = [], any(arm.settings for arm in self.comparison.arms.values())
        for name, arm in self.comparison.arms.items():
            row: list[str | Badge] = [name, Badge(arm.verdict, _TONES.get(arm.verdict, ""))]
            if arm.interval is None:
                row += [""] * (3 + len(self.extra))
            else:
                ends = "unknown" if _unbounded(arm) else "{:+.3g} to {:+.3g}".format(*arm.interval)
                spread = [f"{arm.difference:+.3g}", ends]
                row += [
                    f"{arm.means['test']:.5g}",
                    *(["", ""] if arm.verdict == "baseline" else spread),
                ]
                row += [cell(arm) for cell in self.extra.values()]
            rows.append([*row, _settings(arm.settings)] if tuned else row)
        header = [self.arm, "verdict", self.score, "difference", "interval", *self.extra]
        return Grid([*header, "settings"] if tuned else header, rows)

    def warnings(self) -> list[str]:
        """Return a sentence for each thing that weakens a verdict."""
        found, baseline = [], self.comparison.baseline
        for name, arm in self.comparison.arms.items():
            if arm.verdict == "failed":
                fatal = next(run for run in arm.runs or arm.trials if run.error is not None)
                found.append(f"{name} failed: {_error(fatal)}")
            elif arm.failures:
                found.append(
                    f"{len(arm.failures)} of {len(arm.trials)} tuning runs of {name} failed, the "
                    f"first with {_settings(arm.failures[0].settings)}: {_error(arm.failures[0])}"
                )
            if arm.at_edge:
                found.append(
                    f"The best {' and '.join(arm.at_edge)} of {name} lies at the edge of what was "
                    "tried, so a wider search may do better."
                )
            if _unbounded(arm):
                found.append(
                    f"{name} differs from {baseline} by the same amount on every seed, so the "
                    "noise cannot be estimated, and there is no verdict. Let the runs depend "
                    "on the seed, or return per_example scores."
                )
            if arm.scores and arm.examples < self.comparison.arms[baseline].examples:
                found.append(
                    f"Not all runs of {name} scored the same examples as {baseline}, so its "
                    "interval covers only the seeds."
                )
        return found + list(self.notices)

    def notes(self) -> list[Block]:
        """Return the warnings as a block, if there are any."""
        return [Notes(found)] if (found := self.warnings()) else []

    def plots(self) -> list[Block]:
        """Return the plots of the intervals and of the curves, for those that exist."""
        plots = list[Block]()
        spans = [
            (name, arm.difference, *arm.interval, _TONES[arm.verdict])
            for name, arm in self.comparison.arms.items()
            if arm.interval and arm.difference is not None and not _unbounded(arm)
            if name != self.comparison.baseline
        ]
        if spans:
            better = "← better" if self.comparison.direction == "min" else "better →"
            title = f"Difference in {self.score} from {self.comparison.baseline}"
            plots.append(Intervals(title, better, spans))
        curves = [
            series
            for group, (name, arm) in enumerate(self.comparison.arms.items())
            if arm.scores
            for series in _curves(name, arm.runs, group)
        ]
        return [*plots, Lines(*self.curve, curves)] if curves else plots

    def tuning(self) -> list[Block]:
        """Return a plot of validation over each numeric setting that was searched."""
        plots: dict[str, list[Series]] = {}
        for group, (name, arm) in enumerate(self.comparison.arms.items()):
            sound = [run for run in arm.trials if run.error is None]
            for setting in arm.settings or {}:
                pairs = [(run.settings[setting], run.values["validation"]) for run in sound]
                points = sorted(p for p in pairs if is_number(p[0]) and np.isfinite(float(p[0])))
                if len({x for x, _ in points}) > 1:
                    # A line only where nothing else changed from one point to the next.
                    style = "joined" if len(arm.settings or {}) == 1 else "scatter"
                    x, y = zip(*points, strict=True)
                    plots.setdefault(setting, []).append(Series(name, x, y, style, group))
        return [
            Lines(f"Validation by {setting}", setting, series, log_x=_spans_a_decade(series))
            for setting, series in plots.items()
        ]

    def runs(self) -> Grid:
        """Return a collapsed table of every run."""
        every = [
            (name, stage, run)
            for name, arm in self.comparison.arms.items()
            for stage, runs in (("tune", arm.trials), ("measure", arm.runs))
            for run in runs
        ]
        names = list(dict.fromkeys(name for _, _, run in every for name in run.values))
        rows = [
            [name, stage, _settings(run.settings), str(run.seed)]
            + ["" if run.values.get(n) is None else f"{run.values[n]:.5g}" for n in names]
            + [duration(run.seconds), _error(run)]
            for name, stage, run in every
        ]
        header = [self.arm, "stage", "settings", "seed", *names, "time", "error"]
        total = duration(sum(arm.seconds for arm in self.comparison.arms.values()))
        return Grid(header, rows, folded=f"All {len(rows)} runs, {total} in all")


def _unbounded(arm: ArmResult) -> bool:
    return arm.interval is not None and math.isinf(arm.interval[0])


def _settings(settings: dict[str, Any] | None) -> str:
    return ", ".join(f"{name}={describe(value, 4)}" for name, value in (settings or {}).items())


def _error(run: Run) -> str:
    text = " ".join((run.error or "").split())
    return text if len(text) <= _LONGEST_ERROR else f"{text[:_LONGEST_ERROR]}..."


def _curves(name: str, runs: list[Run], group: int) -> list[Series]:
    """Return the mean curve over the seeds and their range, on the x range that all cover."""
    curves = [np.array(sorted(run.curve)).T for run in runs if run.curve]
    if not curves:
        return []
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    if start >= end:
        x, y = np.hstack(curves).tolist()
        return [Series(name, x, y, "scatter", group)]
    grid = np.unique(np.concatenate([x[(x >= start) & (x <= end)] for x, _ in curves]))
    grid = grid[np.unique(np.linspace(0, len(grid) - 1, _CURVE_POINTS).astype(int))]
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    band = (values.min(axis=0).tolist(), values.max(axis=0).tolist())
    return [Series(name, grid.tolist(), values.mean(axis=0).tolist(), group=group, band=band)]


def _spans_a_decade(series: list[Series]) -> bool:
    values = [x for one in series for x in one.x]
    return min(values) > 0 and max(values) >= 8 * min(values)
