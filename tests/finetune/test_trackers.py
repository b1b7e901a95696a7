"""The real trackers, writing to folders of their own."""

import sys
import threading

import pytest

from tests import processes
from tests.finetune.hub import loopback_only
from thalweg.finetune import finetune
from thalweg.finetune._output import _trackers

pytestmark = pytest.mark.usefixtures("quick_runs")
QUICK = {"max_steps": 3, "lr": 1e-3, "samples": 0, "save_every": 0}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    loopback_only(monkeypatch)
    places = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CONFIG", "CACHE", "DATA")}
    wandb = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    mlflow = {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    for name, value in (places | wandb | mlflow | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)


def test_each_tracker_gets_a_resumed_runs_whole_curve_and_no_path(llama, rows_file, tmp_path):
    import mlflow
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def stop(step):
        if step["step"] == 2:
            raise KeyboardInterrupt

    out, options = (
        tmp_path / "out",
        QUICK | {"report_to": "tensorboard,wandb,mlflow", "eval_every": 3},
    )
    with pytest.raises(KeyboardInterrupt):
        finetune(llama, rows_file, out=out, on_step=stop, **options)
    record = finetune(llama, rows_file, out=out, **options)
    wandb.teardown()
    assert not [notice for notice in record["notices"] if "goes on without" in notice]
    wanted = pytest.approx({line["step"]: line["loss"] for line in processes.metrics(out)})
    events = EventAccumulator(str(next((out / "tensorboard").iterdir()))).Reload()
    assert {event.step: event.value for event in events.Scalars("train/loss")} == wanted
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("thalweg").experiment_id])
    assert {
        m.step: m.value for m in client.get_metric_history(run.info.run_id, "train/loss")
    } == wanted
    assert (run.data.params["lr"], run.info.status) == ("0.001", "FINISHED")
    assert run.data.metrics["eval/loss"] == pytest.approx(record["eval_loss_after"], rel=1e-2)
    sent = b"".join(
        path.read_bytes() for path in out.glob(f"wandb/offline-*/run-{record['id']}.wandb")
    )
    assert all(repr(line["loss"]).encode() in sent for line in processes.metrics(out))
    assert rows_file.name.encode() not in sent and rows_file.name not in str(run.data)
    assert "/wandb/" in (out / ".gitignore").read_text()


def test_a_tracker_that_fails_or_hangs_does_not_stop_the_run(
    llama, rows_file, tmp_path, monkeypatch
):
    released = threading.Event()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-store://x")
    monkeypatch.setattr(_trackers, "_PATIENCE", 2)
    monkeypatch.setitem(_trackers._TRACKERS, "tensorboard", lambda run: released.wait())
    record = finetune(
        llama, rows_file, out=tmp_path / "out", report_to=["mlflow", "tensorboard"], **QUICK
    )
    said = " ".join(record["notices"])
    released.set()
    assert (
        record["steps"] == 3 and "mlflow failed" in said and "tensorboard does not answer" in said
    )


def test_an_unknown_or_missing_tracker_is_refused_before_training(
    llama, rows_file, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match=r"thalweg\[wandb\]"):
        finetune(llama, rows_file, out=tmp_path / "out", report_to="wandb")
    with pytest.raises(ValueError, match="one of tensorboard, wandb, mlflow"):
        finetune(llama, rows_file, out=tmp_path / "out", report_to="comet")
    assert not (tmp_path / "out").exists()
