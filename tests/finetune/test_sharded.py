"""Sharded runs on real processes give one process's weights, and resume on any number."""

import json

import pytest

from tests import processes, tiny
from tests.finetune.sharded_ranks import OPTIONS, stop
from tests.finetune.test_run import stock_loss
from thalweg.finetune import export, finetune


def test_two_and_three_processes_train_as_one_does(model_folder, rows_file, tmp_path):
    model = model_folder("qwen3")
    alone = finetune(model, rows_file, out=tmp_path / "alone", **OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        finetune(model, rows_file, out=tmp_path / "from-one", on_step=stop, **OPTIONS)
    export(tmp_path / "from-one", tmp_path / "early-one")
    for ranks in (2, 3):
        processes.succeed(
            "-m", "tests.finetune.sharded_ranks", model, rows_file, tmp_path, ranks=ranks
        )
    assert len(list((tmp_path / "to-one/checkpoint/shards").glob("state-*/*.safetensors"))) == 2
    assert export(tmp_path / "to-one", tmp_path / "early")["step"] == 3
    early = tiny.saved_weights(tmp_path / "early")
    assert tiny.share_apart(early, tiny.saved_weights(tmp_path / "early-one"), 2e-5) < 2e-3
    finetune(model, rows_file, out=tmp_path / "to-one", **OPTIONS)

    wanted = tiny.saved_weights(tmp_path / "alone")
    for name in ("whole", "to-three", "to-one", "from-one"):
        record = json.loads((tmp_path / name / "run.json").read_text())
        assert record["strategy"] == ("resident" if name == "to-one" else "sharded")
        assert record["resumed_from"] == (None if name == "whole" else 3)
        assert record["eval_loss_after"] == pytest.approx(alone["eval_loss_after"], rel=1e-4)
        assert record["samples"] == alone["samples"] and record["chat"] is not None
        assert tiny.share_apart(wanted, tiny.saved_weights(tmp_path / name), 2e-5) < 2e-3
        assert not (tmp_path / name / "checkpoint").exists()


def test_a_tied_bf16_model_is_sharded_by_the_command(model_folder, rows_file, tmp_path):
    model, options = model_folder(dtype="bfloat16"), {"max_steps": 3, "lr": 5e-3, "samples": 0}
    alone = finetune(model, rows_file, out=tmp_path / "one", **options)
    flags = ("--max-steps", 3, "--lr", 5e-3, "--samples", 0, "--strategy", "sharded", "--json")
    command = ("-m", "thalweg", "finetune", model, rows_file, "--out", tmp_path / "two", *flags)
    record = json.loads(processes.succeed(*command, ranks=2).stdout)
    assert record["eval_loss_after"] == pytest.approx(alone["eval_loss_after"], abs=0.03)
    assert stock_loss(tmp_path / "two", tiny.sums(8)) < stock_loss(model, tiny.sums(8)) - 0.5
