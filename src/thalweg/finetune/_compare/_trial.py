"""What a run's own process does: survey the untrained model, or train once and score."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from thalweg._report import Series
from thalweg.errors import InputError, TrainingError
from thalweg.finetune._compare._rows import held_out_sets
from thalweg.finetune._config import OPTIMIZERS, FinetuneConfig
from thalweg.finetune._data._prepare import load_prepared
from thalweg.finetune._model._load import (
    choose_device,
    inspect_model,
    weights_fingerprint,
)
from thalweg.finetune._notices import Notices
from thalweg.finetune._optimizers._rates import automatic_rate, weight_scale
from thalweg.finetune._output._checkpoint import Progress
from thalweg.finetune._planner._inputs import Outline
from thalweg.finetune._planner._memory import peak_memory
from thalweg.finetune._planner._recipe import guess_steps, settle_order
from thalweg.finetune._strategies._distributed import DistContext, dist_context
from thalweg.finetune._strategies._resident import Learner
from thalweg.finetune._train._evaluation import general_rows, mean_loss
from thalweg.finetune._train._trainer import Loop

_CURVE_POINTS = 20


def work(job: dict[str, Any], on_progress: Callable[[float], None]) -> dict[str, Any]:
    """Train if the job has a number of ``steps`` to expect, and else survey."""
    trial = _Trial(job)
    with dist_context(trial.device) as team:
        model = trial.outline.load(trial.info, trial.device, trial.notify)
        if "steps" not in job:
            return trial.survey(model, team)
        if weights_fingerprint(model) != job["source_weights"]:
            raise InputError(f"{trial.settings.model}: its weights changed since the first run.")
        return trial.train(model, team, job["steps"], on_progress)


class _Trial:
    def __init__(self, job: dict[str, Any]) -> None:
        self.settings, self.notify = FinetuneConfig(**job["settings"]), Notices(quiet=True)
        self.device, self.info = (
            choose_device(self.settings.device, 0),
            inspect_model(self.settings),
        )
        self.data = load_prepared(Path(job["folder"]), job["data"])
        self.outline = Outline.of(self.data, self.settings, self.info, self.device)

    def survey(self, model: Any, team: DistContext) -> dict[str, Any]:
        """Score the untrained model, and settle each optimizer's rate as ``finetune`` would."""
        before, scale = self._score(model, team), weight_scale(model)
        optimizers: dict[str, dict[str, Any]] = {}
        for name in OPTIMIZERS:
            asked, notify = dataclasses.replace(self.settings, optimizer=name), Notices(quiet=True)
            settings = Outline.of(self.data, asked, self.info, self.device).settings
            steps = guess_steps(model, self.data.train, settings, 1)
            order = settle_order(settings, model, steps, notify).order
            optimizers[name] = {"lr": automatic_rate(name, scale, steps), "steps": steps}
            optimizers[name] |= {"order": order, "notices": notify.said}
        found = {"before": before, "optimizers": optimizers, "notices": self.notify.said}
        return found | {"source_weights": weights_fingerprint(model)}

    def train(
        self, model: Any, team: DistContext, steps: int, on_progress: Callable[[float], None]
    ) -> dict[str, Any]:
        """Run ``finetune``'s own loop, with no folder to save to."""
        settings, progress, points = self.outline.settings, Progress(), []
        # The survey has already told of all that loading brings up.
        known = len(self.notify.said)

        def note(step: dict[str, Any]) -> None:
            if step["loss"] is not None:
                points.append((progress.train_seconds, step["loss"]))
            on_progress(step["done"])

        learner = Learner(model, settings, self.outline.footprint, team, self.notify)
        Loop(
            learner, self.outline.batches(self.data.train), settings, steps, progress,
            None, team, self.device, time.monotonic(), note,
        ).run()  # fmt: skip
        learner.finish()
        scores = self._score(model, team)
        curve = Series.averaged("", points, _CURVE_POINTS)
        counts = {name: getattr(progress, name) for name in ("tokens", "train_seconds")}
        counts |= {"steps": progress.step, "peak_memory_bytes": peak_memory(self.device)}
        if progress.skipped_steps:
            self.notify(f"{progress.skipped_steps} steps were skipped for a non-finite loss.")
        said = {"notices": self.notify.said[known:]}
        return scores | counts | said | {"curve": list(zip(curve.x, curve.y, strict=True))}

    def _score(self, model: Any, team: DistContext) -> dict[str, Any]:
        scores = {n: mean_loss(model, rows, team) for n, rows in held_out_sets(self.data).items()}
        if None in scores.values():
            raise TrainingError("The held-out loss is not finite.")
        general = mean_loss(model, general_rows(self.info), team)
        return scores | ({} if general is None else {"general_loss": general})
