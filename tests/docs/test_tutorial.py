"""The tutorial runs from top to bottom, on a tiny model in place of the one from the hub."""

import json
import re
import shlex
from pathlib import Path

import gguf
from typer.testing import CliRunner

from tests import tiny
from tests.docs.pages import ROOT, blocks
from tests.docs.test_code import run
from thalweg.cli._app import app


def test_the_tutorial_runs(tmp_path, monkeypatch, quick_runs):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    text = re.sub(r"HuggingFaceTB/\S+", str(tiny.save(tmp_path / "tiny", layers=1)), text)
    run(text, "tutorial.md", {})
    printed = {}
    for block in blocks(text, "sh"):
        piped, _, command = block.code.partition("thalweg ")
        words, typed = shlex.split(command), " ".join(shlex.split(piped)[1:-1])
        done = CliRunner().invoke(app, words, input=typed, catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        printed[words[0]] = done.stdout
    answers = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    assert len(answers) == 20 and all(row["loss"] < row["baseline"]["loss"] for row in answers)
    assert "Exact match" in printed["evaluate"] and printed["chat"].strip()
    assert gguf.GGUFReader("tuned.gguf").tensors and Path("tuned.Modelfile").exists()
