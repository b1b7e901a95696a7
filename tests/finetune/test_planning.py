"""Planning for a card that is not here, with no weights."""

import pytest
import torch
import transformers

from tests import processes, tiny
from thalweg.finetune import preview

GIB = 2**30
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="is about an absent card")


def llama_folder(folder, width, mlp, layers):
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": width // 128, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=8192, dtype="bfloat16")
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planned")
    models = {8: llama_folder(folder / "8", 4096, 14336, 32)}
    models[70] = llama_folder(folder / "70", 8192, 28672, 80)
    rows = [{"text": f"{n} " + "q" * 190} for n in range(500)]
    data = tiny.write_rows(folder / "a.jsonl", rows)

    def plan(size, gib, **options):
        return preview(models[size], data, device="cuda", memory=f"{gib}GiB", **options)

    plan.arguments = (models[8], data)
    return plan


def test_an_8b_model_on_each_card_has_one_recipe_and_three_placements(plan):
    plans = {gib: plan(8, gib) for gib in (80, 24, 8)}
    assert [one["strategy"] for one in plans.values()] == ["resident", "resident", "streamed"]
    assert [one["recomputed_layers"] > 0 for one in plans.values()] == [False, True, True]
    assert len({(one["batch_size"], one["steps"]) for one in plans.values()}) == 1
    for gib, one in plans.items():
        assert one["tokens_per_step"] >= 2000 and one["memory_bytes"] <= 0.9 * gib * GIB
        assert one["disk_bytes"] >= 2 * one["weight_bytes"]


def test_a_shortfall_names_what_does_not_fit_and_only_what_helps(plan):
    with pytest.raises(ValueError, match=r"134,5\d\d MiB for the weights.*adamw cannot") as error:
        plan(70, 80, optimizer="adamw")
    assert "default optimizer" in str(error.value) and "--max-length" not in str(error.value)
    with pytest.raises(ValueError, match="weights that it holds while streamed") as error:
        plan(70, 8)
    assert str(error.value).endswith("MiB.")


def test_float32_counts_the_square_of_the_length(plan, tmp_path):
    def a_token(length, dtype):
        rows = [{"text": f"{n}" + "q" * (length - 2)} for n in range(8)]
        options = {"device": "cuda", "memory": "9000GiB", "dtype": dtype, "max_length": length}
        data = tiny.write_rows(tmp_path / "a.jsonl", rows)
        found = preview(plan.arguments[0], data, batch_size=4, max_steps=1, **options)
        return (found["memory_bytes"] - found["weight_bytes"]) / length

    assert a_token(8000, "bfloat16") < 1.05 * a_token(2000, "bfloat16")
    assert a_token(8000, "float32") > 2 * a_token(2000, "float32")


def test_the_command_prints_the_plan_and_asks_for_the_cards_size(plan):
    command = ("-m", "thalweg", "finetune", *plan.arguments, "--dry-run", "--device", "cuda")
    shown = processes.succeed(*command, "--memory", "24GiB").stdout
    for words in ("resident", "tokens", "checkpointing", "Device memory", "Host memory", "Disk"):
        assert words in shown
    with pytest.raises(ValueError, match="give --memory its size"):
        preview(*plan.arguments, device="cuda")
