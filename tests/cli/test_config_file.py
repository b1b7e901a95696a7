"""``thalweg finetune --config``."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from tests import tiny
from tests.docs.test_commands import parse
from thalweg.cli._app import app
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._config_file import as_yaml, read_options


@pytest.fixture
def run(tmp_path, llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "a.jsonl", tiny.sums(40))

    def run(text, flags="--dry-run --json", encoding="utf-8"):
        (tmp_path / "my.yaml").write_bytes(
            f"model: {llama}\ndata: a.jsonl\n{text}".encode(encoding)
        )
        return CliRunner().invoke(app, ["finetune", "--config", "my.yaml", *flags.split()])

    return run


def test_a_flag_wins_even_at_its_default_or_in_place_of_another_key(run):
    text = "epochs: 2e0\r\nbatch-size: 4\r\noptimizer: lora\r\n--max-length: ~\r\n"
    found = json.loads(run(text, encoding="utf-16").stdout)
    assert (found["steps"], found["optimizer"]) == (18, "lora")
    found = json.loads(run(text, "--dry-run --json --max-steps 3 --optimizer auto").stdout)
    assert (found["steps"], found["batch_size"], found["optimizer"]) == (3, 4, "spectral")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs: 2", "line 3: epocs is not an option. Did you mean epochs?"),
        ("learning_rate: 1e-4", "Did you mean lr?"),
        ("lr: 1\nlr: 2", "line 4: lr is given twice"),
        ("seed: 1.5", "seed must be a whole number, got '1.5'"),
        ("seesaw: maybe", "true or false"),
        ("out: {a: 1}", "out must be one value"),
        ("lr: [1\nseed: 2", "line 4: is not valid YAML"),
    ],
)
def test_a_fault_is_named_with_its_line(run, text, message):
    done = run(text)
    assert done.exit_code == 2 and message in done.stderr


def test_options_come_back_from_their_file_as_they_were(tmp_path):
    options = {"model": "007", "data": ["a: b", "no"], "data_weights": [1, 0.5], "revision": "1e5"}
    options |= {"lr": 1e-5, "embeddings": False, "prompt_column": "null", "report_to": "wandb"}
    config = FinetuneConfig.from_arguments(**options)
    (path := tmp_path / "run.yaml").write_text(as_yaml(config))
    assert FinetuneConfig.from_arguments(**read_options(path)) == config


def test_a_run_saves_its_own_file_and_prints_what_to_run_next(run, tmp_path, quick_runs):
    done = run("max_steps: 2\nlr: 1e-3\nno-embeddings: true\nsamples: 0", "--out first --force")
    assert "force" not in (tmp_path / "first/run.yaml").read_text()
    CliRunner().invoke(app, ["finetune", "--config", "first/run.yaml", "--out", "second"])
    first, second = (tiny.saved_weights(tmp_path / name) for name in ("first", "second"))
    assert not tiny.moved(first, second)
    commands = [shlex.split(line.partition(" thalweg ")[2]) for line in done.stdout.splitlines()]
    assert [words[0] for words in commands if words] == ["chat", "evaluate", "export"]
    for words in filter(None, commands):
        parse(words)
