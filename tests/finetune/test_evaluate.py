"""``evaluate`` against plain transformers, a row at a time."""

import json
import re
import stat

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from tests import tiny
from thalweg.cli._app import app
from thalweg.finetune import evaluate
from thalweg.finetune._evaluate._answers import matches
from thalweg.finetune._evaluate._run import _change_of_share

ROWS = tiny.sums(12)


class Reference:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.words = transformers.AutoTokenizer.from_pretrained(folder)
        self.stops = self.words.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])

    def prompt(self, text):
        chat = [{"role": "user", "content": text}]
        return self.words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    @torch.no_grad()
    def score(self, prompt, answer):
        """The summed loss, the tokens that were the likeliest, and all tokens."""
        wanted = torch.tensor(self.words(answer + "<|im_end|>")["input_ids"])
        ids = torch.tensor([self.prompt(prompt) + wanted.tolist()])
        logits = self.model(ids).logits[0, -len(wanted) - 1 : -1]
        loss = torch.nn.functional.cross_entropy(logits, wanted, reduction="sum")
        return float(loss), int((logits.argmax(-1) == wanted).sum()), len(wanted)

    @torch.no_grad()
    def answer(self, prompt, most):
        ids, said = self.prompt(prompt), []
        while len(said) < most:
            token = int(self.model(torch.tensor([ids + said])).logits[0, -1].argmax())
            if token in self.stops:
                break
            said.append(token)
        return self.words.decode(said)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """A model that knows the first half of the rows, and would sample and avoid repeats."""
    folder = tiny.save(tmp_path_factory.mktemp("learned"), layers=1)
    plain = Reference(folder)
    whole = [
        plain.prompt(r["prompt"]) + plain.words(r["completion"] + "<|im_end|>")["input_ids"]
        for r in ROWS[:6]
    ]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, whole)), True, -100)
    optimizer = torch.optim.Adam(plain.model.parameters(), 1e-2)
    for _ in range(120):
        plain.model(ids.clamp(min=0), labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    plain.model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=9.0)
    plain.model.save_pretrained(folder)
    return folder


def test_the_figures_and_the_answers_are_those_of_a_plain_loop(learned, tmp_path):
    data, out = tiny.write_rows(tmp_path / "a.jsonl", ROWS), tmp_path / "answers.jsonl"
    data.chmod(0o600)
    found, plain = (
        evaluate(learned, data, out=out, max_new_tokens=12, batch_size=5),
        Reference(learned),
    )
    loss, hits, tokens = np.sum([plain.score(*row.values()) for row in ROWS], axis=0)
    assert (found["rows"], found["tokens"], found["answered"]) == (12, tokens, 12)
    assert found["loss"] == pytest.approx(loss / tokens, rel=1e-5)
    assert found["perplexity"] == pytest.approx(np.exp(loss / tokens), rel=1e-4)
    assert (found["token_accuracy"], found["exact_match"]) == (hits / tokens, 0.5)
    saved = [json.loads(line) for line in out.read_text().splitlines()]
    assert [(row["line"], row["wanted"], row["answer"]) for row in saved] == [
        (n, row["completion"], plain.answer(row["prompt"], 12)) for n, row in enumerate(ROWS, 1)
    ]
    assert stat.S_IMODE(out.stat().st_mode) == 0o600
    assert evaluate(learned, data, answer_pattern="It", max_new_tokens=4)["exact_match"] == 1
    for target, message in ((out, "exists"), (data, "also an input")):
        with pytest.raises(ValueError, match=message):
            evaluate(learned, data, out=target, force=target == data)


def test_a_baseline_gives_the_paired_difference(learned, llama, tmp_path):
    data = tiny.write_rows(tmp_path / "[b].jsonl", ROWS)
    words = [
        "evaluate",
        str(learned),
        str(data),
        "--baseline",
        str(llama),
        "--max-new-tokens",
        "12",
    ]
    found = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    for name, change in found["difference"].items():
        assert change["change"] == pytest.approx(found[name] - found["baseline"][name])
        assert (
            change["low"] < change["change"] < change["high"] and change["low"] * change["high"] > 0
        )
    assert found["difference"].keys() == {"loss", "token_accuracy", "exact_match"}
    assert re.search(r"Exact match +50.0% +0.0% +\+50.0% \(", CliRunner().invoke(app, words).stdout)


def test_losses_under_two_tokenizers_are_not_subtracted(learned, tmp_path):
    other = tiny.save(tmp_path / "other", words=tiny.tokenizer(kind="spaces"), layers=1)
    found = evaluate(learned, ROWS, baseline=other, max_new_tokens=12, limit=5)
    assert found["rows"] == 5 and found["difference"].keys() == {"exact_match"}
    assert any("do not compare" in notice for notice in found["notices"])


def test_pairs_give_their_accuracy(learned, llama):
    pairs = [
        {"prompt": r["prompt"], "chosen": r["completion"], "rejected": "It is 1"} for r in ROWS
    ]
    found, margins = evaluate(learned, pairs, baseline=llama), []
    for plain in (Reference(learned), Reference(llama)):
        losses = [
            [plain.score(p["prompt"], p[k])[0] for k in ("rejected", "chosen")] for p in pairs
        ]
        margins.append(np.subtract(*np.transpose(losses)))
    assert found["pair_accuracy"] == np.mean(margins[0] > 0) != found["baseline"]["pair_accuracy"]
    assert (found["reward_accuracy"], found["exact_match"]) == (
        np.mean(margins[0] > margins[1]),
        None,
    )


def test_text_a_held_out_split_and_rows_that_were_cut(llama, tmp_path):
    tiny.write_rows(tmp_path / "train.jsonl", [{"text": "a"}] * 3)
    tiny.write_rows(tmp_path / "test.jsonl", [{"text": "It is it"}] * 2)
    found = evaluate(llama, tmp_path)
    assert (found["rows"], found["exact_match"]) == (2, None)
    found = evaluate(llama, [ROWS[0], {"prompt": "Q", "completion": "x" * 60}], max_length=50)
    assert (found["cut"], found["answered"]) == (1, 1)


def test_no_answer_runs_past_the_models_last_position(model_folder):
    rows = [{"prompt": "x" * length, "completion": "A"} for length in (5, 230)]
    assert evaluate(model_folder("gpt2"), rows, max_new_tokens=40)["answered"] == 2


@pytest.mark.parametrize(
    ("answer", "wanted", "pattern", "right"),
    [
        (" 42\n", "42", None, True),
        ("42.0", "42", None, False),
        ("yes", "Yes", None, False),
        ('{"a": [1, 2],\n"b": null}', '{"b":null,"a":[1,2]}', None, True),
        ('{"a": "1"}', '{"a": 1}', None, False),
        ("[0.10000000000000001]", "[0.1]", None, False),
        ('{"a": 1} and more', '{"a": 1}', None, False),
        ("<think>3?</think> 4", "<think>so</think>4", None, True),
        ("#### 3\n#### 7", "x\n#### 7", "#### (.*)", True),
        ("7", "#### 7", "#### (.*)", False),
        ("no idea", "none either", "[0-9]+", False),
    ],
)
def test_what_counts_as_the_same_answer(answer, wanted, pattern, right):
    assert matches(answer, wanted, pattern and re.compile(pattern)) is right


@pytest.mark.parametrize(
    ("rows", "lost", "gained"), [(10, 0, 0.2), (40, 0.1, 0.3), (200, 0.05, 0.05)]
)
def test_the_interval_of_a_share_covers_the_truth(rows, lost, gained):
    draws = np.random.default_rng(0).random((1000, rows))
    found = [_change_of_share(draw < lost, draw > 1 - gained) for draw in draws]
    assert np.mean([one["low"] <= gained - lost <= one["high"] for one in found]) > 0.93


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"answer_pattern": "("}, "not a regular expression"),
        ({"answer_pattern": "a", "answers": False}, "Drop --no-answers"),
        ({"limit": 0}, "--limit"),
        ({"memory": "1MB"}, "needs at least"),
        ({"baseline": "./missing"}, "missing: is not a folder"),
    ],
)
def test_bad_options_are_refused(llama, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(llama, ROWS, **options)
