"""Reading pilot runs from files: their losses, batch sizes and learning rates at every step."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from thalweg.batching._columns import log_source
from thalweg.batching._curve import Curve, curve_of
from thalweg.batching._logs import RATES, SIZES, Log
from thalweg.batching._plan import Plan
from thalweg.batching._seesaw import MOST_STEPS
from thalweg.errors import InputError

T = TypeVar("T")
_STAGES = re.compile(r"\d{1,15}(,\d{1,15}@\d{1,15})*")


@dataclass(frozen=True)
class Pilots:
    """The curves by name. ``peak_lr`` is the learning rate at a factor of 1, if it was logged."""

    curves: dict[str, Curve]
    peak_lr: float | None
    files: list[Path]


def read_pilots(
    paths: Sequence[str],
    batches: Sequence[str],
    columns: Sequence[str],
    *,
    step_column: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> Pilots:
    """Read the pilots. Each list has one entry for every pilot, or one for all.

    Each of ``batches`` is a batch size, stages such as ``256,2048@1000``, a plan's file, or
    ``auto`` for the log's own column. Logged learning rates become factors of the highest one among
    all pilots.
    """
    count = max(len(paths), len(batches), len(columns))
    files = _for_each("CURVE", paths, count)
    specs = _for_each("--pilot-batch", batches or ["auto"], count)
    picks = _for_each("--column", [*columns] or [None], count)
    logs = [
        Log.read(log_source(file, encoding), column, step_column, decimal)
        for file, column in zip(files, picks, strict=True)
    ]
    planned = [spec != "auto" and not _STAGES.fullmatch(spec.replace(" ", "")) for spec in specs]
    rates = [None if known else log.logged(RATES) for log, known in zip(logs, planned, strict=True)]
    peak = max((float(found[1].max()) for found in rates if found), default=0.0) or None
    curves = {}
    for log, spec, known, found, file in zip(logs, specs, planned, rates, files, strict=True):
        name = file if files.count(file) == 1 else log.loss
        if name in curves:
            raise InputError(f"{file}: is given twice with the column {log.loss!r}.")
        if known:
            plan = Plan.from_csv(spec, encoding=encoding, decimal=decimal)
        else:
            sizes = _sizes(log, spec.replace(" ", ""))
            plan = Plan(sizes, _factors(log, found, len(sizes), peak))
        if found is None and (peak or not known):
            rate = "the same constant learning rate" if not known else "the same peak learning rate"
            log.table.source.notify(
                f"{name}: logs no learning rate, so it is assumed to have {rate} as the others."
            )
        curves[name] = curve_of(log, plan)
    read = [log.table.source.path for log in logs]
    return Pilots(curves, peak, read + [Path(s) for s, p in zip(specs, planned, strict=True) if p])


def _for_each(flag: str, values: Sequence[T], count: int) -> list[T]:
    if len(values) not in (1, count):
        raise InputError(
            f"There are {count} pilots, and {len(values)} of {flag}. Give one for each pilot, or "
            "one for all."
        )
    return list(values) * (count // len(values))


def _sizes(log: Log, spec: str) -> np.ndarray:
    """Return the batch size of every step up to the last loss."""
    source = log.table.source
    steps = int(log.losses[0].max(initial=1))
    if steps > MOST_STEPS:
        raise source.error(None, f"step {steps:,} is too many for optimizer steps. Is it tokens?")
    if spec == "auto":
        at, values = log.logged(SIZES) or (np.empty(0), np.empty(0))
        if not len(at) or values.min() < 1 or (values != values.round()).any():
            raise source.error(
                None,
                "does not say its batch sizes. Give --pilot-batch: a size such as 256, stages such "
                "as 256,2048@1000 (2048 after step 1000), or the file of its plan.",
            )
        if ((np.diff(at) > 1) & (np.diff(values) != 0)).any():
            raise source.error(
                None, "does not say at which step its batch changed. Give --pilot-batch."
            )
        return values[np.minimum(at.searchsorted(np.arange(1, steps + 1)), len(at) - 1)]
    stages = np.array([f"{stage}@0".split("@")[:2] for stage in spec.split(",")], dtype=np.int64)
    if (np.diff(stages[:, 1]) <= 0).any() or stages[-1, 1] >= steps or not stages[:, 0].all():
        raise source.error(
            None,
            f"--pilot-batch {spec} needs sizes from 1 up, and after each @ a rising step below "
            f"the last one, {steps:,}.",
        )
    return np.repeat(stages[:, 0], np.diff(stages[:, 1], append=steps))


def _factors(
    log: Log, rates: tuple[np.ndarray, np.ndarray] | None, steps: int, peak: float | None
) -> np.ndarray | None:
    if rates is None:
        return None
    if peak is None or rates[1].min() < 0:
        raise log.table.source.error(None, "its learning rates are negative, or all 0.")
    return np.interp(np.arange(1, steps + 1), *rates) / peak
