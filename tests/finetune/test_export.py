"""The result is the source with new weights; and checkpoints that need care to train at all."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.finetune import families
from thalweg.finetune import finetune
from thalweg.finetune._model import _names
from thalweg.finetune._model._lora import add_adapters, merge_adapters
from thalweg.finetune._model._tokens import separate_untrained_tokens
from thalweg.finetune._output import _export
from thalweg.finetune._planner._shapes import ModelShapes


@pytest.fixture
def source(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "source")


@pytest.fixture
def tune(tmp_path):
    def tune(model, rows=None, **options):
        data, out = tiny.write_rows(tmp_path / "a.jsonl", rows or tiny.sums(4)), tmp_path / "out"
        finetune(model, data, out=out, **{"max_steps": 1, "samples": 0, "eval_rows": 0} | options)
        return out

    return tune


def read(path):
    return json.loads(path.read_text())


def edit(path, drop=(), **changes):
    path.write_text(json.dumps({k: v for k, v in read(path).items() if k not in drop} | changes))


def weights(folder):
    return {
        k: v.clone() for path in folder.glob("*.safetensors") for k, v in load_file(path).items()
    }


def replace_weights(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_side_files_are_copied_and_only_the_stops_change(source, tune):
    edit(source / "config.json", ["rope_parameters"], rope_theta=250000.0, own_key=[1])
    edit(source / "generation_config.json", do_sample=False, temperature=0.6, eos_token_id=5)
    for name in ("preprocessor_config.json", "special_tokens_map.json"):
        (source / name).write_text("{ }")
    for name in ("README.md", "training_args.bin", "train.py"):
        (source / name).write_text("Not the model's.")
    out = tune(source)
    same = {p.name for p in source.iterdir() if (out / p.name).exists()}
    assert {p.name for p in source.iterdir()} - same == {"training_args.bin", "train.py"}
    changed = {name for name in same if (out / name).read_bytes() != (source / name).read_bytes()}
    assert changed == {"generation_config.json", "model.safetensors", "README.md"}
    stops = tiny.tokenizer().convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    wanted = read(source / "generation_config.json") | {"eos_token_id": [5, *stops]}
    assert read(out / "generation_config.json") == wanted


def test_a_new_template_replaces_the_old_one_wherever_that_was(source, tune):
    (source / "chat_template.jinja").unlink()
    edit(source / "tokenizer_config.json", chat_template=tiny.CHATML)
    (source / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    out = tune(source, chat_template="plain")
    template = AutoTokenizer.from_pretrained(out).chat_template
    assert "### Assistant" in template
    for name in ("tokenizer_config.json", "chat_template.json"):
        assert read(out / name)["chat_template"] == template


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_idle_and_wide_tensors_keep_their_values(tmp_path, tune, dtype):
    source, wide = families.save(tmp_path / "source", "qwen3_5_text"), "model.norm.weight"
    more = {"mtp.fc.weight": torch.ones(3, 5).bfloat16(), "mtp.mask": torch.ones(3, dtype=bool)}
    more |= {wide: torch.rand(32), "mtp.step": torch.tensor(7), "mtp.none": torch.ones(0, 2)}
    replace_weights(source, weights(source) | more)
    before, after = weights(source), weights(out := tune(source, optimizer="lora", dtype=dtype))
    main = getattr(torch, dtype or "bfloat16")
    assert {name: t.dtype for name, t in after.items()} == {
        name: main if t.dtype == torch.bfloat16 else t.dtype for name, t in before.items()
    }
    assert all(torch.equal(after[name].double(), t.double()) for name, t in more.items())
    assert AutoModelForCausalLM.from_pretrained(out).dtype == main


@pytest.mark.parametrize("form", ["shards", "pickle", "old pickle", "no prefix"])
def test_checkpoints_in_other_forms_keep_their_names(tmp_path, tune, form):
    source = families.save(tmp_path / "source", "gpt2" if form == "no prefix" else "mixtral")
    before = weights(source)
    if form == "shards":
        model = AutoModelForCausalLM.from_pretrained(source)
        (source / "model.safetensors").unlink()
        model.save_pretrained(source, max_shard_size=20_000)
    elif "pickle" in form:
        (source / "model.safetensors").unlink()
        torch.save(
            before, source / "pytorch_model.bin", _use_new_zipfile_serialization=form == "pickle"
        )
    else:
        before = {name.removeprefix("transformer."): tensor for name, tensor in before.items()}
        replace_weights(source, before)
    after = weights(out := tune(source, lr=1e-2))
    assert after.keys() == before.keys()
    assert all(torch.allclose(after[name], tensor, atol=0.2) for name, tensor in before.items())
    assert len(tiny.moved(before, after)) > len(before) / 2
    assert not AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)[1][
        "missing_keys"
    ]
    if form == "shards":
        index = "model.safetensors.index.json"
        assert read(out / index)["weight_map"] == read(source / index)["weight_map"]


def test_a_large_idle_tensor_is_copied_in_pieces(source, tune, monkeypatch):
    large, sizes, real = torch.arange(2**21 + 5.0), [], _export._pieces
    replace_weights(source, weights(source) | {"tower": large})
    monkeypatch.setattr(
        _export, "_pieces", lambda *a: (sizes.append(len(p)) or p for p in real(*a))
    )
    assert torch.equal(weights(tune(source))["tower"], large) and max(sizes) == 2**20


def test_weights_that_cannot_be_put_back_are_refused_before_step_1(tmp_path, tune, monkeypatch):
    source, real = families.save(tmp_path / "source", "mixtral"), _names.revert_weight_conversion
    monkeypatch.setattr(
        _names,
        "revert_weight_conversion",
        lambda *a: {name: tensor.flip(0) for name, tensor in real(*a).items()},
    )
    with pytest.raises(ValueError, match=r"such as .*experts.* cannot be undone"):
        tune(source, on_step=lambda step: pytest.fail("A step was taken."))


def test_a_model_that_overflows_in_float16_is_refused(tmp_path, tune):
    source = families.save(tmp_path / "source", "gemma3_text")
    large = {k: t + 30000 for k, t in weights(source).items() if "post_feedforward" in k}
    replace_weights(source, weights(source) | large)
    with pytest.raises(ValueError, match=r"overflows when it runs in float16.*--dtype"):
        tune(source, dtype="float16")


def test_a_result_that_has_come_to_overflow_is_saved_wider(tmp_path, tune, monkeypatch):
    monkeypatch.setattr(_export, "overflows_in_float16", lambda model: True)
    out = tune(families.save(tmp_path / "source", "llama", torch.float16))
    assert {tensor.dtype for tensor in weights(out).values()} == {torch.float32}
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("adapter_config.json", "{}", "holds an adapter.*beside a whole model"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_folder_that_is_not_a_whole_model_is_refused(source, tune, name, text, message):
    (source / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        tune(source)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_merged_expert_adapters_compute_what_was_trained(tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(families.save(tmp_path, family, torch.float32))
    ids, names, count = tiny.batch(vocabulary=200)["input_ids"].cpu(), set(model.state_dict()), 0
    start, forecast = model(ids).logits, 2 * ModelShapes.of(model).adapters
    wrapper = add_adapters(model, 2, seed=0)
    assert torch.allclose(model(ids).logits, start, atol=1e-6)
    for name, weight in model.named_parameters():
        count += weight.numel() * weight.requires_grad
        if "lora_experts.left" in name:
            weight.data.fill_(0.1)
    trained = model(ids).logits
    merge_adapters(wrapper, seed=0)
    assert count == forecast and set(model.state_dict()) == names
    assert torch.allclose(model(ids).logits, trained, atol=1e-4)
    assert not torch.allclose(trained, start, atol=1e-2)


def test_an_end_token_that_was_never_trained_is_learned_under_lora(tmp_path, tune, caplog):
    words = tiny.tokenizer(special=(*tiny.SPECIAL, *(f"<|spare{n}|>" for n in range(40))))
    source = tiny.save(tmp_path / "source", words=words, tie_word_embeddings=False, layers=1)
    tensors, end = weights(source), words.convert_tokens_to_ids("<|im_end|>")
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name][end - 1 :] = tensors[name][end].clone()
    replace_weights(source, tensors)
    rows = [row | {"completion": "Yes"} for row in tiny.sums(8)]
    out = tune(source, rows, optimizer="lora", max_steps=25, lr=1e-2)
    ids = words("<|im_start|>user\nWhat is 9?<|im_end|>\n<|im_start|>assistant\nYes")["input_ids"]
    chances = (
        AutoModelForCausalLM.from_pretrained(out)(torch.tensor([ids])).logits[0, -1].softmax(0)
    )
    assert chances[end] > chances[end + 1 :].sum()
    assert "never trained on <|im_end|>; each" in caplog.text
    assert torch.equal(
        weights(out)["lm_head.weight"][end + 1 :], tensors["lm_head.weight"][end + 1 :]
    )


def test_trained_tokens_are_left_alone():
    model, words = tiny.model(), tiny.tokenizer()
    before = tiny.weights(model)
    separate_untrained_tokens(model, words, range(len(words)), pytest.fail)
    assert not tiny.moved(before, tiny.weights(model))
