"""The work of a comparison's subprocess: survey the untrained model, or train and score once."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from thalweg._report import Series
from thalweg.errors import InputError, TrainingError
from thalweg.finetune._build import build_strategy, load_source, resolve
from thalweg.finetune._compare._folder import VERSION
from thalweg.finetune._compare._rows import held_out_sets
from thalweg.finetune._config import ARMS, OPTIMIZERS, FinetuneConfig
from thalweg.finetune._data._batches import count_trained
from thalweg.finetune._data._prepare import load_prepared
from thalweg.finetune._model._load import choose_device, inspect_model
from thalweg.finetune._notices import Notices
from thalweg.finetune._output._checkpoint import TrainerState
from thalweg.finetune._planner._hardware import Hardware, peak_memory
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.finetune._train._evaluation import general_rows, mean_loss
from thalweg.finetune._train._trainer import Trainer, guess_steps, time_forward

_CURVE_POINTS = 20


def work(job: dict[str, Any], on_progress: Callable[[float], None]) -> dict[str, Any]:
    """Train if the job has a number of ``steps`` to expect, and else survey."""
    trial = _Trial(job)
    with contextlib.ExitStack() as held:
        strategy, source = trial.load(job.get("version", VERSION), held)
        if "steps" not in job:
            return trial.survey(strategy) | {"source_weights": source}
        # In 4 bits the weights have another hash.
        if source != job["source_weights"] and not trial.config.load_in_4bit:
            raise InputError(f"{trial.config.model}: its weights changed since the first run.")
        return trial.train(strategy, job["steps"], on_progress)


class _Trial:
    def __init__(self, job: dict[str, Any]) -> None:
        self.config, self.notify = FinetuneConfig(**job["settings"]), Notices(quiet=True)
        self.device, self.info = choose_device(self.config.device, 0), inspect_model(self.config)
        self.data = load_prepared(Path(job["folder"]), job["data"])
        hardware = Hardware.detect(self.device, self.config)
        self.recipe, self.placement = resolve(self.config, self.info, self.data, hardware)

    def load(self, version: int, held: contextlib.ExitStack) -> tuple[Strategy, str]:
        """Return the model, placed for this run, and the hash of its weights."""
        self.placement.check_fits()
        run = (DistContext(), self.notify, held)
        model, source = load_source(
            self.placement, self.info, self.data, self.device, version, *run
        )
        self.recipe = dataclasses.replace(self.recipe, version=version)
        return build_strategy(model, self.device, self.placement, *run), source

    def survey(self, strategy: Strategy) -> dict[str, Any]:
        """Score the untrained model, and make a first guess at each optimizer's learning rate."""
        before, optimizers = self._score(strategy), {}
        before.pop("per_example", None)
        seconds = time_forward(strategy, self.recipe)
        for name in OPTIMIZERS:
            config = dataclasses.replace(self.recipe.config, optimizer=name)
            recipe, notify = dataclasses.replace(self.recipe, config=config), Notices(quiet=True)
            steps = guess_steps(strategy, recipe, seconds)
            own = recipe.complete(strategy.model, steps, notify)
            optimizers[name] = {"lr": own["lr"], "steps": steps, "order": own["order"]}
            optimizers[name]["notices"] = notify.said
        arms = {name: optimizers[arm["optimizer"]] for name, arm in ARMS.items()}
        return {"before": before, "optimizers": arms, "notices": self.notify.said}

    def train(
        self, strategy: Strategy, steps: int, on_progress: Callable[[float], None]
    ) -> dict[str, Any]:
        """Run ``finetune``'s own loop, with no folder to save to."""
        state, points = TrainerState(), []
        # The survey has already told of all that loading brings up.
        known = len(self.notify.said)

        def note(step: dict[str, Any]) -> None:
            if step["loss"] is not None:
                points.append((state.train_seconds, step["loss"]))
            on_progress(step["done"])

        strategy.start(self.recipe, fresh=True)
        alone, now = DistContext(), time.monotonic()
        Trainer(strategy, self.recipe, steps, state, alone, None, [note], now).train()
        strategy.finish()
        scores = self._score(strategy)
        curve = Series.averaged("", points, _CURVE_POINTS)
        counts = {name: getattr(state, name) for name in ("tokens", "train_seconds")}
        counts |= {"steps": state.step, "peak_memory_bytes": peak_memory(self.device)}
        if state.skipped_steps:
            self.notify(f"{state.skipped_steps} steps had a loss or gradient that was not finite.")
        said = {"notices": self.notify.said[known:]}
        return scores | counts | said | {"curve": list(zip(curve.x, curve.y, strict=True))}

    def _score(self, strategy: Strategy) -> dict[str, Any]:
        sets = held_out_sets(self.data)
        test = [sets["test"][number] for number in range(len(sets["test"]))]
        losses, tokens = -strategy.score(test), np.array([count_trained([row]) for row in test])
        scores: dict[str, Any] = {"validation": mean_loss(strategy, sets["validation"])}
        if scores["validation"] is None or not np.isfinite(losses).all():
            raise TrainingError("The held-out loss is not finite.")
        scores["test"] = loss = float(losses.sum() / tokens.sum())
        if len(test) > 1:
            # The loss is a ratio of two sums. These are the rows' parts in it, to first order.
            scores["per_example"] = (loss + (losses - loss * tokens) / tokens.mean()).tolist()
        general = mean_loss(strategy, general_rows(self.info))
        return scores | ({} if general is None else {"general_loss": general})
