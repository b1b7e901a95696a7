"""The check on everyday chat, and replaying the source model's answers."""

from importlib import resources

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import processes, tiny
from tests.finetune.test_resume import assert_as_unbroken, interrupted
from thalweg.finetune import finetune
from thalweg.finetune._train._chat import PROBES


def greedy(folder, prompt):
    words, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder),
    )
    asked = [{"role": "user", "content": prompt}]
    ids = torch.tensor([words.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]])
    out = model.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :]
    return words.decode(out, skip_special_tokens=True)


@pytest.fixture(scope="module")
def chatty(model_folder, tmp_path_factory):
    """A model that answers any prompt with one sentence."""
    folder = tmp_path_factory.mktemp("chatty")
    prompts = resources.files("thalweg.finetune._train").joinpath("prompts.txt").read_text()
    rows = [{"prompt": line, "completion": "It is the user."} for line in prompts.splitlines()]
    assert not set(PROBES) & {row["prompt"] for row in rows}
    data = tiny.write_rows(folder / "a.jsonl", rows)
    finetune(model_folder(), data, out=folder / "out", lr=2e-2, max_steps=30, samples=0)
    return folder / "out"


def test_answers_that_turn_into_the_tasks_are_caught_and_replay_keeps_them(chatty, tmp_path):
    rows = [{"prompt": f"#{n}#{n}#", "completion": "{}"} for n in range(40)]
    data, options = tiny.write_rows(tmp_path / "a.jsonl", rows), {"lr": 1e-2, "max_steps": 40}
    plain = finetune(chatty, data, out=tmp_path / "plain", **options)
    first = plain["chat"]["answers"][0]
    assert first["before"] == greedy(chatty, PROBES[0]) == "It is the user."
    assert first["after"] == greedy(tmp_path / "plain", PROBES[0]) == "{}"
    assert plain["chat"]["changed"] == 6 and any("--replay" in n for n in plain["notices"])

    mixed = finetune(chatty, data, out=tmp_path / "mixed", replay=0.25, **options)
    assert mixed["chat"]["changed"] <= 1 and not any("--replay" in n for n in mixed["notices"])
    assert mixed["eval_loss_after"] < 0.2 * mixed["eval_loss_before"]


def test_replay_takes_its_share_and_resumes_exactly(llama, rows_file, tmp_path):
    options = {"replay": 0.2, "batch_size": 6, "lr": 1e-3}
    out = interrupted(llama, rows_file, tmp_path / "out", **options)
    assert assert_as_unbroken(llama, rows_file, out, **options) == 5
    assert sum(line["batch_size"] for line in processes.metrics(out)) == 12 * 6 / 0.8


def test_a_model_that_never_chatted_has_no_check_and_no_replay(model_folder, rows_file, tmp_path):
    base = model_folder(template=None)
    assert finetune(base, rows_file, out=tmp_path / "a", max_steps=1)["chat"] is None
    with pytest.raises(ValueError, match="--replay needs a chat model"):
        finetune(base, rows_file, out=tmp_path / "b", replay=0.2)
