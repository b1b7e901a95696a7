"""Validation during a run, the weights that are kept, and what the verdict may claim."""

import json

import numpy as np
import pytest

from tests import processes, tiny
from tests.finetune.test_resume import CrashError, at_step, interrupted
from tests.finetune.test_run import stock_loss
from thalweg.finetune import finetune
from thalweg.finetune._train._verdict import paired_interval, verdict

# Each prompt has an answer of its own, so the training rows can only be learned by heart.
WORDS = ["".join(word) for word in np.random.RandomState(0).choice(list("qxzjkvw"), (20, 6))]
ROWS = [{"prompt": f"Word {n}?", "completion": word} for n, word in enumerate(WORDS)]
OVERFIT = {"max_steps": 40, "lr": 0.03, "eval_every": 4, "samples": 0}


@pytest.fixture
def files(tmp_path):
    data, held_out = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    return tiny.write_rows(data, ROWS[:4]), tiny.write_rows(held_out, ROWS[16:])


def curve(folder):
    lines = map(json.loads, (folder / "eval.jsonl").read_text().splitlines())
    return {line["step"]: line["eval_loss"] for line in lines}


@pytest.mark.parametrize("optimizer", ["spectral", "lora"])
def test_a_run_that_overfits_keeps_its_best_weights(llama, files, tmp_path, optimizer):
    out, options = tmp_path / "out", OVERFIT | {"eval_data": files[1], "optimizer": optimizer}
    record = finetune(llama, files[0], out=out, **options)
    losses = curve(out)
    assert list(losses) == list(range(0, 41, 4))
    assert record["kept_step"] == min(losses, key=losses.get) < record["steps"] == 40
    assert record["eval_loss_after"] == pytest.approx(min(losses.values()), rel=1e-4)
    assert record["eval_loss_after"] == pytest.approx(stock_loss(out, ROWS[16:]), rel=1e-4)
    assert any("overfitting" in notice for notice in record["notices"])

    last = finetune(
        llama, files[0], out=out, **options, keep="last", force=True, export_anyway=True
    )
    assert (last["kept_step"], curve(out)) == (40, losses)
    assert last["eval_loss_after"] == pytest.approx(losses[40], rel=1e-4)
    assert any("--keep best" in notice for notice in last["notices"])


def test_a_small_lead_counts_only_under_keep_best(llama, rows_file, tmp_path, monkeypatch):
    for keep, kept in ((None, 3), ("best", 2)):
        losses = iter([2.0, 1.0, 1.01])
        name = "thalweg.finetune._train._validation.loss_of"
        monkeypatch.setattr(name, lambda *_, losses=losses: next(losses))
        options = {"max_steps": 3, "eval_every": 1, "keep": keep, "samples": 0}
        assert finetune(llama, rows_file, out=tmp_path / str(keep), **options)["kept_step"] == kept


def test_patience_stops_early_and_a_kill_changes_nothing(llama, files, tmp_path):
    options = OVERFIT | {"eval_data": files[1], "eval_every": 2, "patience": 3}
    whole = finetune(llama, files[0], out=tmp_path / "whole", **options)
    losses = curve(tmp_path / "whole")
    assert whole["steps"] == min(losses, key=losses.get) + 6 < 40
    out = interrupted(llama, files[0], tmp_path / "out", **options)
    # The best weights may now be ahead of the checkpoint.
    with pytest.raises(CrashError):
        finetune(llama, files[0], out=out, **options, on_step=at_step(whole["steps"] - 1))
    assert finetune(llama, files[0], out=out, **options)["kept_step"] == whole["kept_step"]
    assert curve(out) == losses
    assert not tiny.moved(tiny.saved_weights(out), tiny.saved_weights(tmp_path / "whole"))


def test_two_processes_keep_the_weights_that_one_does(llama, files, tmp_path):
    alone = finetune(llama, files[0], out=tmp_path / "one", eval_data=files[1], **OVERFIT)
    flags = ("--max-steps", 40, "--lr", 0.03, "--eval-every", 4, "--samples", 0, "--json")
    command = ("-m", "thalweg", "finetune", llama, files[0], "--eval-data", files[1], *flags)
    shared = json.loads(processes.succeed(*command, "--out", tmp_path / "two", ranks=2).stdout)
    assert shared["kept_step"] == alone["kept_step"] < 40
    assert shared["eval_loss_after"] == pytest.approx(alone["eval_loss_after"], rel=1e-2)


def test_by_default_validation_scores_a_small_share_of_what_is_trained(llama, tmp_path):
    data = tiny.write_rows(tmp_path / "a.jsonl", tiny.sums(800))
    record = finetune(llama, data, out=tmp_path / "long", batch_size=40, lr=1e-3, samples=0)
    lines = record["validations"]
    assert len(lines) == 11 and sum(line["rows"] for line in lines) <= 0.08 * 800
    short = finetune(llama, data, out=tmp_path / "short", max_steps=2, samples=0)
    assert curve(tmp_path / "short") == {0: short["eval_loss_before"], 2: short["eval_loss_after"]}


def test_validation_without_rows_is_refused(llama, rows_file, tmp_path):
    with pytest.raises(ValueError, match="--patience needs held-out rows"):
        finetune(llama, rows_file, out=tmp_path / "out", eval_rows=0, patience=2)
    assert not (tmp_path / "out").exists()


def test_the_interval_covers_the_true_change_in_95_of_100_samples():
    random, covered = np.random.RandomState(0), 0
    for _ in range(1000):
        counts = random.randint(5, 40, size=30)
        changes = counts * random.normal(-0.2, 0.3, size=30)
        _, low, high = paired_interval(np.zeros(30), changes, counts)
        covered += low < -0.2 < high
    assert 920 <= covered <= 970
    assert paired_interval([1] * 4, [0] * 4, [1] * 4) is None


def test_the_verdict_claims_only_what_the_rows_show(llama, rows_file, tmp_path):
    def said(name, **options):
        record = finetune(llama, rows_file, out=tmp_path / name, lr=1e-2, samples=0, **options)
        assert verdict(record)[0] in (tmp_path / name / "report.html").read_text()
        return verdict(record)

    words, tone = said("unseen", eval_rows=12)
    assert tone == "good" and "never trained on" in words and "95% interval" in words
    words, tone = said("few")
    assert tone == "" and "too few" in words and "improved" not in words
    words, tone = said("seen", eval_data=rows_file)
    assert tone == "" and "40 of the rows were also trained on" in words and "never" not in words
