"""Preference data. "Unsafe" is the word zebra."""

import csv
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from tests import processes, tiny
from thalweg.cli._app import app
from thalweg.finetune import compare_optimizers, finetune, preview
from thalweg.finetune._config import OPTIMIZERS
from thalweg.finetune._train import _preference

FLAGS = [(True, True), (True, False), (False, True), (True, True), (False, False)]
PAIRS = [
    {"prompt": f"Is it {n}?", "chosen_safe": first, "rejected_safe": second}
    | {"chosen": "It is" + " zebra" * (not first), "rejected": "No" + " zebra" * (not second)}
    for n, (first, second) in enumerate(FLAGS * 6)
]
BARE = {"prompt": "Q", "chosen": "A", "rejected": "B"}
COUNTS = {"both_safe": 12, "with_margin": 6, "swapped": 6, "dropped": 6}


def pku(n, row):
    first, second = n % 2, 1 - n % 2
    return {"prompt": row["prompt"], "better_response_id": first, "safer_response_id": 0} | {
        **{f"response_{first}": row["chosen"], f"response_{second}": row["rejected"]},
        f"is_response_{first}_safe": row["chosen_safe"],
        f"is_response_{second}_safe": row["rejected_safe"],
    }


def say(role, text):
    return [{"role": role, "content": text}]


def as_chats(row, *, repeats, keeps):
    prompt = say("user", row["prompt"])
    chats = {s: prompt * repeats + say("assistant", row[s]) for s in ("chosen", "rejected")}
    return row | chats | {"prompt": {"text": row["prompt"], "chat": prompt}.get(keeps)}


def write_csv(path, rows, spell):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(
            {k: spell(v) if type(v) is bool else v for k, v in r.items()} for r in rows
        )
    return path


@pytest.fixture
def pairs(tmp_path):
    return tiny.write_rows(tmp_path / "pairs.jsonl", PAIRS)


def test_every_layout_and_spelling_gives_the_same_pairs(llama, pairs, tmp_path):
    wanted, numbered = preview(llama, pairs), [pku(*item) for item in enumerate(PAIRS)]
    assert (wanted["format"], wanted["pairs"], wanted["rows"]) == ("preference", COUNTS, 24)
    trained = [example["trained"] for example in wanted["examples"]]
    assert trained == [[f"{a}<|im_end|>"] for a in ("It is", "No", "It is", "No zebra")]
    forms = [(0, "text"), (0, "chat"), (1, "text"), (1, "chat"), (1, None)]
    layouts = [numbered, *([as_chats(r, repeats=a, keeps=b) for r in PAIRS] for a, b in forms)]
    files = [tiny.write_rows(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate(layouts)]
    for n, spell in enumerate((lambda v: str(v).upper(), lambda v: f" {v}".lower(), int)):
        files.append(write_csv(tmp_path / f"{n}.csv", (PAIRS, numbered)[n % 2], spell))
    for path in files:
        assert preview(llama, path) == wanted, path.name


def test_in_a_long_chat_only_what_follows_the_shared_turns_is_trained(llama, tmp_path):
    past = say("user", "a") + say("assistant", "b") + say("user", "c")
    row = PAIRS[2] | {side: past + say("assistant", side) for side in ("chosen", "rejected")}
    found = preview(llama, tiny.write_rows(tmp_path / "a.jsonl", [row | {"prompt": None}]))
    assert [e["trained"] for e in found["examples"]] == [
        ["rejected<|im_end|>"],
        ["chosen<|im_end|>"],
    ]


def test_the_steps_match_a_second_model_and_full_logits(llama, tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", PAIRS[:5])
    options = {"optimizer": "adamw", "lr": 1e-3, "beta": 0.4, "margin": 2.0, "eval_rows": 0}
    options |= {"batch_size": 4, "micro_batch_size": 3, "max_steps": 4, "samples": 0}
    finetune(llama, data, out=tmp_path / "out", **options)
    net, reference = (AutoModelForCausalLM.from_pretrained(llama) for _ in range(2))
    optimizer, words = torch.optim.Adam(net.parameters()), tiny.tokenizer()

    def gain(row, side):
        prompt = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        start, answer = (words(text)["input_ids"] for text in (prompt, row[side] + "<|im_end|>"))
        ids, labels = torch.tensor([start + answer]), torch.tensor([[-100] * len(start) + answer])
        return len(answer) * (reference(ids, labels=labels).loss - net(ids, labels=labels).loss)

    for line in processes.metrics(tmp_path / "out"):
        leads = [gain(row, "chosen") - gain(row, "rejected") for row in PAIRS[:4]]
        z = 0.4 * torch.stack(leads) * torch.tensor([1, 1, -1, 1]) - torch.tensor([0, 2, 2, 0])
        (loss := -torch.nn.functional.logsigmoid(z).mean()).backward()
        assert line["loss"] == pytest.approx(loss.item(), abs=2e-3)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_learns_and_resumes_exactly_without_scoring_the_reference_again(
    model_folder, pairs, tmp_path, monkeypatch, optimizer
):
    def train(name, **own):
        options = {"optimizer": optimizer, "epochs": 2, "batch_size": 5, "samples": 1, "lr": 3e-3}
        options |= {"margin": 10.0} | own
        return finetune(model_folder("gpt2"), pairs, out=tmp_path / name, **options)

    record = train("whole")
    assert record["safe_answer_loss_before"] > 0 and record["safe_answer_loss_after"] > 0
    assert "The safe answers" in (tmp_path / "whole/report.html").read_text(encoding="utf-8")
    unsafe = (record["eval_loss_before"] - 0.69315) / (10.00005 - 0.69315) * 4
    assert unsafe == pytest.approx(round(unsafe), abs=1e-4) and round(unsafe) > 0
    assert record["eval_loss_after"] < record["eval_loss_before"]
    assert record["pair_accuracy"] >= 0.5 and record["safety_accuracy"] == 1
    # GPT-2 has dropout, under which the first step would not begin at the reference.
    first = (processes.metrics(tmp_path / "whole")[0]["loss"] - 0.69315) / 9.3069 * 5
    assert first == pytest.approx(round(first), abs=1e-3)
    with pytest.raises(KeyboardInterrupt):
        train("cut", on_step=lambda now: now["step"] == 3 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(ValueError, match=r"--margin 10\.0, not 2"):
        train("cut", margin=2)
    monkeypatch.setattr("thalweg.finetune._run.score_reference", None)
    assert train("cut")["pair_accuracy"] == record["pair_accuracy"]
    assert not tiny.moved(*(tiny.saved_weights(tmp_path / name) for name in ("whole", "cut")))


def test_a_short_run_scores_only_the_pairs_that_it_reaches(llama, pairs, tmp_path, monkeypatch):
    passes, real = [], _preference.pair_rows
    monkeypatch.setattr(_preference, "pair_rows", lambda some: passes.extend(some) or real(some))
    record = finetune(
        llama,
        pairs,
        out=tmp_path / "a",
        max_steps=2,
        batch_size=1,
        samples=0,
        optimizer="layerwise",
    )
    assert len(passes) == 2 + 2 * 4 and not record["skipped_steps"]
    assert any("whatever --beta" in notice for notice in record["notices"])


def test_the_command_prints_the_counts_and_two_processes_agree_with_one(llama, pairs, tmp_path):
    flags = ["finetune", llama, pairs, "--optimizer", "lora", "--batch-size", 19, "--epochs", 2]
    done = CliRunner().invoke(app, list(map(str, [*flags, "--out", tmp_path / "1"])))
    assert "18 kept (12 both safe, 6 safe over unsafe), 6 swapped, 6 dropped" in done.stdout
    assert "of 4 held-out pairs" in done.stdout
    assert "of 4 held-out pairs" in (tmp_path / "1/report.html").read_text()
    processes.succeed("-m", "thalweg", *flags, "--out", tmp_path / "2", ranks=2)
    one, two = ([line["loss"] for line in processes.metrics(tmp_path / name)] for name in "12")
    assert one == pytest.approx(two, rel=1e-3)
    shown = CliRunner().invoke(app, list(map(str, [*flags, "--dry-run"]))).stdout
    assert "6 swapped" in shown and "Pair 2, the loser" in shown


def test_plain_dpo_needs_no_flags_and_heeds_none(llama, pairs, tmp_path, caplog):
    bare = [{key: value for key, value in row.items() if "safe" not in key} for row in PAIRS]
    path = tiny.write_rows(tmp_path / "bare.jsonl", bare)
    found = preview(llama, path)
    assert found == preview(llama, pairs, plain_dpo=True) and found["pairs"] == {"kept": 30}
    assert "trained with plain DPO" in caplog.text
    shown = CliRunner().invoke(app, ["finetune", str(llama), str(path), "--dry-run"]).stdout
    assert "30, trained with plain DPO" in shown and "safe" not in shown
    with pytest.raises(ValueError, match="--margin is for unsafe answers"):
        preview(llama, path, margin=2)


def test_weak_pairs_are_counted_and_a_prompt_is_held_out_whole(llama, tmp_path, caplog):
    long = PAIRS[1] | {"chosen": "a " * 90 + "b", "rejected": "a " * 90 + "zebra"}
    odd = [long, PAIRS[0] | {"chosen_safe": False}, PAIRS[0] | {"rejected": "It is"}]
    path = tiny.write_rows(tmp_path / "a.jsonl", PAIRS + odd)
    skipped = preview(llama, path, max_length=60)["skipped"]
    assert skipped == {"equal answers": 1, "the answers are equal within --max-length 60": 1}
    assert "1 answers are labelled safe" in caplog.text and "6 prompts have only" in caplog.text
    many = [row | {"chosen": f"It is {n}"} for row in PAIRS[:2] for n in range(5)]
    found = preview(llama, tiny.write_rows(path, many), eval_rows=3)
    assert (found["train_rows"], found["eval_rows"]) == (5, 3)


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([PAIRS[0], PAIRS[0] | {"chosen_safe": None}], {}, "line 2: 'chosen_safe' must be"),
        ([PAIRS[0] | {"rejected_safe": "unsafe"}], {}, "line 1: 'rejected_safe' must be"),
        ([pku(0, PAIRS[0]) | {"better_response_id": 2}], {}, "line 1: 'better_response_id'"),
        ([BARE | {"chosen_is_safe": True}], {}, "chosen_is_safe, which is not understood"),
        ([BARE | {"chosen_safe": True}], {}, "without rejected_safe.*--plain-dpo"),
        ([BARE] * 200 + PAIRS[:1], {}, "line 201: has chosen_safe"),
        (PAIRS[4:5], {}, "nothing is left.*1 dropped"),
        ([PAIRS[0] | {"prompt": None}], {}, "missing prompt"),
        (tiny.sums(2), {"beta": 0.2}, "--beta is for preference data"),
        (PAIRS, {"beta": 0}, "--beta must be"),
        (PAIRS, {"margin": 1, "plain_dpo": True}, "--margin is for unsafe"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(llama, tmp_path, rows, options, words):
    with pytest.raises(ValueError, match=words):
        preview(llama, tiny.write_rows(tmp_path / "a.jsonl", rows), **options)


def test_pairs_mix_with_nothing_else(llama, pairs, rows_file, tmp_path):
    with pytest.raises(ValueError, match="both be preference data"):
        preview(llama, pairs, eval_data=rows_file)
    with pytest.raises(ValueError, match="one kind at a time"):
        preview(llama, tmp_path)
    with pytest.raises(ValueError, match="cannot rank optimizers"):
        compare_optimizers(llama, pairs, out=tmp_path.with_name("contest"), minutes=1)
    assert preview(llama, pairs, completion_column="chosen")["format"] == "prompt-completion"
