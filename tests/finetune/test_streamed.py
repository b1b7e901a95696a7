"""A streamed run gives the resident run's weights, in memory that does not grow with the model."""

import gc
import json

import pytest
import torch

from tests import emulated, processes, tiny
from tests.finetune import families
from tests.finetune.test_resume import CrashError, at_step, interrupted, snapshot
from thalweg.finetune import finetune, preview

MIB = 2**20
# Lean, since a resident run with room to spare may hold 16-bit weights in float32.
OPTIONS = {"max_steps": 3, "lr": 2e-3, "samples": 0, "memory": "lean", "export_anyway": True}


def assert_as_resident(source, data, folder, **options):
    records = {
        name: finetune(source, data, out=folder / name, strategy=name, **OPTIONS | options)
        for name in ("resident", "streamed")
    }
    assert [record["strategy"] for record in records.values()] == list(records)
    resident, streamed = (tiny.saved_weights(folder / name) for name in records)
    assert tiny.moved(tiny.saved_weights(source), streamed)
    assert not tiny.moved(resident, streamed)
    for record in records.values():
        del record["files"]["run.yaml"]  # It names the strategy.
    for key in ("eval_loss_before", "eval_loss_after", "samples", "files"):
        assert records["resident"][key] == records["streamed"][key]


# Tied and untied, renamed, fused and stacked tensors, float32 parts, and towers that stay behind.
@pytest.mark.parametrize(
    "family", ["gpt2", "gpt_neox", "mixtral", "deepseek_v3", "gemma3", "mamba"]
)
def test_each_kind_of_checkpoint_streams(family, rows_file, tmp_path):
    assert_as_resident(families.save(tmp_path / "source", family), rows_file, tmp_path)


@pytest.mark.parametrize("options", [{"optimizer": "lora"}, {"dtype": "bfloat16", "samples": 2}])
def test_lora_another_type_and_samples_stream(llama, rows_file, tmp_path, options):
    assert_as_resident(llama, rows_file, tmp_path, **options)


def test_pairs_stream(llama, tmp_path):
    rows = [
        {"prompt": r["prompt"], "chosen": r["completion"], "rejected": "No"} for r in tiny.sums(20)
    ]
    assert_as_resident(llama, tiny.write_rows(tmp_path / "a.jsonl", rows), tmp_path)


def test_a_crash_loses_only_the_steps_since_the_checkpoint(llama, rows_file, tmp_path):
    options, source = OPTIONS | {"max_steps": 12}, snapshot(llama)
    out = interrupted(llama, rows_file, tmp_path / "out", strategy="resident", **options)
    with pytest.raises(CrashError):
        finetune(llama, rows_file, out=out, strategy="streamed", on_step=at_step(9), **options)
    assert finetune(llama, rows_file, out=out, strategy="streamed", **options)["resumed_from"] == 5
    finetune(llama, rows_file, out=tmp_path / "whole", **options)
    assert not tiny.moved(tiny.saved_weights(out), tiny.saved_weights(tmp_path / "whole"))
    assert {path.name for path in out.iterdir()} == {p.name for p in (tmp_path / "whole").iterdir()}
    assert snapshot(llama) == source


def on_the_device(source, data, folder, optimizer):
    """Return each strategy's peak. The streamed run stops halfway, and resumes."""
    from tests.emulated import device

    # torch lets a weight's data move between the host and CUDA or MPS, and asks other devices.
    library = torch.library.Library("aten", "IMPL")
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
    options, peaks = OPTIONS | {"optimizer": optimizer, "max_steps": 6, "batch_size": 2}, []
    interrupted(source, data, folder / "streamed", strategy="streamed", **options)
    for name in ("streamed", "resident"):
        gc.collect()
        with device.watch():
            record = finetune(source, data, out=folder / name, strategy=name, **options)
            peaks.append(device.memory.peak)
        assert (record["strategy"], record["settings"]["device"]) == (name, "emu:0")
    return peaks


@pytest.mark.parametrize("optimizer", ["spectral", "lora"])
def test_a_device_holds_a_few_layers_and_trains_as_if_it_had_all(rows_file, tmp_path, optimizer):
    source = tiny.save(tmp_path / "source", layers=8, width=128, initializer_range=0.02)
    streamed, resident = emulated.call(on_the_device, source, rows_file, tmp_path, optimizer)
    start = tiny.saved_weights(source)
    layer = sum(t.nbytes for name, t in start.items() if ".layers.0." in name)
    assert streamed < resident - 4 * layer
    ends = [tiny.saved_weights(tmp_path / name) for name in ("streamed", "resident")]
    assert tiny.moved(start, ends[0]) == tiny.moved(start, ends[1]) != set()
    assert tiny.share_apart(*ends, 1e-5) < 1e-3


def test_what_cannot_stream_is_refused_by_name(llama, rows_file, tmp_path):
    with pytest.raises(ValueError, match="--optimizer adamw cannot train a streamed model"):
        finetune(llama, rows_file, out=tmp_path / "out", optimizer="adamw", strategy="streamed")
    with pytest.raises(ValueError, match="several under torchrun shard"):
        preview(llama, rows_file, strategy="sharded")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="is about a whole process")
def test_a_real_process_keeps_a_budget_below_what_its_weights_need(rows_file, tmp_path):
    model = tiny.save(tmp_path / "model", width=768, layers=20, initializer_range=0.02)
    flags = ("--memory", "820MiB", "--max-steps", 1, "--batch-size", 1, "--samples", 0, "--json")
    flags += ("--eval-rows", 1, "--lr", 1e-4)
    command = ("-m", "thalweg", "finetune", model, rows_file, "--out", tmp_path / "out", *flags)
    record = json.loads(processes.succeed(*command, cold=True).stdout)
    assert record["strategy"] == "streamed" and record["weight_bytes"] > 400 * MIB
    assert record["peak_memory_bytes"] <= 820 * MIB
    assert record["eval_loss_after"] < record["eval_loss_before"]
