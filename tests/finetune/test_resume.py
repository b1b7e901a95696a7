"""Stopping, dying and carrying on."""

import json
import resource
import shutil
import signal

import psutil
import pytest
import torch

from tests import processes, tiny
from thalweg.finetune import _run, finetune
from thalweg.finetune._config import OPTIMIZERS
from thalweg.finetune._output import _checkpoint, _identity
from thalweg.finetune._planner import _hardware, _placement
from thalweg.finetune._strategies import _resident

STEPS = {"max_steps": 12, "samples": 0}


class CrashError(Exception):
    pass


pytestmark = pytest.mark.usefixtures("blank_plots")


def at_step(number, action=None):
    def on_step(step):
        if step["step"] == number:
            if action is None:
                raise CrashError
            action()

    return on_step


def interrupted(model, data, out, **options):
    stop = at_step(5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="after step 5"):
        finetune(model, data, out=out, **STEPS | options, on_step=stop)
    return out


def assert_as_unbroken(model, data, out, **options):
    """Resume ``out``, and compare it with a run that never stopped."""
    resumed = finetune(model, data, out=out, **STEPS | options)
    unbroken = finetune(model, data, out=out.with_name("unbroken"), **STEPS | options)
    assert not tiny.moved(tiny.saved_weights(out), tiny.saved_weights(out.with_name("unbroken")))
    assert processes.metrics(out) == processes.metrics(out.with_name("unbroken"))
    for key in ("steps", "tokens", "eval_loss_before", "eval_loss_after", "general_loss_before"):
        assert resumed[key] == unbroken[key]
    return resumed["resumed_from"]


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("family", "dtype"), [("gpt2", "float32"), ("llama", "bfloat16")])
def test_resuming_is_exact(
    model_folder, rows_file, tmp_path, monkeypatch, optimizer, family, dtype
):
    monkeypatch.setattr(_checkpoint, "_MAPPED", 20_000)
    model = model_folder(family, None, dtype)
    out = interrupted(model, rows_file, tmp_path / "out", optimizer=optimizer)
    assert assert_as_unbroken(model, rows_file, out, optimizer=optimizer) == 5
    assert "### Assistant" in (out / "chat_template.jinja").read_text()


@pytest.fixture
def long_bf16(model_folder, monkeypatch):
    """A model whose short runs count as long, on a processor that multiplies in bf16."""
    monkeypatch.setattr(_placement, "_LONG_RUN", 12)
    monkeypatch.setattr(_hardware, "cpu_has_bf16_products", lambda: True)
    return model_folder("llama", None, "bfloat16")


@pytest.mark.parametrize("optimizer", ["spectral", "adamw"])
def test_a_long_run_in_bf16_resumes_with_its_residuals(long_bf16, rows_file, tmp_path, optimizer):
    out = interrupted(long_bf16, rows_file, tmp_path / "out", optimizer=optimizer)
    saved = torch.load(out / "checkpoint/state.pt", weights_only=True)
    assert len(saved["residuals"]) == len(saved["weights"])
    assert all(residual.any() for residual in saved["residuals"])
    assert assert_as_unbroken(long_bf16, rows_file, out, optimizer=optimizer) == 5


@pytest.mark.parametrize("budgets", [("auto", "lean"), ("lean", "auto")])
def test_residuals_come_and_go_with_the_budget(long_bf16, rows_file, tmp_path, budgets):
    out = interrupted(long_bf16, rows_file, tmp_path / "out", memory=budgets[0])
    record = finetune(long_bf16, rows_file, out=out, **STEPS, memory=budgets[1])
    assert record["residuals"] == (budgets[1] == "auto") and record["resumed_from"] == 5
    assert record["eval_loss_after"] < record["eval_loss_before"]
    assert any("rounded to bf16" in notice for notice in record["notices"])


def test_steps_after_the_checkpoint_are_cut_from_the_metrics(llama, rows_file, tmp_path):
    out = interrupted(llama, rows_file, tmp_path / "out")
    with pytest.raises(CrashError):
        finetune(llama, rows_file, out=out, **STEPS, on_step=at_step(9))
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "lo')
    assert assert_as_unbroken(llama, rows_file, out) == 5


def test_a_run_that_died_before_its_first_save_starts_again(llama, rows_file, tmp_path):
    with pytest.raises(CrashError):
        finetune(llama, rows_file, out=tmp_path / "out", **STEPS, lr=1.0, on_step=at_step(3))
    assert assert_as_unbroken(llama, rows_file, tmp_path / "out") is None


@pytest.mark.parametrize("stage", ["write_weights", "write_report", "write_json"])
def test_dying_after_the_last_step_loses_nothing(llama, rows_file, tmp_path, monkeypatch, stage):
    out = interrupted(llama, rows_file, tmp_path / "out", optimizer="lora")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(_resident if stage == "write_weights" else _run, stage, None)
        finetune(llama, rows_file, out=out, **STEPS, optimizer="lora")
    assert assert_as_unbroken(llama, rows_file, out, optimizer="lora") == 12


@pytest.mark.parametrize("finished", [False, True])
def test_other_data_or_settings_are_refused_by_name(llama, rows_file, tmp_path, finished):
    out = interrupted(llama, rows_file, tmp_path / "out")
    if finished:
        finetune(llama, rows_file, out=out, **STEPS)
    before = snapshot(out)
    with pytest.raises(ValueError, match=r"--lr auto, not 0\.1; --seed 0, not 1"):
        finetune(llama, rows_file, out=out, **STEPS, lr=0.1, seed=1)
    with pytest.raises(ValueError, match="other data"):
        finetune(llama, tiny.write_rows(tmp_path / "b.jsonl", tiny.sums(41)), out=out, **STEPS)
    with pytest.raises(ValueError, match="unknown layout"):
        finetune(llama, tiny.write_rows(tmp_path / "c.jsonl", [{"a": 1}]), out=out, force=True)
    assert snapshot(out) == before
    assert finetune(llama, rows_file, out=out, max_steps=2, force=True)["resumed_from"] is None
    assert len(processes.metrics(out)) == 2


def test_the_micro_batch_the_interval_and_the_inputs_place_may_change(llama, rows_file, tmp_path):
    out = interrupted(llama, rows_file, tmp_path / "out", optimizer="adamw")
    options = {"optimizer": "adamw", "micro_batch_size": 3, "save_every": 1, "device": "cpu"}
    moved = rows_file.rename(tmp_path / "moved.jsonl")
    model = shutil.copytree(llama, tmp_path / "model")
    assert finetune(model, moved, out=out, **STEPS, **options)["resumed_from"] == 5


def test_a_source_model_that_changed_is_refused(llama, rows_file, tmp_path, monkeypatch):
    other = tiny.save(tmp_path / "other", seed=1)
    out = interrupted(llama, rows_file, tmp_path / "out")
    with pytest.raises(ValueError, match="other model"):
        finetune(other, rows_file, out=out, **STEPS)
    # A model on the hub keeps its name when its weights change.
    monkeypatch.setattr(_identity, "_sampled_hash", lambda folder: "a/name")
    monkeypatch.setattr(_identity, "fingerprint", lambda files: "unknown")
    out = interrupted(llama, rows_file, tmp_path / "hub")
    with pytest.raises(ValueError, match="weights are not those"):
        finetune(other, rows_file, out=out, **STEPS)


def test_a_command_that_began_with_force_resumes(llama, rows_file, tmp_path):
    out = interrupted(llama, rows_file, tmp_path / "out", force=True)
    assert assert_as_unbroken(llama, rows_file, out, force=True) == 5


def test_a_finished_run_says_so_and_changes_nothing(llama, rows_file, tmp_path, caplog):
    record = finetune(llama, rows_file, out=tmp_path / "o")
    (tmp_path / "o/checkpoint").mkdir()
    (tmp_path / "o/checkpoint/mine.txt").write_text("The user's own.")
    before = snapshot(tmp_path / "o")
    assert finetune(llama, rows_file, out=tmp_path / "o") == record
    assert "already finished" in caplog.text
    assert snapshot(tmp_path / "o") == before


def test_inputs_and_other_peoples_files_are_not_written_over(llama, rows_file, tmp_path):
    with pytest.raises(ValueError, match="holds the input"):
        finetune(llama, rows_file, out=llama, force=True)
    other = shutil.copytree(llama, tmp_path / "other")
    with pytest.raises(ValueError, match=r"not empty.*--force"):
        finetune(llama, rows_file, out=other)
    assert sorted(p.name for p in other.iterdir()) == sorted(p.name for p in llama.iterdir())


def test_a_damaged_or_newer_checkpoint_is_refused_by_name(llama, rows_file, tmp_path):
    out = interrupted(llama, rows_file, tmp_path / "out")
    state, plan = out / "checkpoint/state.pt", out / "checkpoint/plan.json"
    state.write_bytes(state.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"state\.pt: is damaged"):
        finetune(llama, rows_file, out=out, **STEPS)
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match=r"plan\.json: has format version 99"):
        finetune(llama, rows_file, out=out, **STEPS)


@pytest.mark.parametrize(
    ("optimizer", "file", "saved"), [("layerwise", "state.pt", 3), ("lora", "result", 12)]
)
def test_a_failing_disk_leaves_the_last_checkpoint_whole(
    llama, rows_file, tmp_path, optimizer, file, saved
):
    # The kernel refuses to grow a file past this limit, as on a full disk.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = at_step(4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (140_000, limits[1])))
    options = {"optimizer": optimizer, "save_every": 0, "lora_rank": 1 if file == "result" else 8}
    try:
        with pytest.raises(OSError, match=f"{file}: cannot be written.*File too large"):
            finetune(llama, rows_file, out=tmp_path / "out", **STEPS, **options, on_step=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert assert_as_unbroken(llama, rows_file, tmp_path / "out", **options) == saved


def command(model, data, out, *flags):
    return processes.start("-m", "thalweg", "finetune", model, data, "--out", out, *flags)


@pytest.mark.whole
def test_sigkill_in_training_then_in_a_save_and_no_second_run_meanwhile(rows_file, tmp_path):
    model, out = tiny.save(tmp_path / "model", width=256), tmp_path / "out"
    flags = ("--max-steps", 30, "--save-every", 0, "--samples", 0)
    partial = out / "checkpoint/.state.pt.partial"

    def freeze(process, condition):
        """Stop the process at a moment when the condition holds."""
        for _ in range(100):
            processes.wait_for(condition, process)
            process.send_signal(signal.SIGSTOP)
            processes.wait_for(lambda: psutil.Process(process.pid).status() == "stopped", process)
            if condition():
                return
            process.send_signal(signal.SIGCONT)
        raise AssertionError("never caught the moment")

    process = command(model, rows_file, out, *flags)
    try:
        freeze(process, lambda: len(processes.metrics(out)) >= 3 and not partial.exists())
        with pytest.raises(ValueError, match="another run is using it"):
            finetune(model, rows_file, out=out, max_steps=30)
    finally:
        process.kill()
    process = command(model, rows_file, out, *flags)
    try:
        freeze(process, lambda: len(processes.metrics(out)) >= 8 and partial.exists())
    finally:
        process.kill()
    assert partial.exists()
    last = len(processes.metrics(out))
    assert assert_as_unbroken(model, rows_file, out, max_steps=30) == last - 1


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.whole
def test_a_signal_saves_and_exits(llama, rows_file, tmp_path, number, code):
    process = command(llama, rows_file, out := tmp_path / "out", "--max-steps", 100)
    processes.wait_for(lambda: processes.metrics(out), process)
    process.send_signal(number)
    done, last = processes.finish(process), len(processes.metrics(out))
    assert (done.returncode, "Traceback" in done.stderr) == (code, False)
    assert f"saved after step {last}" in done.stderr
    assert assert_as_unbroken(llama, rows_file, out, max_steps=100) == last
