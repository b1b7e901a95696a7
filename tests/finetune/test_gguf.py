"""``export``: GGUF as llama.cpp and transformers read it, and a model from an unfinished run."""

import json
import shutil

import gguf
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from typer.testing import CliRunner

from tests import tiny
from tests.finetune import families, llama_cpp
from tests.formats.test_saved import V1
from thalweg.cli._app import app
from thalweg.finetune import evaluate, export, finetune
from thalweg.finetune._serve._gguf_vocabulary import SPLITS

pytestmark = pytest.mark.usefixtures("quick_runs")
TEXT = "I'LL pay  $1234567.89, it's camelCase!\n\n/path\r\n\t x   7 naïve 你好 🙂 the user is it"
GEMMA = {"query_pre_attn_scalar": 8, "sliding_window": 6}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}}
LINEAR |= {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
# Each family's settings, with a kind of tokenizer.
FAMILIES = {
    "llama": ({"rope_parameters": LLAMA3, "attention_bias": True}, "llama-bpe"),
    "mistral": ({"head_dim": 16}, "prefixed pieces"),
    "mixtral": ({"output_router_logits": False}, "smollm"),
    "mistral3": ({}, "tekken"),
    "qwen2": ({"rope_parameters": SCALED | {"rope_type": "yarn"}}, "qwen2"),
    "qwen3": ({"tie_word_embeddings": True}, "qwen2"),
    "qwen3_moe": ({"norm_topk_prob": True}, "gpt-2"),
    "gemma": ({}, "pieces"),
    "gemma2": (GEMMA, "pieces"),
    "gemma3_text": (GEMMA | {"num_hidden_layers": 6, "rope_parameters": LINEAR}, "pieces"),
}


def tokenizer(kind):
    """One of llama.cpp's byte-level kinds, or pieces as SentencePiece's with byte fallback."""
    trainer = {"vocab_size": 330, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    core = Tokenizer(models.BPE())
    if kind in SPLITS:
        # Trained without the split, so that a wrong one would find merges that this one forbids.
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.train_from_iterator([TEXT], trainers.BpeTrainer(**trainer, show_progress=False))
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[kind]]
        core.pre_tokenizer = pre_tokenizers.Sequence([*steps, core.pre_tokenizer])
        core.decoder = decoders.ByteLevel()
    else:
        prefix = [normalizers.Prepend("▁")] if "prefixed" in kind else []
        core.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        parts = TEXT.encode("ascii", "ignore").decode().split("\n")
        core.train_from_iterator(parts, trainers.BpeTrainer(vocab_size=60, show_progress=False))
        learned = json.loads(core.to_str())["model"]
        names = [*(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
        merges = list(map(tuple, learned["merges"]))
        core.model = models.BPE(
            {name: n for n, name in enumerate(names)}, merges, byte_fallback=True
        )
    core.add_special_tokens(list(tiny.SPECIAL))
    named = {"eos_token": "<|endoftext|>", "bos_token": "<s>", "chat_template": tiny.CHATML}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **named)


def saved(folder, family, monkeypatch):
    options, kind = FAMILIES[family]
    monkeypatch.setattr(tiny, "tokenizer", lambda: tokenizer(kind))
    families.save(folder, family, torch.float32, **options)
    auto = transformers.AutoModelForImageTextToText if family in families.MULTIMODAL else None
    model = (auto or transformers.AutoModelForCausalLM).from_pretrained(
        folder, attn_implementation="eager"
    )
    # Norms and biases start out all alike, which would hide one in the wrong place.
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data = weight.data + 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@llama_cpp.needed
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_has_our_tokens_and_probabilities(family, tmp_path, monkeypatch):
    model, words = saved(tmp_path / "model", family, monkeypatch)
    export(tmp_path / "model", path := tmp_path / "model.gguf")
    chat = [{"role": "user", "content": TEXT}]
    ids = words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with llama_cpp.serving(path) as ask:
        prompt = ask("/apply-template", messages=chat)["prompt"]
        assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == ids
        only_a = [[words.convert_tokens_to_ids("a"), 100]]
        found = ask("/completion", prompt=ids, n_predict=1, n_probs=10, logit_bias=only_a)
    theirs = {
        top["id"]: top["logprob"] for top in found["completion_probabilities"][0]["top_logprobs"]
    }
    with torch.no_grad():
        ours = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    assert theirs == pytest.approx({token: float(ours[token]) for token in theirs}, abs=5e-3)


@llama_cpp.needed
def test_llama_cpp_answers_as_we_do_on_a_tuned_smollm2(tmp_path):
    name, out = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "tuned"
    try:
        transformers.utils.cached_file(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    capitals = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Italy": "Rome"}
    rows = [
        {"prompt": f"Name the capital of {country}.", "completion": f"That is {city}, of course."}
        for country, city in capitals.items()
    ]
    finetune(name, rows, out=out, max_steps=2, lr=3e-4, eval_rows=0, samples=0)
    asked = [{"prompt": text, "completion": "?"} for text in ("Name the capital of Spain.", TEXT)]
    evaluate(out, asked, max_new_tokens=12, dtype="float32", out=tmp_path / "ours.jsonl")
    export(out, path := tmp_path / "tuned.gguf", quantize="f32")
    words, lines = (
        transformers.AutoTokenizer.from_pretrained(out),
        (tmp_path / "ours.jsonl").read_text(),
    )
    with llama_cpp.serving(path) as ask:
        for row, ours in zip(asked, map(json.loads, lines.splitlines()), strict=True):
            chat = [{"role": "user", "content": row["prompt"]}]
            theirs = ask("/v1/chat/completions", messages=chat, temperature=0, max_tokens=12)
            ids = words(ours["prompt"])["input_ids"]
            assert ask("/tokenize", content=ours["prompt"], add_special=True)["tokens"] == ids
            assert theirs["usage"]["prompt_tokens"] == len(ids)
            assert theirs["choices"][0]["message"]["content"] == ours["answer"]
            assert (theirs["choices"][0]["finish_reason"] == "stop") == ours["finished"]


@pytest.mark.parametrize(
    ("kind", "error"), [(None, 0), ("f16", 2e-4), ("bf16", 2e-3), ("Q8_0", 3e-3)]
)
def test_transformers_reads_the_weights_back(llama, tmp_path, kind, error):
    found = export(llama, tmp_path / "m.gguf", quantize=kind)
    back = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="m.gguf", dtype=torch.float32
    )
    torch.testing.assert_close(tiny.weights(back), tiny.saved_weights(llama), rtol=0, atol=error)
    types = {
        t.tensor_type.name for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors if len(t.shape) > 1
    }
    assert types == {found["type"].upper()}


def test_the_file_and_its_modelfile_have_the_template_and_the_stops(llama, tmp_path):
    out = tmp_path / "my model.gguf"
    done = CliRunner().invoke(app, ["export", str(llama), str(out)])
    assert f"ollama create 'my model' -f '{tmp_path}/my model.Modelfile'" in done.stdout
    fields = {name: field.contents() for name, field in gguf.GGUFReader(out).fields.items()}
    tokens = fields["tokenizer.ggml.tokens"]
    stops = [tokens[fields[f"tokenizer.ggml.{name}_token_id"]] for name in ("eot", "eos")]
    assert (fields["tokenizer.chat_template"], stops) == (
        tiny.CHATML,
        ["<|im_end|>", "<|endoftext|>"],
    )
    lines = (tmp_path / "my model.Modelfile").read_text().splitlines()
    assert lines[0] == 'FROM "./my model.gguf"' and lines[2:] == [
        f'PARAMETER stop "{s}"' for s in stops
    ]
    assert r'{{ .System }}{{ "<|im_end|>\n<|im_start|>user\n" }}' in lines[1]
    with pytest.raises(ValueError, match="exists"):
        export(llama, out)
    export(llama, out, quantize="q8_0", force=True)
    assert {path.name for path in tmp_path.iterdir()} == {"my model.gguf", "my model.Modelfile"}


def test_what_needs_llama_cpp_is_refused_with_its_command(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ValueError, match=r"run: llama-quantize \S+m.f32.gguf \S+m.gguf Q4_K_M$"):
        export(model_folder(), tmp_path / "m.gguf", quantize="q4_k_m")
    for family, why in (("gpt2", "architecture is gpt2"), ("gemma2", "another scale of attention")):
        with pytest.raises(ValueError, match=f"{why}.*Run: python llama.cpp/convert_hf_to_gguf.py"):
            export(model_folder(family), tmp_path / "m.gguf")
    with pytest.raises(ValueError, match="is for GGUF"):
        export(model_folder(), tmp_path / "m", quantize="q8_0")
    assert not list(tmp_path.iterdir())


@llama_cpp.needed
def test_a_k_quant_goes_through_llama_cpp(tmp_path):
    export(
        tiny.save(tmp_path / "wide", width=256, layers=1), tmp_path / "m.gguf", quantize="q4_k_m"
    )
    assert "Q4_K" in {t.tensor_type.name for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors}


@pytest.mark.parametrize("optimizer", ["spectral", "lora"])
def test_an_unfinished_run_gives_its_checkpoints_model_and_still_resumes(
    llama, rows_file, tmp_path, optimizer, monkeypatch
):
    source, run = shutil.copytree(llama, tmp_path / "source"), tmp_path / "run"
    options = {"out": run, "max_steps": 2, "lr": 1e-3, "optimizer": optimizer, "samples": 0}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("thalweg.finetune._run.why_ruined", lambda *_: 1 / 0)
        finetune(source, rows_file, **options)
    with pytest.raises(ValueError, match="unfinished"):
        evaluate(run, rows_file)
    assert export(run, tmp_path / "early")["step"] == 2
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="--base"):
        export(run, tmp_path / "early.gguf")
    with pytest.raises(ValueError, match="not those that the run"):
        export(run, tmp_path / "early.gguf", base=tiny.save(tmp_path / "other", seed=1))
    export(run, tmp_path / "early.gguf", base=moved)
    record = finetune(moved, rows_file, **options)
    for name in record["files"].keys() - {"README.md", "run.yaml", "adapter/adapter_config.json"}:
        assert (tmp_path / "early" / name).read_bytes() == (run / name).read_bytes(), name
    with pytest.raises(ValueError, match="exists"):
        export(run, tmp_path / "early", force=True)


def test_an_unfinished_run_of_version_1_is_exported(tmp_path):
    export(V1 / "layerwise", tmp_path / "out", base=V1 / "model")
    assert tiny.moved(tiny.saved_weights(V1 / "model"), tiny.saved_weights(tmp_path / "out"))
