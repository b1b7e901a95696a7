"""Finding one run's steps and losses in what experiment trackers export."""

import dataclasses
import functools
import re
from dataclasses import dataclass

import numpy as np

from thalweg._io import Source, column_name
from thalweg.batching._columns import Columns, usual_name

# W&B's own Step counts calls to log, so it comes last.
_STEPS = ("train/global_step", "trainer/global_step", "global_step", "step")
RATES = ("lr", "learning_rate", "train/learning_rate", "train/lr")
SIZES = ("batch_size", "train/batch_size")
_RUNS = ("run", "run_id", "run id", "run_uuid", "run_name")
# The column that names the metric in a log with one value a row, as MLflow exports it.
_KEYS = ("key", "metric", "metric_key", "metric_name", "tag", "variable", "name")
_NO_LOSSES = {*_STEPS, *RATES, *SIZES, "_step", "wall time", "epoch", "timestamp", *_RUNS}
# W&B names a column "run - metric", and adds __min and __max columns for its shaded band.
_OF_RUN, _TWIN = " - ", re.compile(r"__(min|max)$")


@dataclass(frozen=True)
class Log:
    """One run in a file. ``loss`` and ``step`` name its columns."""

    table: Columns
    loss: str
    step: str

    @classmethod
    def read(
        cls, source: Source, column: str | None, step_column: str | None, decimal: str | None
    ) -> "Log":
        """Read a file, or the metrics in a folder of ``thalweg finetune``."""
        if source.path.is_dir():
            source = dataclasses.replace(source, path=source.path / "metrics.jsonl")
        steps = _STEPS if step_column is None else (usual_name(column_name(step_column)),)

        def is_header(names: list[str]) -> bool:
            return len(names) > 1 and any(name in steps or _metric(name) in steps for name in names)

        needs = f"a column {' or '.join(steps)} (--step-column names another), and one of losses"
        table = _by_run(
            _by_metric(Columns.read(source, is_header, needs, decimal), steps, column), steps
        )
        loss = _choose_loss(table, column, steps)
        if (step := _sibling(table, loss, steps)) is None:
            raise source.error(None, f"needs {needs}. It has {_listed(table.names)}.")
        if step == "step" and step_column is None and f"{loss}__min" in table.names:
            source.notify(
                f"{source.path}: W&B's Step counts calls to log, and is taken for optimizer steps. "
                "Unless you logged once a step, export the chart with global_step as its x axis."
            )
        return cls(table, loss, step)

    @functools.cached_property
    def losses(self) -> tuple[np.ndarray, np.ndarray]:
        """The steps and their losses."""
        values = self.table.numbers(self.loss)
        written = [str(fields.get(self.loss) or "").strip() for _, fields in self.table.rows]
        if broken := [
            line
            for (line, _), text, value in zip(self.table.rows, written, values, strict=True)
            if np.isinf(value) or "nan" in text.casefold()
        ]:
            self.table.source.notify(
                f"{self.table.source.path}: left out {len(broken):,} losses that are not finite, "
                f"the first on line {broken[0]}."
            )
        return self._at_steps(values)

    def logged(self, names: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the steps and the values of this run's first column with one of these names."""
        name = _sibling(self.table, self.loss, names)
        found = None if name is None else self._at_steps(self.table.numbers(name))
        return found if found and len(found[0]) else None

    def _at_steps(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steps = self.table.numbers(self.step)
        whole = np.isfinite(steps) & (steps >= 0) & (steps == steps.round())
        self.table.require(whole | ~np.isfinite(values), self.step, "a whole number from 0 up")
        return last_of_each(steps, values)


def last_of_each(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each step with its last finite value, in order. A restart logs some steps twice."""
    known = np.isfinite(values)
    steps, last = np.unique(steps[known][::-1], return_index=True)
    return steps, values[known][::-1][last]


def _metric(name: str) -> str:
    return name.rpartition(_OF_RUN)[2]


def _run(name: str) -> str:
    return name.rpartition(_OF_RUN)[0]


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")


def _by_metric(table: Columns, steps: tuple[str, ...], column: str | None) -> Columns:
    """Give each metric of a long-format log a column, so no other metric is read as a loss."""
    names = table.names
    key = next((name for name in _KEYS if name in names), None)
    if key is None or "value" not in names:
        return table
    metrics = [column_name(str(fields.get(key) or "")) for _, fields in table.rows]
    table.require(np.array(metrics) != "", key, "the name of a metric")
    if len(set(metrics)) == 1 and column_name(column or "") == "value":
        return table
    kept = {*steps, *_RUNS, *RATES, *SIZES}
    rows = [
        (line, {metric: fields.get("value")} | {k: v for k, v in fields.items() if k in kept})
        for metric, (line, fields) in zip(metrics, table.rows, strict=True)
    ]
    return dataclasses.replace(table, rows=rows)


def _by_run(table: Columns, steps: tuple[str, ...]) -> Columns:
    """Give each run its own columns, so that repeated steps are not mistaken for restarts."""
    for name in _RUNS:
        runs = [column_name(str(fields.get(name) or "")) for _, fields in table.rows]
        if len(set(runs)) > 1:
            break
    else:
        return table
    table.require(np.array(runs) != "", name, "the name of a run")
    rows = [
        (line, {k if k in steps else run + _OF_RUN + k: v for k, v in fields.items() if k != name})
        for run, (line, fields) in zip(runs, table.rows, strict=True)
    ]
    return dataclasses.replace(table, rows=rows)


def _choose_loss(table: Columns, column: str | None, steps: tuple[str, ...]) -> str:
    names = [name for name in table.names if not _TWIN.search(name)]
    others = [name for name in names if _metric(name) not in _NO_LOSSES and name not in steps]
    found = [name for name in others if "loss" in _metric(name)]
    # Trainer closes its log with train_loss, the mean over the whole run, which is no curve.
    found = [name for name in found if not _is_closing_mean(table, name)] or found
    found = found or [name for name in others if _metric(name) == "value"] or others
    if column is not None:
        wanted = column_name(column)
        if wanted in names:
            return wanted
        found = [n for n in found if _run(n) == wanted] + [n for n in names if _metric(n) == wanted]
        if not found:
            raise table.source.error(None, f"has no column {column!r}, only {_listed(names)}.")
    if not found:
        raise table.source.error(None, f"has no column of losses, only {_listed(names)}.")
    if len(found) > 1:
        raise table.source.error(
            None, f"has several losses: {_listed(found)}. Choose one with --column (column=)."
        )
    return found[0]


def _is_closing_mean(table: Columns, name: str) -> bool:
    values = sum(fields.get(name) is not None for _, fields in table.rows)
    return _metric(name).endswith("train_loss") and values < 2


def _sibling(table: Columns, loss: str, metrics: tuple[str, ...]) -> str | None:
    """Return the first of these columns that belongs to the run of ``loss``, or to all runs."""
    names = set(table.names)
    choices = (name for metric in metrics for name in (_run(loss) + _OF_RUN + metric, metric))
    return next((name for name in choices if name in names), None)
