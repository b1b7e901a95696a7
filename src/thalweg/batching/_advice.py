"""The work of ``thalweg plan``: make a plan, evaluate it, and write it with its plot."""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from thalweg._io import atomic_write, check_target
from thalweg._report import Lines, Series, check_picture, save_picture
from thalweg.batching._curve import Curve
from thalweg.batching._fit import usable_points
from thalweg.batching._law import ScalingLaw, warn_if_extrapolating
from thalweg.batching._pilots import Pilots
from thalweg.batching._plan import Plan, samples_seen, steady_sizes
from thalweg.batching._plan_file import write_plan
from thalweg.batching._seesaw import count_base_steps, seesaw
from thalweg.batching._shapes import Shape
from thalweg.batching._switch import Planner
from thalweg.batching._traits import warm_up_steps
from thalweg.errors import InputError

NEAR, _SWITCHES, _DRAWN = 0.005, 1001, 400


class Targets:
    """The output paths of the plan and its plot, checked before any work. Either may be None."""

    def __init__(
        self, out: str | None, plot: str | None, *, force: bool, inputs: Sequence[Path] = ()
    ) -> None:
        self._out, self._plot = (
            None
            if path is None
            else check_target(Path(path).expanduser(), force=force, inputs=inputs)
            for path in (out, plot)
        )
        self._inputs, self._force = inputs, force
        if self._plot is not None:
            check_picture(self._plot)
            if self._out is not None and self._out.resolve() == self._plot.resolve():
                raise InputError("--out and --plot name the same file.")

    def write(self, plan: Plan, plots: Sequence[Lines]) -> dict[str, Any]:
        """Write the plan and its plot, and return the fields that every plan's report has."""
        if self._out is not None:
            write_plan(self._out, plan.batch_sizes, plan.lr_factors, force=self._force)
        if self._plot is not None:
            # The plot shows the pilot runs' names and losses, so it is as private as their logs.
            with (
                tempfile.TemporaryDirectory() as folder,
                atomic_write(self._plot, no_wider_than=self._inputs, force=self._force) as file,
            ):
                save_picture(drawn := Path(folder, self._plot.name), plots)
                file.write(drawn.read_bytes())
        files = {"out": self._out, "plot": self._plot}
        totals = {"steps": len(plan), "total_samples": plan.total_samples, "stages": plan.stages}
        return totals | {name: path and str(path) for name, path in files.items()}


def advise_seesaw(
    shape: Shape, targets: Targets, *, batch_size: int, total_samples: int, **options: Any
) -> dict[str, Any]:
    """Return a report of Seesaw's plan for a named schedule. ``options`` go to :func:`seesaw`."""
    steps = count_base_steps(total_samples, batch_size)
    factors = [shape(step / steps) for step in range(steps)]
    plan = seesaw(factors, batch_size=batch_size, total_samples=total_samples, **options)
    base = Plan(np.full(steps, batch_size), factors)
    found = targets.write(plan, _plan_plots({"Seesaw": plan, "constant batch": base}))
    return found | {"schedule": str(shape), "base_steps": steps}


def advise_switch(
    pilots: Pilots,
    shape: Shape,
    targets: Targets,
    *,
    total_samples: int,
    batch_sizes: list[int] | None,
    max_steps: int | None,
    skip: float,
) -> dict[str, Any]:
    """Return a report of the best switch, with its predicted gain and the error of the fit."""
    curves = pilots.curves
    law = ScalingLaw.fit(curves.values(), skip=skip)
    sizes = batch_sizes or list(law.batch_range or ())
    planner = Planner(law, total_samples, sizes, max_steps, shape)
    shares = planner.best_shares()
    plan = planner.plan(shares)
    warn_if_extrapolating(law, plan)
    if not shape.warmup and any(warm_up_steps(c.plan.lr_factors) for c in curves.values()):
        warnings.warn("The pilots warm up, and this plan does not: give --warmup.", stacklevel=2)
    # The warnings about this plan have been issued, and the rest only evaluates alternatives.
    with warnings.catch_warnings(action="ignore"):
        constants = [
            {"batch_size": size, "steps": -(-total_samples // size), "loss": planner.loss(alone)}
            | {"within_max_steps": planner.fits(alone)}
            for size, alone in zip(planner.sizes, np.eye(len(planner.sizes)), strict=True)
        ]
        errors = [
            {"name": name, "error": _error(law, curve, skip)}
            | {"left_out_error": _left_out(curve, list(curves.values()), skip)}
            for name, curve in curves.items()
        ]
        switch, scan = _scan(planner, shares)
        plots = [_fit_plot(law, curves, skip), *scan, *_plan_plots({"plan": plan})]
        found = {"loss": planner.loss(shares), "constant": constants, "switch": switch}
    found |= {"pilots": errors, "law": vars(law), "peak_lr": pilots.peak_lr}
    return targets.write(plan, plots) | {"schedule": str(shape)} | found


def _error(law: ScalingLaw, curve: Curve, skip: float) -> float:
    steps, losses = usable_points(curve, skip)
    return float(abs(law.predict(curve.plan, steps) - losses).mean())


def _left_out(curve: Curve, curves: list[Curve], skip: float) -> float | None:
    """Return the leave-one-out error on a pilot run, or None if the others cannot be fitted."""
    try:
        law = ScalingLaw.fit([other for other in curves if other is not curve], skip=skip)
    except InputError:
        return None
    return _error(law, curve, skip)


def _scan(planner: Planner, shares: np.ndarray) -> tuple[dict[str, Any] | None, list[Lines]]:
    """Predict the loss for each position of the last switch, scaling the earlier stages with it."""
    if len(planner.sizes) < 2:
        return None, []
    last = max(1, int(np.flatnonzero(shares)[-1]))
    after, before = np.eye(len(shares))[last], np.where(np.arange(len(shares)) < last, shares, 0)
    best = float(before.sum())
    before = before / best if best else np.eye(len(shares))[last - 1]
    mixes = {
        at: at * before + (1 - at) * after for at in sorted({*np.linspace(0, 1, _SWITCHES), best})
    }
    losses = {at: planner.loss(mix) for at, mix in mixes.items() if at == best or planner.fits(mix)}
    near = [float(at) for at, loss in losses.items() if loss <= losses[best] + NEAR]
    line = Series("any switch", [100 * at for at in losses], list(losses.values()))
    chosen = Series("chosen", [100 * best], [losses[best]], "points")
    switch = {"to": planner.sizes[last], "share": best, "span": [near[0], near[-1]]}
    return switch, [Lines("Predicted final loss", "last switch, % of the data", [line, chosen])]


def _fit_plot(law: ScalingLaw, curves: dict[str, Curve], skip: float) -> Lines:
    series = []
    for group, (name, curve) in enumerate(curves.items()):
        steps, losses = usable_points(curve, skip)
        fitted = law.predict(curve.plan, steps).tolist()
        series.append(Series("", steps.tolist(), losses.tolist(), "dots", group))
        series.append(Series(name, steps.tolist(), fitted, "line", group))
    return Lines("Pilots (dots) and the fitted law", "step", series, log_x=True)


def _plan_plots(plans: dict[str, Plan]) -> list[Lines]:
    sizes, factors = [], []
    for group, (name, plan) in enumerate(plans.items()):
        steady, seen = steady_sizes(plan.batch_sizes), 100 * samples_seen(plan) / plan.total_samples
        changes = np.flatnonzero(np.diff(steady))[:_DRAWN]
        even = np.linspace(0, len(plan) - 1, _DRAWN).astype(np.int64)
        shown = np.unique(np.concatenate([even, changes, changes + 1]))
        x = np.column_stack([seen[shown], seen[shown + 1]]).ravel().tolist()
        sizes.append(Series(name, x, steady[shown].repeat(2).tolist(), group=group))
        factors.append(Series(name, x, plan.lr_factors[shown].repeat(2).tolist(), group=group))
    axis = "% of the data"
    return [Lines("Batch size", axis, sizes), Lines("Learning rate factor", axis, factors)]
