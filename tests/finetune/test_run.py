"""Whole runs in this process, on tiny models."""

import itertools
import json
import lzma
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import processes, tiny
from thalweg.finetune import finetune, preview
from thalweg.finetune._config import OPTIMIZERS, FinetuneConfig
from thalweg.finetune._optimizers._adamw import RoundedAdamW
from thalweg.finetune._optimizers._specs import SPECS
from thalweg.finetune._planner import _hardware
from thalweg.finetune._strategies._resident import Resident
from thalweg.finetune._train import _objectives as _objective


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stock_loss(folder, rows):
    """The mean loss of the answers and their end tokens, by plain transformers."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, total, count = AutoTokenizer.from_pretrained(folder), 0.0, 0
    for row in rows:
        asked = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["completion"] + "<|im_end|>")["input_ids"]
        ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
        total, count = (
            total + model(ids, labels=labels).loss.item() * len(answer),
            count + len(answer),
        )
    return total / count


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_run_improves_and_reports_the_loss_of_the_folder_it_wrote(
    model_folder, rows_file, tmp_path, family, optimizer
):
    source = model_folder(family, dtype="bfloat16" if family in ("gpt2", "qwen3") else "float32")
    held_out, out = tiny.sums(46)[40:], tmp_path / "out"
    other = tiny.write_rows(tmp_path / "other.jsonl", held_out)
    options = {"optimizer": optimizer, "eval_data": other, "batch_size": 8, "samples": 1}
    record = finetune(source, rows_file, out=out, **options)
    assert record == json.loads((out / "run.json").read_text())
    assert record["eval_loss_after"] < record["eval_loss_before"]
    assert record["eval_loss_before"] == pytest.approx(stock_loss(source, held_out), rel=1e-4)
    assert record["eval_loss_after"] == pytest.approx(stock_loss(out, held_out), rel=1e-4)
    assert (record["steps"], record["resumed_from"], len(record["samples"])) == (5, None, 1)

    before, after = tiny.saved_weights(source), tiny.saved_weights(out)
    assert {k: v.dtype for k, v in before.items()} == {k: v.dtype for k, v in after.items()}
    matrices = {name for name, tensor in before.items() if tensor.ndim == 2}
    layers = {name for name in matrices if ".layers." in name or ".h." in name}
    assert tiny.moved(before, after) & matrices == (layers if optimizer == "lora" else matrices)
    assert [line["step"] for line in processes.metrics(out)] == [1, 2, 3, 4, 5]
    assert not {"checkpoint", ".lock", ".draft"} & {path.name for path in out.iterdir()}
    assert len({path.stat().st_mode for path in out.rglob("*") if path.is_file()}) == 1


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_the_result_has_learned_to_stop(model_folder, tmp_path, template):
    rows = [row | {"completion": "Yes"} for row in tiny.sums(16)]
    data, out = tiny.write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out"
    finetune(model_folder(template=template), data, out=out, lr=2e-2, max_steps=30, samples=0)
    tokenizer, model = AutoTokenizer.from_pretrained(out), AutoModelForCausalLM.from_pretrained(out)
    asked = [{"role": "user", "content": "What is 3 and 3?"}]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "Yes" + ("<|im_end|>" if template else "<|endoftext|>")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_micro_batch_changes_only_the_rounding(model_folder, rows_file, tmp_path, optimizer):
    for size in (3, 8):
        options = {"optimizer": optimizer, "batch_size": 8, "micro_batch_size": size, "samples": 0}
        finetune(model_folder("gpt2"), rows_file, out=tmp_path / str(size), **options)
    first, second = ([m["loss"] for m in processes.metrics(tmp_path / size)] for size in "38")
    assert first == pytest.approx(second, rel=1e-4)


def test_an_epoch_trains_each_row_once_and_the_rate_falls_to_zero(llama, rows_file, tmp_path):
    options = {"eval_rows": 0, "batch_size": 3, "epochs": 3, "lr": 1e-3}
    record = finetune(llama, rows_file, out=tmp_path / "out", **options)
    lines, planned = processes.metrics(tmp_path / "out"), preview(llama, rows_file, **options)
    assert record["steps"] == planned["steps"] == 42
    assert record["eval_loss_before"] is record["eval_loss_after"] is None
    for epoch in range(3):
        assert sum(line["tokens"] for line in lines[14 * epoch :][:14]) == planned["tokens"]
    rates = [line["lr"] for line in lines]
    assert rates[0] < rates[1] == 1e-3 and rates[1:] == sorted(rates[1:], reverse=True)
    assert 0 < rates[-1] < 3e-5


@pytest.mark.parametrize("strategy", ["resident", "streamed"])
@pytest.mark.parametrize("paired", [False, True])
def test_minutes_are_planned_by_the_pass_that_a_step_takes(
    llama, rows_file, tmp_path, monkeypatch, strategy, paired
):
    pairs = [{"prompt": f"Say {n}.", "chosen": f"{n}", "rejected": "No."} for n in range(12)]
    data = tiny.write_rows(tmp_path / "pairs.jsonl", pairs) if paired else rows_file
    timed, steps, real = [], [], Resident.forward
    monkeypatch.setattr(Resident, "forward", lambda *given: timed.append(real(*given)))
    options = {"minutes": 1e-4, "lr": 1e-3, "samples": 0, "strategy": strategy}
    finetune(llama, data, out=tmp_path / "out", on_step=steps.append, **options)
    assert timed[0] == pytest.approx(steps[0]["loss"], rel=1e-4)


def test_with_minutes_the_rate_follows_the_clock(llama, rows_file, tmp_path):
    steps = []
    finetune(llama, rows_file, out=tmp_path / "out", minutes=0.02, lr=1e-3, on_step=steps.append)
    assert steps[-1]["done"] == 1
    for earlier, step in itertools.pairwise(steps):
        if earlier["done"] > 0.03:
            assert step["lr"] == pytest.approx(1e-3 * (1 - earlier["done"]) / 0.97)


@pytest.mark.parametrize("optimizer", ["spectral", "layerwise", "absignsgd", "adamw"])
def test_no_embeddings_leaves_them_alone(llama, rows_file, tmp_path, optimizer):
    finetune(llama, rows_file, out=tmp_path / "o", optimizer=optimizer, embeddings=False, samples=0)
    before, after = tiny.saved_weights(llama), tiny.saved_weights(tmp_path / "o")
    assert tiny.moved(before, after) == {name for name in before if "layers" in name}


def test_no_embeddings_holds_for_a_model_without_a_list_of_layers():
    model = torch.nn.Sequential(torch.nn.Embedding(4, 2), torch.nn.Linear(2, 2))
    config = FinetuneConfig.from_arguments(model="m", data="d", embeddings=False)
    SPECS["adamw"].build(model, config, 2)
    assert [p.requires_grad for p in model.parameters()] == [False, True, True]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_no_optimizer_loses_small_updates_to_bfloat16(model_folder, rows_file, tmp_path, optimizer):
    source = model_folder(dtype="bfloat16")
    start, changes = tiny.saved_weights(source), []
    for dtype in ("float32", "bfloat16"):
        options = {"optimizer": optimizer, "lr": 3e-5, "max_steps": 8, "dtype": dtype, "samples": 0}
        finetune(source, rows_file, out=tmp_path / dtype, **options)
        end = tiny.saved_weights(tmp_path / dtype)
        large = {name: (w.abs() > 0.06) & (w.abs() < 0.5) for name, w in start.items()}
        changes.append(torch.cat([(end[n].float() - start[n].float())[large[n]] for n in start]))
    exact, rounded = changes
    assert rounded @ exact / (exact @ exact) == pytest.approx(1, abs=0.35)


def test_our_adamw_is_torchs_in_float32():
    results = []
    for make in (lambda p: RoundedAdamW(p, 1e-2, seed=0), lambda p: torch.optim.Adam(p, 1e-2)):
        model = tiny.model()
        optimizer = make(model.parameters())
        for step in range(3):
            model(**tiny.batch(step)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(tiny.weights(model))
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


def test_a_run_too_short_for_depth_takes_cyclic(llama, rows_file, tmp_path, caplog):
    for steps, order in ((4, "cyclic"), (12, "depth")):
        options = {"optimizer": "absignsgd", "max_steps": steps, "samples": 0}
        record = finetune(llama, rows_file, out=tmp_path / order, **options)
        assert record["settings"]["order"] == order
    assert caplog.text.count("Using --order cyclic") == 1


def test_a_run_that_got_worse_says_so_loudly(llama, rows_file, tmp_path, caplog):
    finetune(llama, rows_file, out=tmp_path / "out", lr=30.0, max_steps=2, export_anyway=True)
    assert "DID NOT IMPROVE" in caplog.text
    assert "DID NOT IMPROVE" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore:.*non-finite")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_bad_loss_skips_its_step_and_many_stop_the_run(
    llama, rows_file, tmp_path, monkeypatch, optimizer
):
    real = _objective.causal_lm_loss
    monkeypatch.setattr(_objective, "causal_lm_loss", lambda *a, **k: real(*a, **k) + torch.inf)
    options = {"optimizer": optimizer, "max_steps": 5, "samples": 0}
    record = finetune(llama, rows_file, out=tmp_path / "a", **options)
    assert record["skipped_steps"] == 5 and record["skipped_tensors"] >= 5
    assert not tiny.moved(tiny.saved_weights(llama), tiny.saved_weights(tmp_path / "a"))
    with pytest.raises(RuntimeError, match=r"not finite for 10 steps.*--lr"):
        finetune(llama, rows_file, out=tmp_path / "b", optimizer=optimizer, epochs=3, samples=0)


def test_running_out_of_memory_halves_the_micro_batch(llama, rows_file, tmp_path, monkeypatch):
    options, real = (
        {"optimizer": "absignsgd", "max_steps": 5, "samples": 0},
        _objective.causal_lm_loss,
    )
    finetune(llama, rows_file, out=tmp_path / "small", micro_batch_size=2, **options)

    def cramped(model, ids, *arguments, **keywords):
        loss = real(model, ids, *arguments, **keywords)
        if len(ids) > 2:
            loss.backward()
            torch.empty(2**60, dtype=torch.uint8, device=ids.device)
        return loss

    monkeypatch.setattr(_objective, "causal_lm_loss", cramped)
    record = finetune(llama, rows_file, out=tmp_path / "halved", micro_batch_size=8, **options)
    assert record["settings"]["micro_batch_size"] == 2
    assert not tiny.moved(*(tiny.saved_weights(tmp_path / name) for name in ("small", "halved")))
    with pytest.raises(RuntimeError, match=r"Out of memory.*--memory lean"):
        finetune(llama, rows_file, out=tmp_path / "spectral", max_steps=5, samples=0)


def quantise(folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})


def drop_a_weight(folder):
    weights = {
        k: v.clone() for k, v in tiny.saved_weights(folder).items() if k != "model.norm.weight"
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (quantise, "quantised"),
        (drop_a_weight, "lacks 1 of the model's weights"),
        (
            lambda folder: (folder / "model.safetensors").write_bytes(b"x"),
            "cannot load the weights",
        ),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (lambda folder: tiny.save(folder, "bert"), "not a causal model"),
        (lambda folder: tiny.save(folder, vocabulary=100), "line 1: .* 100 embeddings"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(llama, rows_file, tmp_path, spoil, message):
    spoil(source := shutil.copytree(llama, tmp_path / "model"))
    with pytest.raises(ValueError, match=message):
        finetune(source, rows_file, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_saved_without_its_tokenizer_is_refused(family, rows_file, tmp_path):
    tiny.model(family).save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="tokenizer"):
        finetune(tmp_path / "model", rows_file, out=tmp_path / "out", max_steps=1, samples=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "sgd"}, "--optimizer must be one of"),
        ({"lr": "fast"}, "--lr must be a number"),
        ({"lr": 0}, "--lr must be"),
        ({"epochs": 1, "minutes": 2}, "only one of"),
        ({"batch_size": 0}, "--batch-size must be"),
        ({"memory": "24"}, "--memory must be auto, lean or a size"),
        ({"memory": "100MiB"}, r"needs at least [\d,]+ MiB.*give --memory \d+MiB"),
        ({"lora_rank": 4}, "--lora-rank is for --optimizer lora"),
        ({"optimizer": "lora", "order": "random"}, "--order is for --optimizer absignsgd"),
        ({"max_length": 9999}, "over the model's 256"),
        ({"dtype": "int8"}, "--dtype must be"),
        ({"device": "cuda:99"}, "--device"),
        ({"encoding": "nope"}, "encoding 'nope'"),
        ({"eval_data": "nope.jsonl"}, "nope.jsonl: no such file"),
    ],
)
def test_a_bad_option_is_refused_before_any_weights_load(
    llama, rows_file, tmp_path, options, message
):
    source = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safet*"))
    with pytest.raises(ValueError, match=message):
        finetune(source, rows_file, out=tmp_path / "out", **options)
    assert preview(source, rows_file)["rows"] == 40


def test_too_little_memory_or_disk_is_refused_before_step_1(
    llama, rows_file, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="MiB of memory"):
        patch.setattr(_hardware, "_host_memory", lambda: (1000, 1000))
        finetune(llama, rows_file, out=tmp_path / "out")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="disk space"):
        finetune(llama, rows_file, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_missing_extra_gives_the_install_command(llama, rows_file, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match=r"thalweg\[lora\]"):
        finetune(llama, rows_file, out=tmp_path / "out", optimizer="lora")


def test_a_real_model_learns_from_the_demo_rows(tmp_path):
    try:
        AutoTokenizer.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    record = finetune(
        name, out=tmp_path / "out", demo=True, max_steps=4, batch_size=2, eval_rows=4, samples=0
    )
    assert record["eval_loss_after"] < record["eval_loss_before"] - 0.1
    assert record["settings"]["dtype"] == "bfloat16"


def test_real_data_is_read_whole(real_data, tmp_path):
    path = real_data / "gsm8k/test.jsonl.xz"
    with lzma.open(path, "rt", encoding="utf-8") as file:
        answers = [json.loads(line)["answer"] + "<|im_end|>" for line in file]
    found = preview(tiny.save(tmp_path, max_position_embeddings=4096), path, max_length=4096)
    assert (found["rows"], found["skipped"], found["cut"]) == (1319, {}, 0)
    assert [example["trained"] for example in found["examples"]] == [[a] for a in answers[:5]]
    assert found["trained_tokens"] == sum(map(len, tiny.tokenizer()(answers)["input_ids"]))
