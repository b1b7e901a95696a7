"""The memory budget changes a run's speed, and not what it learns."""

import dataclasses
import re

import pytest
import torch
import transformers

from tests import processes, tiny
from tests.finetune.test_resume import interrupted
from thalweg.finetune import finetune, preview
from thalweg.finetune._config import OPTIMIZERS, FinetuneConfig
from thalweg.finetune._optimizers._specs import SPECS
from thalweg.finetune._planner import _hardware, _placement
from thalweg.finetune._planner._hardware import Hardware
from thalweg.finetune._planner._placement import MIB, Placement, Workload
from thalweg.finetune._planner._shapes import ModelShapes
from thalweg.lm import Batching

CPU = Hardware(True, False, 440 * MIB, 64_000 * MIB, 32_000 * MIB)


@pytest.fixture(scope="module")
def workload():
    """Eight rows of 256 tokens on a model of SmolLM2-135M's shapes."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
        )
    ids = torch.arange(8 * 256).view(8, 256)
    return Workload(
        ModelShapes.of(model), torch.bfloat16, 2, (ids, ids), 1, Batching.expected(model)
    )


def place(workload, hardware=CPU, **options):
    config = FinetuneConfig.from_arguments(model="m", data="d", **options)
    return Placement.choose(config, hardware, workload)


@pytest.fixture
def tight(monkeypatch):
    """Makes lean as tight for a tiny model as it is for a real one."""
    monkeypatch.setattr(_placement, "_LEAN_LEAST", 0)


def test_every_optimizer_has_a_spec():
    assert list(SPECS) == list(OPTIMIZERS)


@pytest.mark.parametrize(
    ("given", "size"),
    [("24GB", 24 * 10**9), ("1300MiB", 1300 * MIB), ("1.5 gib", 1536 * MIB), ("8G", 8 * 10**9)],
)
def test_a_size_is_read_with_its_unit(given, size):
    for memory in (given, size):
        assert (
            FinetuneConfig.from_arguments(model="m", demo=True, memory=memory).memory_bytes == size
        )


def test_a_long_run_in_bf16_keeps_residuals_where_they_fit(workload):
    long, native = (
        dataclasses.replace(workload, steps=500),
        dataclasses.replace(CPU, bf16_products=True),
    )
    short, kept = place(workload, native), place(long, native)
    assert kept.residuals and not short.residuals and not kept.rounding_adds_up
    assert kept.memory_bytes - short.memory_bytes == pytest.approx(
        workload.shapes.parameters, abs=2
    )
    assert place(long).wide and not place(long).residuals
    assert not place(long, native, optimizer="lora").residuals
    tight = [place(long, native, memory=f"{budget}MiB") for budget in range(1000, 1600, 50)]
    assert all(one.fits and one.residuals != one.rounding_adds_up for one in tight)
    assert {one.residuals for one in tight} == {False, True}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_budget_is_kept_or_refused_with_one_that_would_do(workload, optimizer):
    for budget in range(600, 6000, 150):
        placement = place(workload, optimizer=optimizer, memory=f"{budget}MiB")
        if (shortfall := placement.shortfall()) is None:
            assert placement.memory_bytes <= budget * MIB
            continue
        least = int(re.search(r"give --memory (\d+)MiB", shortfall)[1])
        assert place(workload, optimizer=optimizer, memory=f"{least}MiB").shortfall() is None
        assert place(workload, optimizer=optimizer, memory=f"{least - 10}MiB").shortfall()
    assert shortfall is None


def test_a_falling_budget_gives_things_up_and_auto_takes_only_what_helps(workload):
    plans = [place(workload, memory=f"{size}MiB").describe() for size in (8000, 3000, 1300, 1050)]
    assert [plan["weight_dtype"] for plan in plans] == ["float32"] * 2 + ["bfloat16"] * 2
    recomputed = [plan["recomputed_layers"] for plan in plans]
    assert 0 == recomputed[0] < recomputed[1] < recomputed[3] == 30
    assert plans[1]["micro_batch_size"] == 8 > plans[3]["micro_batch_size"]
    assert place(workload).memory_bytes == plans[0]["memory_bytes"] < 5000 * MIB
    assert place(workload, memory="lean").memory_bytes <= plans[3]["memory_bytes"]


def test_bf16_products_go_by_the_processor_and_the_weights(workload):
    fast = dataclasses.replace(CPU, bf16_products=True)
    plan = place(workload, fast).describe()
    assert plan["weight_dtype"] == plan["product_dtype"] == "bfloat16"
    wide = dataclasses.replace(workload, dtype=torch.float32)
    assert place(wide, fast).describe()["product_dtype"] == "float32"


def test_advice_on_a_shortfall_names_only_what_would_help(workload):
    assert "lower --max-length" not in place(workload, memory="600MiB").shortfall()
    assert (
        "default optimizer" not in place(workload, optimizer="adamw", memory="600MiB").shortfall()
    )
    assert "default optimizer" in place(workload, optimizer="adamw", memory="1200MiB").shortfall()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_lean_and_auto_train_the_same_model(llama, rows_file, tmp_path, tight, optimizer):
    options = {"optimizer": optimizer, "max_steps": 4, "samples": 0}
    lean, auto = (
        finetune(llama, rows_file, out=tmp_path / memory, memory=memory, **options)
        for memory in ("lean", "auto")
    )
    assert lean["settings"]["micro_batch_size"] < auto["settings"]["micro_batch_size"] == 8
    assert (lean["recomputed_layers"], auto["recomputed_layers"]) == (3, 0)
    assert all(lean["settings"][name] == auto["settings"][name] for name in ("batch_size", "lr"))
    weights = (tiny.saved_weights(tmp_path / memory) for memory in ("lean", "auto"))
    assert tiny.share_apart(*weights, 1e-5) < 2e-3


@pytest.mark.parametrize(("first", "then"), [("auto", "lean"), ("lean", "auto")])
def test_a_run_resumes_under_another_budget(model_folder, rows_file, tmp_path, tight, first, then):
    model, options = model_folder(dtype="bfloat16"), {"max_steps": 12, "samples": 0, "lr": 2e-3}
    interrupted(model, rows_file, tmp_path / "out", memory=first, **options)
    resumed = finetune(model, rows_file, out=tmp_path / "out", memory=then, **options)
    unbroken = finetune(model, rows_file, out=tmp_path / "unbroken", **options)
    assert resumed["resumed_from"] == 5
    assert resumed["eval_loss_after"] == pytest.approx(unbroken["eval_loss_after"], abs=0.02)


@pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="is about a CPU's products")
@pytest.mark.parametrize("optimizer", ["spectral", "lora"])
def test_bf16_products_learn_as_float32_ones_do(
    model_folder, rows_file, tmp_path, monkeypatch, optimizer
):
    records, options = [], {"optimizer": optimizer, "max_steps": 6, "lr": 5e-3, "samples": 0}
    for has in (False, True):
        monkeypatch.setattr(_hardware, "cpu_has_bf16_products", lambda has=has: has)
        model, out = model_folder(dtype="bfloat16"), tmp_path / str(has)
        records.append(finetune(model, rows_file, out=out, **options))
    assert [record["product_dtype"] for record in records] == ["float32", "bfloat16"]
    falls = [record["eval_loss_before"] - record["eval_loss_after"] for record in records]
    assert falls[0] > 0.2 and falls[1] == pytest.approx(falls[0], rel=0.1)


def test_a_short_run_gets_a_smaller_batch_and_so_enough_steps(llama, rows_file):
    found = [preview(llama, rows_file, epochs=epochs) for epochs in (0.25, 1, 10)]
    assert [(one["batch_size"], one["steps"]) for one in found] == [(1, 9), (2, 18), (8, 50)]


@pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="is about a whole process")
def test_a_real_process_stays_under_its_budget(tmp_path):
    model = tiny.save(tmp_path / "model", width=128, layers=16)
    rows = [{"text": f"{n} " + "the user and the assistant? " * 16} for n in range(80)]
    data, flags = (
        tiny.write_rows(tmp_path / "a.jsonl", rows),
        ["--batch-size", 32, "--max-steps", 2],
    )
    assert preview(model, data, batch_size=32, max_steps=2)["memory_bytes"] > 900 * MIB
    command = ["-m", "thalweg", "finetune", model, data, "--out", tmp_path / "out", *flags]
    done = processes.succeed(*command, "--memory", "750MiB", "--samples", 0, "--json", cold=True)
    assert int(re.search(r'"peak_memory_bytes": (\d+)', done.stdout)[1]) <= 750 * MIB
