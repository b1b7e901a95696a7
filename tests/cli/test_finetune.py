import dataclasses
import inspect
import json
import shlex

import pytest
from typer.testing import CliRunner

from tests import processes, tiny
from thalweg.cli._app import app
from thalweg.cli._finetune import command
from thalweg.finetune import finetune, preview
from thalweg.finetune._config import FinetuneConfig


def thalweg(*arguments):
    return CliRunner().invoke(app, ["finetune", *map(str, arguments)])


def test_the_flags_and_both_functions_have_the_same_options_and_defaults():
    names = {field.name for field in dataclasses.fields(FinetuneConfig)}
    seen = []
    for function in (command, finetune, preview):
        given = inspect.signature(function).parameters
        assert given.keys() - {"context", "config", "dry_run", "as_json", "on_step"} == names
        defaults = {name: given[name].default for name in names} | {"out": None}
        seen.append(FinetuneConfig.from_arguments(**defaults | {"model": "m", "data": "d"}))
    assert seen[0] == seen[1] == seen[2]


def test_the_dry_run_prints_what_preview_returns(llama, rows_file):
    done = thalweg(llama, rows_file, "--dry-run", "--json")
    assert json.loads(done.stdout) == preview(llama, rows_file)


def test_the_terminal_marks_what_is_trained_and_obeys_no_text(llama, tmp_path):
    row = {"prompt": "[red]Q[/oops] :smile:", "completion": "\x1b[2JA", "\x1b]0;x": 1}
    done = thalweg(llama, tiny.write_rows(tmp_path / "[b].jsonl", [row]), "--dry-run")
    assert "[red]Q[/oops] :smile:" in done.stdout
    assert "«\\x1b[2JA<|im_end|>»" in done.stdout
    assert "[b].jsonl" in done.stderr
    assert "\x1b" not in done.stdout + done.stderr


def test_a_run_prints_its_result_on_stdout_and_its_progress_on_stderr(llama, rows_file, tmp_path):
    done = thalweg(llama, rows_file, "--out", out := tmp_path / "out")
    record = json.loads((out / "run.json").read_text())
    assert done.exit_code == 0
    assert f"{record['eval_loss_after']:.4f} after" in done.stdout
    assert str(out / "report.html") in done.stdout
    assert f"lr {record['settings']['lr']:g} (auto)" in done.stderr
    assert "tokens/s" in done.stderr and "left" not in done.stdout
    assert f"{record['tokens_per_second']:,.0f} tokens/s" in done.stdout


def test_the_suggested_evaluation_scores_the_columns_that_were_trained(llama, tmp_path):
    rows = [{"prompt": f"Q{n}", "completion": "another answer", "short": f"{n}"} for n in range(6)]
    data, test = (tiny.write_rows(tmp_path / name, rows) for name in ("a.jsonl", "b.jsonl"))
    flags = ["--completion-column", "short", "--max-steps", 1, "--lr", 1e-4, "--samples", 0]
    done = thalweg(llama, data, "--eval-data", test, "--out", tmp_path / "out", *flags)
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("Score it"))
    suggested = shlex.split(line.partition(" thalweg ")[2])
    scored = json.loads(CliRunner().invoke(app, [*suggested, "--no-answers", "--json"]).stdout)
    record = json.loads((tmp_path / "out" / "run.json").read_text())
    assert scored["tokens"] == record["data"]["trained_tokens"]
    assert scored["loss"] == pytest.approx(record["eval_loss_after"], rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "words"), [([], "--out"), (["--dry-run"], "line 2"), (["--lr", "x"], "--lr")]
)
def test_bad_input_exits_2_with_one_line(llama, tmp_path, flags, words):
    (data := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{oops\n')
    done = thalweg(llama, data, *flags)
    assert (done.exit_code, done.stdout) == (2, "")
    assert words in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["-m", "thalweg", "finetune", "--help"], {"torch", "numpy", "transformers", "matplotlib"}),
        (["-m", "thalweg", "verify", "--list"], {"torch", "numpy", "scipy", "matplotlib"}),
        (["-c", "import thalweg.optim, thalweg.lm"], {"transformers", "matplotlib"}),
        (["-c", "import thalweg.compare, thalweg.batching"], {"torch", "matplotlib"}),
    ],
)
def test_only_what_is_needed_is_imported(arguments, absent):
    lines = processes.succeed("-X", "importtime", *arguments).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "thalweg" in loaded and not absent & loaded
