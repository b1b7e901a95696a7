"""Models and data sets from the hub, the model card, and pushing."""

import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard

from tests import tiny
from tests.finetune.hub import serving
from thalweg.finetune import evaluate, finetune, preview

pytestmark = pytest.mark.usefixtures("quick_runs")
QUICK = {"max_steps": 1, "lr": 1e-3, "samples": 1}
CARD = b"---\nlicense: apache-2.0\n---\n# Tiny\n"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def secret_rows(tmp_path):
    rows = [{"asked": f"Zanzibar {n}?", "said": f"Quokka {n}"} for n in range(10)]
    path = tiny.write_rows(tmp_path / "payroll.jsonl", rows)
    return {"data": path, "prompt_column": "asked", "completion_column": "said"}


def test_a_revision_is_trained_exported_and_named_by_its_adapter(hub, llama, rows_file, tmp_path):
    hub.add("them/tiny", llama)
    hub.add("them/tiny", old := tiny.save(tmp_path / "old", seed=1, layers=1), "v1")
    hub.files("them/tiny", "v1")["README.md"] = CARD
    out = tmp_path / "out"
    finetune("them/tiny", rows_file, out=out, revision="v1", optimizer="lora", **QUICK)
    table = "model.embed_tokens.weight"
    assert torch.equal(tiny.saved_weights(out)[table], tiny.saved_weights(old)[table])
    adapter = json.loads((out / "adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("them/tiny", "v1")
    card = ModelCard.load(out / "README.md").data
    assert (card.base_model, card.license) == ("them/tiny", "apache-2.0")
    hub.add("me/adapter", out / "adapter")
    merged, on_hub = (evaluate(m, rows_file, answers=False, limit=4) for m in (out, "me/adapter"))
    assert on_hub["loss"] == pytest.approx(merged["loss"], rel=1e-5)
    with pytest.raises(ValueError, match="is a folder"):
        preview(llama, rows_file, revision="v1")


def test_a_finished_run_notices_a_new_commit_of_its_model(hub, llama, rows_file, tmp_path):
    hub.add("them/tiny", llama)
    hub.add("them/tiny", tiny.save(tmp_path / "other", seed=1), "next")
    record = finetune("them/tiny", rows_file, out=tmp_path / "out", **QUICK)
    assert record["identity"]["revision"] == hub.commit("them/tiny", "main")
    assert finetune("them/tiny", rows_file, out=tmp_path / "out", **QUICK) == record
    with pytest.raises(ValueError, match="another revision of the model"):
        finetune("them/tiny", rows_file, out=tmp_path / "out", revision="next", **QUICK)


def test_a_data_set_is_read_by_name_and_split(hub, llama, rows_file, tmp_path, monkeypatch):
    lines = rows_file.read_bytes().splitlines(keepends=True)
    hub.add("them/sums", {"train.jsonl": b"".join(lines), "test.jsonl": b"".join(lines[:6])})
    assert preview(llama, "them/sums")["tokens"] == preview(llama, rows_file)["tokens"]
    assert preview(llama, "them/sums:train[:10]", eval_data="them/sums")["eval_rows"] == 6
    with pytest.raises(ValueError, match=r"them/none: no such file or folder, and it cannot be"):
        preview(llama, "them/none")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "them").mkdir()
    with pytest.raises(ValueError, match=r"them/sums: no such file or folder\.$"):
        preview(llama, "them/sums")


def test_a_push_is_private_and_has_no_rows_or_paths(hub, llama, secret_rows, tmp_path):
    source, out = shutil.copytree(llama, tmp_path / "source"), tmp_path / "out"
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"_name_or_path": str(source)}))
    options = secret_rows | QUICK | {"out": out, "optimizer": "lora", "push_to_hub": "tuned"}
    hub.broken = True
    with pytest.raises(OSError, match="the same command pushes it"):
        finetune(source, **options)
    hub.broken = False
    hub.add("me/tuned", {"model-00001-of-00002.safetensors": b"old", "notes.md": b"mine"})
    (out / "diary.txt").write_text("Zanzibar")
    record = finetune(source, **options)
    pushed = hub.files("me/tuned")
    assert hub.repos["me/tuned"]["private"]
    assert pushed.keys() == record["files"].keys() - {"run.yaml"} | {"notes.md"}
    assert pushed["model.safetensors"] == (out / "model.safetensors").read_bytes()
    assert f"{record['eval_loss_after']:.4f}".encode() in pushed["README.md"]
    for secret in ("Zanzibar", "Quokka", "payroll", "asked", tmp_path.name):
        assert not [name for name, content in pushed.items() if secret.encode() in content]


def test_a_public_repository_or_no_login_is_refused_before_training(
    hub, llama, rows_file, tmp_path, monkeypatch
):
    hub.add("me/open", {})
    options = QUICK | {"out": tmp_path / "out", "push_to_hub": "me/open"}
    with pytest.raises(ValueError, match="is a public repository"):
        finetune(llama, rows_file, **options)
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "hf_wrong")
        with pytest.raises(ValueError, match="hf auth login"):
            finetune(llama, rows_file, **options)
    assert not (tmp_path / "out").exists()
    finetune(llama, rows_file, **options | {"push_to_hub": "me/new"}, hub_public=True)
    assert not hub.repos["me/new"]["private"]


def test_the_users_own_readme_and_options_are_kept_and_not_pushed(hub, llama, rows_file, tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in ("README.md", "run.yaml"):
        (out / name).write_text("mine")
    finetune(llama, rows_file, out=out, force=True, push_to_hub="me/tuned", **QUICK)
    assert {(out / name).read_text() for name in ("README.md", "run.yaml")} == {"mine"}
    assert "README.md" not in hub.files("me/tuned")
