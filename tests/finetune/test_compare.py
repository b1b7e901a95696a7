import inspect
import itertools
import json
import shlex
import signal
import sys
import time
import types

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from tests import processes, tiny
from thalweg.cli._app import app
from thalweg.cli._compare import command
from thalweg.errors import TrainingError
from thalweg.finetune import compare_optimizers, finetune
from thalweg.finetune._compare import _process, _rows, _run, _trial
from thalweg.finetune._data._prepare import load_prepared
from thalweg.finetune._train import _trainer as _loop

SHORT = {"minutes": 0.2, "trials": 2, "seeds": 2}


@pytest.fixture
def jobs(monkeypatch, blank_plots):
    """Does the runs in this process, on a clock by which a step takes a second; lists them."""
    seen, ticks = [], itertools.count()

    def here(job, on_progress):
        seen.append(json.loads(json.dumps(job)))
        return _trial.work(seen[-1], on_progress)

    monkeypatch.setattr(_run, "run_in_subprocess", here)
    monkeypatch.setattr(_loop, "time", types.SimpleNamespace(monotonic=ticks.__next__))
    monkeypatch.setattr(_trial, "guess_steps", lambda *_: 12)
    return seen


def thalweg(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_the_flags_are_the_functions_options():
    flags, options = (inspect.signature(f).parameters for f in (command, compare_optimizers))
    assert flags.keys() - {"as_json"} == options.keys() - {"on_step"}
    differing = {n for n in flags.keys() & options.keys() if flags[n].default != options[n].default}
    assert differing == {"optimizers"}
    assert tuple(flags["optimizers"].default.split(",")) == options["optimizers"].default


def test_all_get_the_same_time_tuning_batch_and_seeds(llama, rows_file, tmp_path, jobs):
    result = compare_optimizers(llama, rows_file, out=(out := tmp_path / "out"), **SHORT)
    assert list(result) == ["spectral", "layerwise", "absignsgd", "lora", "adamw"]
    assert len(jobs) == 1 + 5 * 4 and len({job["settings"]["batch_size"] for job in jobs}) == 1
    for arm in result.values():
        assert (len(arm.trials), arm.means["train_seconds"]) == (2, 12)
        assert [run.seed for run in arm.runs] == [run.seed for run in result["lora"].runs]
        assert max(arm.scores) < result.loss_before and len(set(arm.scores)) == 2
        assert arm.examples == result.setting["test_rows"] > 1
    assert json.loads((out / "comparison.json").read_text()) == result.to_dict()
    kept = {"plan.json", "journal.jsonl", "comparison.json", "report.html", ".lock"}
    assert {path.name for path in out.iterdir()} == kept


def test_qlora_is_an_arm(llama, tmp_path, jobs, monkeypatch):
    monkeypatch.setattr(_trial, "general_rows", lambda info: [])
    options = SHORT | {"minutes": 0.03, "trials": 1, "optimizers": "qlora,lora", "lora_rank": 2}
    result = compare_optimizers(llama, tiny.sums(40), out=tmp_path / "out", **options)
    assert sum(job["settings"]["load_in_4bit"] for job in jobs) == 3
    assert result["lora"].scores != result["qlora"].scores
    assert ("--load-in-4bit" in result.command) == (result.recommended == "qlora")


@pytest.mark.parametrize("own_file", [False, True])
def test_tuning_scoring_and_training_have_rows_of_their_own(
    llama, tmp_path, jobs, monkeypatch, own_file
):
    data = tiny.write_rows(tmp_path / "twice.jsonl", tiny.sums(40) * 2)
    held = tiny.write_rows(tmp_path / "held.jsonl", tiny.sums(60)[40:]) if own_file else None
    sets = {}

    def spy(folder, summary):
        rows = load_prepared(folder, summary)
        sets.update(_rows.held_out_sets(rows), train=rows.train)
        return rows

    monkeypatch.setattr(_trial, "load_prepared", spy)
    options = {"eval_data": held, "eval_rows": 6}
    result = compare_optimizers(
        llama, data, out=tmp_path / "a", optimizers="adamw", **SHORT | options
    )
    for first, second in itertools.combinations(sets.values(), 2):
        assert not np.isin(first.index["content"], second.index["content"]).any()
    assert (len(sets["validation"]), len(sets["test"])) == (6, 6)
    record = finetune(llama, data, out=tmp_path / "b", max_steps=1, samples=0, **options)
    assert result.loss_before == pytest.approx(record["eval_loss_before"])


def test_the_command_prints_the_time_first_and_ends_with_a_command_that_runs(llama, tmp_path, jobs):
    rows = [{"it's": row["prompt"], "a; b": row["completion"]} for row in tiny.sums(40)]
    data = tiny.write_rows(tmp_path / "my $rows.jsonl", rows)
    flags = ["--prompt-column", "it's", "--completion-column", "a; b", "--no-embeddings"]
    flags += ["--minutes", 0.2, "--trials", 3, "--seeds", 3, "--optimizers", "absignsgd, adamw"]
    done = thalweg("compare", llama, data, "--out", out := tmp_path / "o ut", *flags)
    assert done.exit_code == 0, done.stderr
    assert done.stderr.startswith("Total time: 2 min of training (12 runs of 12 s)")
    saved = json.loads((out / "comparison.json").read_text())
    for line, (name, arm) in zip(done.stdout.splitlines()[1:], saved["arms"].items(), strict=False):
        assert line.startswith(name) and arm["verdict"] in line and " MiB" in line
        assert f"{arm['means']['test']:.5g}" in line
    better = saved["arms"]["adamw"]["verdict"] == "better"
    assert saved["recommended"] == ("adamw" if better else "absignsgd")
    assert thalweg(*shlex.split(done.stdout.splitlines()[-1])[1:]).exit_code == 0
    used = json.loads((out / "tuned/run.json").read_text())["settings"]
    assert (used["optimizer"], used["embeddings"]) == (saved["recommended"], False)
    assert (used["epochs"], used["minutes"]) == (1, None) and "--lr" not in saved["command"]
    assert (
        json.loads(thalweg("compare", llama, data, "--out", out, *flags, "--json").stdout) == saved
    )


@pytest.mark.parametrize(
    ("losses", "choice"), [((3, 1, 2), "lora"), ((3, 2, 1), "adamw"), ((1, 1, 2), "layerwise")]
)
def test_only_an_optimizer_shown_to_be_better_replaces_the_baseline(
    llama, rows_file, tmp_path, jobs, monkeypatch, losses, choice
):
    names = ["layerwise", "lora", "adamw"]

    def train(self, *_):
        loss = 10 + losses[names.index(self.config.optimizer)] * (1 + self.config.seed / 2**38)
        return {"validation": loss, "test": loss, "steps": 3, "peak_memory_bytes": 1, "notices": []}

    monkeypatch.setattr(_trial._Trial, "train", train)
    result = compare_optimizers(llama, rows_file, out=tmp_path / "a", optimizers=names, **SHORT)
    assert result.recommended == choice and f"--optimizer {choice}" in result.command
    assert "DID NOT IMPROVE" in str(result) and "fewer than 10 steps" in str(result)


def test_more_of_anything_repeats_nothing_and_other_settings_are_refused(
    llama, rows_file, tmp_path, jobs
):
    def run(**options):
        return compare_optimizers(llama, rows_file, out=tmp_path / "a", **SHORT | options)

    first = run(optimizers="layerwise")
    assert run(optimizers="layerwise") == first and len(jobs) == 5
    run(optimizers="layerwise,adamw", trials=3, seeds=3)
    assert len({json.dumps(job["settings"]) for job in jobs}) == len(jobs) >= 5 + 2 + 6
    with pytest.raises(ValueError, match=r"--minutes 0\.2, not 0\.1"):
        run(minutes=0.1)
    with pytest.raises(ValueError, match="over the model's"):
        run(max_length=10**6, force=True)
    assert run(optimizers="layerwise") == first
    assert run(optimizers="layerwise", minutes=0.1, force=True)["layerwise"].means["steps"] == 6
    tiny.write_rows(rows_file, tiny.sums(41))
    with pytest.raises(ValueError, match="other data"):
        run(minutes=0.1)


def test_lora_is_left_out_with_a_notice_where_peft_is_missing(
    llama, rows_file, tmp_path, jobs, monkeypatch
):
    monkeypatch.setitem(sys.modules, "peft", None)
    options = SHORT | {"out": tmp_path / "a"}
    with pytest.raises(ImportError, match=r"thalweg\[lora\]"):
        compare_optimizers(llama, rows_file, optimizers="lora", **options)
    result = compare_optimizers(llama, rows_file, optimizers="lora,adamw", **options)
    assert list(result) == ["adamw"] and "Leaving out lora" in str(result)


def test_an_optimizer_that_does_not_fit_fails_alone(llama, rows_file, tmp_path, jobs, monkeypatch):
    def load(self, *args, real=_trial._Trial.load):
        if self.config.optimizer == "adamw":
            raise TrainingError("Out of memory.")
        return real(self, *args)

    options = SHORT | {"out": tmp_path / "a", "optimizers": "layerwise,adamw"}
    with monkeypatch.context() as patch:
        patch.setattr(_trial._Trial, "load", load)
        assert "adamw failed: Out of memory." in str(
            compare_optimizers(llama, rows_file, **options)
        )
    assert compare_optimizers(llama, rows_file, retry_failed=True, **options)["adamw"].scores


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--optimizers", "sgd"], "'sgd'"),
        (["--seeds", 1], "--seeds"),
        (["--minutes", 0], "--minutes"),
        (["--eval-rows", 0], "--eval-rows"),
        (["--eval-rows", 30], "too few different rows"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(llama, rows_file, tmp_path, flags, words):
    done = thalweg("compare", llama, rows_file, "--out", tmp_path / "a", "--minutes", 1, *flags)
    assert (done.exit_code, done.stdout) == (2, "") and words in done.stderr.splitlines()[-1]
    assert not (tmp_path / "a").exists()


def test_a_folder_of_other_files_or_inside_the_data_is_refused(llama, rows_file, tmp_path):
    (out := tmp_path / "a").mkdir()
    (out / "report.html").write_text("mine")
    for data, words in ((rows_file, "not empty"), (tmp_path, "lies inside")):
        with pytest.raises(ValueError, match=words):
            compare_optimizers(llama, data, out=out, minutes=1)
    assert [path.read_text() for path in out.iterdir()] == ["mine"]


def test_real_processes_survive_a_kill_and_each_has_its_own_peak(llama, rows_file, tmp_path):
    out, flags = tmp_path / "a", ["--optimizers", "layerwise", "--trials", 1, "--seeds", 2]
    arguments = ["compare", llama, rows_file, "--out", out, "--minutes", 0.01, *flags]
    parent, journal = processes.start("-m", "thalweg", *arguments), out / "journal.jsonl"
    processes.wait_for(lambda: journal.exists() and journal.read_text().count("\n") == 2, parent)
    processes.wait_for(psutil.Process(parent.pid).children, parent)
    workers, before = psutil.Process(parent.pid).children(), journal.read_text()
    parent.kill()
    processes.finish(parent)
    while any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers):
        time.sleep(0.05)
    ballast = np.ones(2**27)
    arm = json.loads(thalweg(*arguments, "--json").stdout)["arms"]["layerwise"]
    assert journal.read_text().startswith(before) and journal.read_text().count("\n") == 4
    assert not arm["failures"]
    assert tiny.DEVICE.type != "cpu" or 0 < arm["means"]["peak_memory_bytes"] < ballast.nbytes


@pytest.mark.parametrize(
    ("ending", "kind", "words"),
    [
        (f"os.kill(os.getpid(), {signal.SIGKILL})", RuntimeError, "lack of memory"),
        (f"os.kill(os.getpid(), {signal.SIGTERM})", KeyboardInterrupt, "resumes"),
        ("raise SystemExit('last words')", RuntimeError, "code 1: last words"),
    ],
)
def test_a_process_that_dies_is_told_from_one_that_is_stopped(
    tmp_path, monkeypatch, ending, kind, words
):
    (tmp_path / "torch.py").write_text(f"import os\nprint('noise')\n{ending}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(kind, match=words):
        _process.run_in_subprocess({}, print)
