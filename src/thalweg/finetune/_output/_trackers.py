"""``--report-to``: log each step's metrics to TensorBoard, Weights & Biases or MLflow.

A tracker runs in a thread of its own, so that one that fails or hangs cannot stop the run.
"""

import contextlib
import dataclasses
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thalweg._checks import import_extra
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._notices import Notify
from thalweg.finetune._output._card import shared_settings

_NAMES = {
    "loss": "train/loss",
    "lr": "train/learning_rate",
    "batch_size": "train/batch_size",
    "tokens_per_second": "train/tokens_per_second",
    "peak_memory_bytes": "train/peak_memory_bytes",
    "eval_loss": "eval/loss",
}
# How long the end of a run waits for trackers that have not caught up.
_PATIENCE = 30.0
Log = Callable[[int, dict[str, float]], None]


@dataclass(frozen=True)
class _Run:
    """What a tracker is told. With the ``id``, a resumed run continues its own curves."""

    id: str
    folder: Path
    settings: dict[str, Any]
    step: int


@contextlib.contextmanager
def _tensorboard(run: _Run) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    # The steps that a killed run took after its checkpoint are taken again.
    with SummaryWriter(str(run.folder / "tensorboard" / run.id[:8]), purge_step=run.step + 1) as to:
        to.add_text(
            "settings", "  \n".join(f"{k}: {v}" for k, v in run.settings.items()), run.step + 1
        )

        def log(step: int, figures: dict[str, float]) -> None:
            for name, value in figures.items():
                to.add_scalar(name, value, step)

        yield log


@contextlib.contextmanager
def _wandb(run: _Run) -> Iterator[Log]:
    import wandb

    # By default it would also send the command line, the terminal's text and the git state.
    private = wandb.Settings(console="off", disable_git=True, save_code=False, x_disable_meta=True)
    named: dict[str, Any] = {"id": run.id, "name": run.folder.resolve().name, "resume": "allow"}
    with wandb.init(dir=run.folder, config=run.settings, settings=private, **named) as to:
        # Metrics use a custom step axis, since W&B's own step cannot go back after a resume.
        to.define_metric("*", step_metric="train/global_step")
        yield lambda step, figures: to.log(figures | {"train/global_step": step})


@contextlib.contextmanager
def _mlflow(run: _Run) -> Iterator[Log]:
    import mlflow

    client = mlflow.MlflowClient()
    name = mlflow.environment_variables.MLFLOW_EXPERIMENT_NAME.get() or "thalweg"
    found = client.get_experiment_by_name(name)
    experiment = found.experiment_id if found else client.create_experiment(name)
    earlier = client.search_runs([experiment], f"tags.thalweg_id = '{run.id}'")
    named = {"run_name": run.folder.resolve().name, "tags": {"thalweg_id": run.id}}
    number = (earlier[0] if earlier else client.create_run(experiment, **named)).info.run_id
    kinds = mlflow.entities
    client.log_batch(number, params=[kinds.Param(k, str(v)) for k, v in run.settings.items()])

    def log(step: int, figures: dict[str, float]) -> None:
        now = round(1000 * time.time())
        client.log_batch(number, [kinds.Metric(k, v, now, step) for k, v in figures.items()])

    yield log
    client.set_terminated(number)


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}


def require_trackers(config: FinetuneConfig) -> None:
    """Say how to install a tracker that was asked for and is missing."""
    for name in config.report_to or []:
        # Switch off the libraries' telemetry, which the user did not ask for.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import_extra(name, extra=name, purpose=f"--report-to {name}")


class _Tracker(threading.Thread):
    def __init__(self, name: str, run: _Run, notify: Notify) -> None:
        super().__init__(name=name, daemon=True)
        self._tracked, self._notify = run, notify
        self.steps: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            with _TRACKERS[self.name](self._tracked) as log:
                for step, figures in iter(self.steps.get, None):
                    log(step, figures)
        except Exception as error:  # A tracker's failure must not end the run.
            reason = " ".join(str(error).split())[:300]
            self._notify(f"{self.name} failed, and the run goes on without it: {reason}")


@contextlib.contextmanager
def tracking(
    config: FinetuneConfig, plan: dict[str, Any], step: int, notify: Notify
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield the callback that feeds a run's trackers from the step after ``step`` on."""
    settings = shared_settings(dataclasses.asdict(config), paired="pairs" in plan["data"])
    run = _Run(
        plan.get("id") or plan["identity"]["data"][:32], Path(config.out or ""), settings, step
    )
    trackers = [_Tracker(name, run, notify) for name in dict.fromkeys(config.report_to or [])]

    def callback(figures: dict[str, Any]) -> None:
        known = figures | {"tokens_per_second": figures["tokens"] / max(figures["seconds"], 1e-9)}
        values = {name: known[key] for key, name in _NAMES.items() if known.get(key) is not None}
        for tracker in filter(threading.Thread.is_alive, trackers):
            tracker.steps.put((figures["step"], values))

    for tracker in trackers:
        tracker.start()
    try:
        yield callback
    finally:
        deadline = time.monotonic() + _PATIENCE
        for tracker in trackers:
            tracker.steps.put(None)
        for tracker in trackers:
            tracker.join(max(0.0, deadline - time.monotonic()))
            if tracker.is_alive():
                notify(f"{tracker.name} does not answer, so it may lack some of the run's steps.")
