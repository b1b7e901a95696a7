"""--instant. Run on two ranks, this file stops and resumes a run."""

import signal
import sys
from pathlib import Path

import pytest
import torch

from tests import processes, tiny
from thalweg.finetune import finetune, preview

OPTIONS = {"optimizer": "adamw", "max_steps": 8, "batch_size": 4, "samples": 0}


def whole_and_resumed(model, data, out):
    """Stop inside the calibration, and again after it."""
    record = finetune(model, data, out=out / "whole", instant=True, **OPTIONS)

    def stop(now):
        if now["step"] in (3, 6):
            signal.raise_signal(signal.SIGTERM)

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            finetune(model, data, out=out / "cut", instant=True, on_step=stop, **OPTIONS)
    assert finetune(model, data, out=out / "cut", instant=True, **OPTIONS)["resumed_from"] == 6
    assert not tiny.moved(*(tiny.saved_weights(out / name) for name in ("whole", "cut")))
    return record


def test_it_prints_its_audit_learns_and_resumes_exactly(
    model_folder, rows_file, tmp_path, blank_plots, caplog
):
    model = model_folder("gpt2", dtype="bfloat16")
    with caplog.at_level("INFO"):
        record = whole_and_resumed(model, rows_file, tmp_path)
    assert "median cosine  worst" in caplog.text and "median cosine of" in " ".join(
        record["notices"]
    )
    assert record["eval_loss_after"] < record["eval_loss_before"]
    finetune(model, rows_file, out=tmp_path / "plain", **OPTIONS)
    plain, ours = ([m["loss"] for m in processes.metrics(tmp_path / n)] for n in ("plain", "whole"))
    # Only the plain run packs its rows, and with bf16 products that rounds differently.
    assert plain[0] == pytest.approx(ours[0], rel=1e-4)
    assert plain[1:] != pytest.approx(ours[1:], rel=1e-4)


def test_on_two_processes_each_resumes_with_its_own_bases(llama, rows_file, tmp_path):
    processes.succeed("-m", "tests.finetune.test_instant", llama, rows_file, tmp_path, ranks=2)


def test_it_is_forecast_and_only_for_adamw(llama, rows_file):
    plain, ours = (preview(llama, rows_file, instant=on, **OPTIONS) for on in (False, True))
    assert ours["memory_bytes"] > plain["memory_bytes"]
    with pytest.raises(ValueError, match="--instant is for --optimizer adamw"):
        preview(llama, rows_file, instant=True)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    whole_and_resumed(*map(Path, sys.argv[1:]))
