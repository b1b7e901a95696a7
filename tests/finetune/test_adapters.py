"""The adapter that LoRA leaves, adapters as MODEL, QLoRA, and quantised checkpoints."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests import tiny
from tests.finetune import families
from thalweg.finetune import evaluate, export, finetune, preview

pytestmark = pytest.mark.usefixtures("quick_runs")
IDS = tiny.batch(vocabulary=200)["input_ids"].cpu()
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture
def tune(tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", tiny.sums(3))

    def tune(model, name="out", **options):
        quick = {"max_steps": 2, "lr": 1e-2, "samples": 0, "optimizer": "lora", "eval_data": data}
        return tmp_path / name, finetune(model, data, out=tmp_path / name, **quick | options)

    tune.loss = lambda model, **options: evaluate(model, data, answers=False, **options)["loss"]
    tune.data = data
    return tune


@torch.no_grad()
def logits(model):
    model = (
        model if isinstance(model, torch.nn.Module) else AutoModelForCausalLM.from_pretrained(model)
    )
    # In train mode, or bitsandbytes would use a kernel that wants wider layers than these.
    return model.train(getattr(model, "is_loaded_in_4bit", False))(IDS).logits.float()


def assert_same(adapter, merged, source):
    torch.testing.assert_close(logits(adapter), logits(merged), rtol=0, atol=1e-4)
    assert not torch.allclose(logits(merged), logits(source), atol=1e-2)


def peft_adapter(source, folder, **options):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source), config)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "mixtral", "gpt_oss", "gemma3"])
def test_plain_peft_loads_the_adapter_and_gets_the_merged_model(family, tune, tmp_path):
    source = families.save(tmp_path / "source", family, torch.float32)
    out, _ = tune(source, lora_rank=2, lora_alpha=3)
    adapter = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(source), out / "adapter"
    )
    assert_same(adapter.eval(), out, source)
    assert adapter.peft_config["default"].lora_alpha == 3


@pytest.mark.parametrize("tied", [True, False])
def test_the_adapter_carries_a_token_that_had_no_embedding_of_its_own(tied, tune, tmp_path):
    words = tiny.tokenizer(special=(*tiny.SPECIAL, "<|a|>", "<|b|>"))
    source = tiny.save(tmp_path / "source", words=words, tie_word_embeddings=tied, layers=1)
    tensors, end = tiny.saved_weights(source), words.convert_tokens_to_ids("<|im_end|>")
    table = tensors["model.embed_tokens.weight" if tied else "lm_head.weight"]
    table[end:] = table[end].clone()
    save_file(
        {n: t.clone() for n, t in tensors.items()}, source / "model.safetensors", {"format": "pt"}
    )
    first, record = tune(source)
    assert any("never trained on" in notice for notice in record["notices"])
    for out in (first, tune(first / "adapter", "second")[0]):
        assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter"), out, source)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_adapter_trains_on_from_where_it_was(family, tune, tmp_path):
    source = families.save(tmp_path / "source", family, torch.float32)
    first, began = tune(source, "first", lora_rank=2)
    second, went_on = tune(first / "adapter", "second")
    assert went_on["eval_loss_before"] == pytest.approx(began["eval_loss_after"], rel=1e-5)
    assert went_on["eval_loss_after"] < went_on["eval_loss_before"]
    assert went_on["settings"]["lora_rank"] == 2
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(second / "adapter"), second, first)
    with pytest.raises(ValueError, match="is an adapter with --lora-rank 2"):
        tune(first / "adapter", "third", lora_rank=4)
    with pytest.raises(ValueError, match="holds the input"):
        tune(first / "adapter", "first", force=True)


def test_any_adapter_is_merged_for_the_other_optimizers_and_for_export(llama, tune, tmp_path):
    folder = tmp_path / "dora"
    theirs = peft_adapter(llama, folder, use_dora=True, modules_to_save=["norm"])
    export(folder, tmp_path / "merged")
    assert_same(theirs, tmp_path / "merged", llama)
    out, record = tune(folder, optimizer=None, lr=1e-3)
    assert record["eval_loss_before"] == pytest.approx(tune.loss(tmp_path / "merged"), rel=1e-5)
    before = tiny.saved_weights(tmp_path / "merged")
    assert tiny.moved(before, tiny.saved_weights(out)) == before.keys()
    assert not (out / "adapter").exists()
    with pytest.raises(ValueError, match="more than plain LoRA"):
        tune(folder, "other")


def test_an_adapter_that_would_act_otherwise_than_in_peft_is_refused(llama, tune, tmp_path):
    peft_adapter(llama, tmp_path / "head", modules_to_save=["lm_head"])
    with pytest.raises(ValueError, match="tied in its base model"):
        tune(tmp_path / "head", optimizer=None)
    peft_adapter(llama, folder := tmp_path / "renamed")
    tensors = load_file(path := folder / "adapter_model.safetensors")
    save_file({name.replace("layers", "h"): t.clone() for name, t in tensors.items()}, path)
    with pytest.raises(ValueError, match="does not fit its base model"):
        tune(folder)


def test_an_adapter_folder_of_the_users_is_kept_and_a_runs_own_is_replaced(llama, tune, tmp_path):
    out, _ = tune(llama)
    tune(llama, optimizer=None, lr=1e-3, force=True)
    assert not (out / "adapter").exists()
    peft_adapter(llama, out / "adapter")
    with pytest.raises(ValueError, match="is in the way"):
        tune(llama, force=True)


def in_4bit(source):
    return AutoModelForCausalLM.from_pretrained(
        source, quantization_config=BitsAndBytesConfig(**NF4)
    )


def saved_in_4bit(source, folder):
    in_4bit(source).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_qlora_gives_the_4_bit_model_with_its_adapter(family, model_folder, tune, tmp_path):
    source = model_folder(family)
    out, record = tune(source, load_in_4bit=True, lr=None)
    assert record["eval_loss_after"] < record["eval_loss_before"] != tune.loss(source)
    assert record["eval_loss_after"] == pytest.approx(tune.loss(out), rel=1e-4)
    assert tune.loss(out / "adapter", load_in_4bit=True) == pytest.approx(tune.loss(out), rel=1e-4)
    if family == "llama":  # GPT-2 has dropout, which train mode would switch on.
        assert_same(peft.PeftModel.from_pretrained(in_4bit(source), out / "adapter"), out, source)
    again, _ = tune(saved_in_4bit(source, tmp_path / "4bit"), "again", lr=None)
    torch.testing.assert_close(tiny.saved_weights(again), tiny.saved_weights(out))
    assert "quantization_config" not in json.loads((again / "config.json").read_text())


def test_qlora_resumes_and_its_forecast_is_for_4_bits(model_folder, tune, tmp_path):
    def stop(step):
        if step["step"] == 2:
            raise KeyboardInterrupt

    source, options = model_folder(dtype="bfloat16"), {"load_in_4bit": True, "max_steps": 3}
    whole, _ = tune(source, "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        tune(source, on_step=stop, save_every=0, **options)
    out, record = tune(source, **options)
    assert record["resumed_from"] == 1
    assert not tiny.moved(tiny.saved_weights(whole), tiny.saved_weights(out))
    large = tmp_path / "large"
    transformers.LlamaConfig(dtype="bfloat16").save_pretrained(large)
    tiny.tokenizer().save_pretrained(large)
    card = {"device": "cuda", "memory": "8GB"}
    found = preview(large, tune.data, optimizer="lora", load_in_4bit=True, **card)
    assert 0.27 * found["weight_bytes"] < found["memory_bytes"] < 0.5 * found["weight_bytes"]
    assert found["strategy"] == "resident"
    with pytest.raises(ValueError, match="--load-in-4bit is for --optimizer lora"):
        preview(large, tune.data, load_in_4bit=True)


def saved_in_fp8(source, folder):
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    tensors = tiny.saved_weights(source)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([n // 16 for n in tensors[name].shape], 1 / 64)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def saved_in_8bit(source, folder):
    options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    AutoModelForCausalLM.from_pretrained(source, **options).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("save", [saved_in_4bit, saved_in_8bit, saved_in_fp8])
def test_a_quantised_checkpoint_is_dequantised_for_the_other_optimizers(
    save, llama, tune, tmp_path
):
    source, original = save(llama, tmp_path / "source"), tiny.saved_weights(llama)
    out, record = tune(source, optimizer=None, lr=1e-3)
    assert record["weight_bytes"] == sum(tensor.nbytes for tensor in original.values())
    assert record["eval_loss_after"] == pytest.approx(tune.loss(out), rel=1e-5)
    export(source, tmp_path / "plain")
    plain = tiny.saved_weights(tmp_path / "plain")
    torch.testing.assert_close(plain, original, rtol=0.1, atol=0.03)
    assert tiny.moved(plain, tiny.saved_weights(out)) == original.keys()
