"""What every command does with the paths that it is given."""

import os
import stat

import numpy as np
import pytest
from typer.testing import CliRunner

from thalweg.cli._app import app

SEESAW = "plan seesaw --batch-size 4 --total-samples 400"
WRITERS = [
    "sparsify edges.txt {} --budget 20",
    "neighbors table.csv {} -k 1",
    "complete table.csv {}",
    SEESAW + " --out {}",
]
READERS = [
    "sparsify {} out --budget 20",
    "neighbors {} out",
    "neighbors table.csv out --queries {}",
    "complete {} out",
    "plan switch {} --total-samples 9 --pilot-batch 1",
    "plan switch table.csv --total-samples 9 --pilot-batch {}",
]


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edges.txt").write_text("a b\nb c\nc a\n")
    np.savetxt("table.csv", np.random.default_rng(0).normal(size=(8, 3)), delimiter=",")
    (tmp_path / "loop").symlink_to("loop")


@pytest.mark.parametrize("path", ["loop", "loop/x", "x" * 300, "table.csv/x", "~no-such-user/x"])
@pytest.mark.parametrize(
    "command", [*WRITERS, *READERS, SEESAW + " --plot {}/p.png", "verify seesaw --report {}"]
)
def test_a_path_that_cannot_be_used_gives_one_message(tmp_path, command, path):
    done = run(command.format(path) + " --force")
    assert done.exit_code == 2 and done.stderr.count("Error: ") == 1
    assert sorted(each.name for each in tmp_path.iterdir()) == ["edges.txt", "loop", "table.csv"]


@pytest.mark.parametrize("command", WRITERS[:3])
def test_an_output_is_as_private_as_the_input_that_it_quotes(tmp_path, command):
    for name in ("edges.txt", "table.csv"):
        (tmp_path / name).chmod(0o600)
    assert run(command.format("out")).exit_code == 0
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o600


@pytest.mark.parametrize("command", WRITERS)
def test_force_keeps_a_link_a_mode_and_a_pipe(tmp_path, command):
    (real := tmp_path / "real").touch(0o640)
    (tmp_path / "link").symlink_to("real")
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link", "pipe"):
        assert run(command.format(name) + " --force").exit_code == 0
    assert (tmp_path / "link").is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o640
    assert (tmp_path / "pipe").is_fifo() and os.read(reader, 9999) == real.read_bytes() != b""
    os.close(reader)
