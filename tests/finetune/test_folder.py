"""A run deletes only what it wrote, replaces no good model with a ruined one, and leaks no rows."""

import json
import os
import shlex
import shutil
import stat
import subprocess

import pytest
from safetensors.torch import save_file
from typer.testing import CliRunner

from tests import tiny
from tests.finetune.test_resume import interrupted, snapshot
from thalweg.cli._app import app
from thalweg.finetune import compare_optimizers, finetune

QUICK = {"max_steps": 2, "samples": 0}


def thalweg(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_force_removes_its_own_stale_shards_and_nothing_else(llama, rows_file, tmp_path):
    out, sharded = tmp_path / "out", tmp_path / "sharded"
    tiny.model().save_pretrained(sharded, max_shard_size=50_000)
    tiny.tokenizer().save_pretrained(sharded)
    first = finetune(sharded, rows_file, out=out, **QUICK)
    shards = sorted(name for name in first["files"] if name.startswith("model-"))
    mine = [write(out / name) for name in ("model-ema.safetensors", "notes.txt", shards[0])]
    (out / "config.json").chmod(0o640)
    second = finetune(llama, rows_file, out=out, force=True, seed=1, **QUICK)
    assert len(shards) > 1 and [path.read_text() for path in mine] == ["mine"] * 3
    left = {path.name for path in out.iterdir()} - {path.name for path in mine}
    assert left == {
        *second["files"],
        "run.json",
        "report.html",
        "metrics.jsonl",
        "eval.jsonl",
        ".gitignore",
    }
    assert stat.S_IMODE((out / "config.json").stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("checkpoint/plan.json", "in the way"),
        ("checkpoint/state.pt", "in the way"),
        (".draft/thesis.tex", "in the way"),
        ("eval.jsonl", "in the way"),
        ("adapter_config.json", "adapter"),
        ("model.safetensors.index.json", "would be loaded"),
        ("additional_chat_templates/tools.jinja", "would be loaded"),
    ],
)
def test_a_file_of_the_users_that_is_in_the_way_is_refused_and_kept(
    llama, rows_file, tmp_path, name, words
):
    write(tmp_path / "out" / name, '{"version": 1}')
    before = snapshot(tmp_path / "out")
    with pytest.raises(ValueError, match=words):
        finetune(llama, rows_file, out=tmp_path / "out", force=True, **QUICK)
    assert snapshot(tmp_path / "out") == before


def test_a_file_put_beside_a_checkpoint_outlives_it(llama, rows_file, tmp_path):
    mine = write(interrupted(llama, rows_file, tmp_path / "out") / "checkpoint/notes.txt")
    finetune(llama, rows_file, out=tmp_path / "out", max_steps=12)
    assert list(mine.parent.iterdir()) == [mine]


@pytest.mark.parametrize("eval_rows", [4, 0])
def test_a_ruined_run_leaves_the_earlier_result_and_can_be_exported(
    llama, rows_file, tmp_path, eval_rows
):
    out = tmp_path / "o ut"
    good = finetune(llama, rows_file, out=out, **QUICK)
    before = snapshot(out)
    flags = ("--lr", 5, "--max-steps", 4, "--eval-rows", eval_rows, "--samples", 0, "--force")
    done = thalweg("finetune", llama, rows_file, "--out", out, *flags)
    assert done.exit_code == 1 and "clearly worse" in done.stderr
    assert {path: kept for path, kept in snapshot(out).items() if path.parent == out} == before
    assert finetune(llama, rows_file, out=out, **QUICK) == good
    assert thalweg(*shlex.split(done.stderr.rpartition("run: thalweg")[2])).exit_code == 0
    record = json.loads((out / "run.json").read_text())
    assert (record["resumed_from"], record["settings"]["lr"]) == (4, 5)
    assert (out / "metrics.jsonl").read_text().count("\n") == 4
    assert not (out / "checkpoint").exists()


@pytest.mark.filterwarnings("ignore:.*non-finite")
@pytest.mark.parametrize("optimizer", ["spectral", "layerwise", "adamw"])
def test_a_gradient_left_out_under_a_finite_loss_is_counted(
    llama, rows_file, tmp_path, monkeypatch, optimizer
):
    from thalweg.finetune._strategies._resident import Resident

    def start(self, recipe, *, fresh, real=Resident.start):
        real(self, recipe, fresh=fresh)
        self.model.model.norm.weight.register_hook(lambda grad: grad * float("inf"))

    monkeypatch.setattr(Resident, "start", start)
    record = finetune(llama, rows_file, out=tmp_path / "out", optimizer=optimizer, **QUICK)
    tensors = len(tiny.saved_weights(llama)) if optimizer == "adamw" else 1
    assert (record["skipped_steps"], record["skipped_tensors"]) == (2, 2 * tensors)


def test_what_quotes_private_rows_is_private_and_ignored_by_git(llama, rows_file, tmp_path):
    rows_file.chmod(0o600)
    write((out := tmp_path / "out") / ".gitignore", "*.log")

    def check(quoting):
        subprocess.run(["git", "init", "-q", out], check=True)
        listed = ["git", "-C", out, "ls-files", "--others", "--exclude-from=.gitignore"]
        taken = subprocess.run(listed, check=True, capture_output=True, text=True).stdout.split()
        assert quoting and not {str(path.relative_to(out)) for path in quoting} & set(taken)
        assert not any(path.stat().st_mode & 0o077 for path in quoting)
        return taken

    interrupted(llama, rows_file, out, samples=1)
    check([out / "checkpoint", *(p for p in (out / "checkpoint").iterdir() if p.is_file())])
    finetune(llama, rows_file, out=out, max_steps=12, samples=1)
    taken = check([out / "run.json", out / "report.html"])
    assert {"model.safetensors", "config.json", ".gitignore"} <= set(taken)
    assert not any(b"What is 1" in (out / name).read_bytes() for name in taken)
    assert (out / ".gitignore").read_text().startswith("*.log\n")
    assert (out / "model.safetensors").stat().st_mode == (out / "metrics.jsonl").stat().st_mode


def edit_template(model):
    write(model / "chat_template.jinja", tiny.CHATML.replace("m.role", "m.role.upper()"))


def edit_one_weight(model):
    weights = {name: tensor.clone() for name, tensor in tiny.saved_weights(model).items()}
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1
    save_file(weights, model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("edit", "words"), [(edit_template, "template"), (edit_one_weight, "model")]
)
def test_a_changed_source_is_noticed(rows_file, tmp_path, edit, words, finished):
    # Large enough that a sample of the file would miss one weight.
    model = tiny.save(tmp_path / "model", width=384, layers=2)
    out = interrupted(model, rows_file, tmp_path / "out", max_steps=5, batch_size=1)
    options = {"out": out, "max_steps": 5, "batch_size": 1, "samples": 0, "export_anyway": True}
    if finished:
        finetune(model, rows_file, **options)
    edit(model)
    with pytest.raises(ValueError, match=f"holds a run with .*other.* {words}"):
        finetune(model, rows_file, **options)


def test_a_comparison_does_not_go_on_under_another_template(
    llama, rows_file, tmp_path, monkeypatch
):
    from thalweg.finetune._compare import _run, _trial

    monkeypatch.setattr(_run, "run_in_subprocess", _trial.work)
    model = shutil.copytree(llama, tmp_path / "model")
    options = {"out": tmp_path / "out", "minutes": 1e-4, "optimizers": "adamw", "trials": 1}
    compare_optimizers(model, rows_file, seeds=2, **options)
    edit_template(model)
    with pytest.raises(ValueError, match="another chat template"):
        compare_optimizers(model, rows_file, seeds=3, **options)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_finished_run_without_its_result_is_not_finished(llama, rows_file, tmp_path, name):
    finetune(llama, rows_file, out=tmp_path / "out", **QUICK)
    (tmp_path / "out" / name).unlink()
    with pytest.raises(ValueError, match=f"its {name} is gone"):
        finetune(llama, rows_file, out=tmp_path / "out", **QUICK)


def test_a_base_model_whose_files_are_links_into_the_folder_is_safe(llama, rows_file, tmp_path):
    out, base = shutil.copytree(llama, tmp_path / "out"), tmp_path / "base"
    base.mkdir()
    for path in out.iterdir():
        (base / path.name).symlink_to(path)
    before = snapshot(out)
    with pytest.raises(ValueError, match="holds the input"):
        finetune(base, rows_file, out=out, force=True, **QUICK)
    assert snapshot(out) == before


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "model.safetensors"])
@pytest.mark.parametrize("kind", ["link", "pipe"])
def test_a_link_or_a_pipe_is_not_replaced(llama, rows_file, tmp_path, name, kind):
    (out := tmp_path / "out").mkdir()
    mine = write(tmp_path / "mine")
    (out / name).symlink_to(mine) if kind == "link" else os.mkfifo(out / name)
    with pytest.raises(ValueError, match="not an ordinary file"):
        finetune(llama, rows_file, out=out, force=True, **QUICK)
    assert (out / name).is_symlink() or (out / name).is_fifo()
    assert mine.read_text() == "mine"


def test_runs_inside_their_data_folder_resume(llama, tmp_path):
    (data := tmp_path / "data").mkdir()
    tiny.write_rows(data / "rows.jsonl", tiny.sums(40))
    interrupted(llama, data, data / "runs/a")
    assert finetune(llama, data, out=data / "runs/b", **QUICK)["data"]["rows"] == 40
    assert finetune(llama, data, out=data / "runs/a", max_steps=12)["resumed_from"] == 5
    with pytest.raises(ValueError, match="is the input"):
        finetune(llama, data, out=data, force=True)


@pytest.mark.parametrize("text", ["[1]", '{"version": 1}', '{"version": 1, "identity": 3}', "\0"])
def test_a_foreign_record_is_no_finished_run(llama, rows_file, tmp_path, text):
    write(tmp_path / "out/run.json", text)
    done = thalweg("finetune", llama, rows_file, "--out", tmp_path / "out")
    assert done.exit_code == 2 and "is not empty" in done.stderr


@pytest.mark.parametrize("option", ["model", "data", "out", "eval_data", "chat_template"])
def test_a_looping_link_or_an_overlong_name_is_named(llama, rows_file, tmp_path, option):
    (loop := tmp_path / "loop").symlink_to(loop)
    for path in (loop, tmp_path / ("x" * 300)):
        with pytest.raises(ValueError, match="cannot be used"):
            finetune(**{"model": llama, "data": rows_file, "out": tmp_path / "o", option: path})
