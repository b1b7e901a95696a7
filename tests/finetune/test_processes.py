"""Runs on two real processes."""

import json

import pytest

from tests import processes, tiny
from thalweg.finetune import finetune
from thalweg.finetune._config import OPTIMIZERS


@pytest.mark.whole
def test_every_optimizer_shares_the_batch_and_resumes_exactly(
    llama, rows_file, tmp_path, blank_plots
):
    processes.succeed("-m", "tests.finetune.ranks", llama, rows_file, tmp_path, ranks=2)
    for optimizer in OPTIMIZERS:
        two, one = tmp_path / optimizer, tmp_path / f"{optimizer}-alone"
        resumed = tiny.saved_weights(tmp_path / f"{optimizer}-resumed")
        assert not tiny.moved(tiny.saved_weights(two), resumed)
        options = {
            "optimizer": optimizer,
            "batch_size": 5,
            "lr": 3e-4,
            "max_steps": 4,
            "samples": 0,
        }
        alone = finetune(llama, rows_file, out=one, **options)
        shared = json.loads((two / "run.json").read_text())
        assert shared["eval_loss_before"] == pytest.approx(alone["eval_loss_before"])
        assert shared["eval_loss_after"] < shared["eval_loss_before"]
        losses = [[line["loss"] for line in processes.metrics(run)] for run in (one, two)]
        apart = tiny.share_apart(tiny.saved_weights(one), tiny.saved_weights(two), 1e-5)
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)
        assert apart < 1e-3
    assert finetune(llama, rows_file, out=two, **options) == shared
    found = json.loads((tmp_path / "auto/run.json").read_text())["lr_search"]
    alone = finetune(llama, rows_file, out=tmp_path / "auto-alone", batch_size=4, samples=0)
    assert found["best"] == pytest.approx(alone["lr_search"]["best"], rel=0.1)


def test_the_command_speaks_once_and_a_tie_moves_nothing(model_folder, rows_file, tmp_path):
    model, out = model_folder(), tmp_path / "out"
    flags = ("--out", out, "--max-steps", 1, "--lr", 0.01, "--optimizer", "layerwise", "--json")
    flags += ("--reduce", "vote")
    done = processes.succeed(
        "-m", "thalweg", "finetune", model, rows_file, *flags, ranks=2, cold=True
    )
    assert json.loads(done.stdout) == json.loads((out / "run.json").read_text())
    assert done.stderr.count("With two processes, --reduce vote ties") == 1
    name = "model.layers.1.mlp.up_proj.weight"
    still = tiny.saved_weights(model)[name] == tiny.saved_weights(out)[name]
    assert 0.05 < still.float().mean() < 0.6
    options = {"max_steps": 1, "lr": 0.01, "optimizer": "layerwise", "reduce": "vote"}
    with pytest.raises(ValueError, match="processes 2, not 1"):
        finetune(model, rows_file, out=out, **options)


def test_bad_input_ends_every_process_with_one_message(llama, tmp_path):
    (data := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{oops\n')
    done = processes.run("-m", "thalweg", "finetune", llama, data, "--out", tmp_path / "o", ranks=2)
    assert done.returncode != 0
    assert done.stderr.count("a.jsonl, line 2") == 1
