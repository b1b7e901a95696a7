"""--seesaw and --plan."""

import collections
import json
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import processes, tiny
from thalweg.batching import Curve, Plan
from thalweg.finetune import finetune, preview
from thalweg.finetune._data._ramp import PlannedBatches

PLAN = Plan([2, 2, 5, 40, 3], [0.5, 1, 1, 0.7, 0.1])


class Numbers(list):
    """Rows that are their own numbers."""

    index = property(lambda self: {"end": np.array(self) % 7})


@given(st.integers(1, 60), st.lists(st.integers(1, 12), min_size=1, max_size=80))
def test_epochs_are_whole_and_any_step_can_be_had_alone(rows, sizes):
    plan, seen = Plan(sizes), collections.Counter()
    batches = PlannedBatches(Numbers(range(rows)), plan, 3)
    for step, size in enumerate(sizes):
        within = seen.total() // rows == (seen.total() + size - 1) // rows
        seen.update(found := batches[step])
        assert len(found) == size and (len(set(found)) == size or not within)
        assert max(seen.values()) - min(seen[row] for row in range(rows)) <= 1
    assert PlannedBatches(Numbers(range(rows)), plan, 3)[step] == found


def stop_after(step):
    return lambda now: now["step"] == step and signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("optimizer", ["layerwise", "adamw"])
def test_a_plan_is_followed_and_resumed_exactly(llama, rows_file, tmp_path, optimizer):
    PLAN.to_csv(path := tmp_path / "plan.csv")
    options = {"plan": path, "optimizer": optimizer, "lr": 0.01, "samples": 0}
    finetune(llama, rows_file, out=(whole := tmp_path / "a"), **options)
    lines = processes.metrics(whole)
    assert [line["batch_size"] for line in lines] == PLAN.batch_sizes.tolist()
    assert [line["lr"] for line in lines] == pytest.approx(0.01 * PLAN.lr_factors)
    assert Curve.from_csv(whole, PLAN).losses.tolist() == [line["loss"] for line in lines]
    assert "Batch size" in (whole / "report.html").read_text()
    with pytest.raises(KeyboardInterrupt):
        finetune(llama, rows_file, out=(out := tmp_path / "b"), on_step=stop_after(3), **options)
    Plan([2] * 5).to_csv(other := tmp_path / "other.csv")
    with pytest.raises(ValueError, match="other plan files"):
        finetune(llama, rows_file, out=out, **options | {"plan": other})
    assert finetune(llama, rows_file, out=out, **options)["resumed_from"] == 3
    assert not tiny.moved(tiny.saved_weights(whole), tiny.saved_weights(out))


def test_seesaw_trains_on_the_same_tokens_at_the_same_peak_rate_in_fewer_steps(
    llama, rows_file, tmp_path
):
    def train(name, **options):
        settings = {"epochs": 3, "batch_size": 4, "samples": 0} | options
        return finetune(llama, rows_file, out=tmp_path / name, **settings)

    base, ramped = train("base"), train("whole", seesaw=True)
    assert (base["steps"], ramped["steps"]) == (27, 17) and ramped["tokens"] == base["tokens"]
    assert ramped["settings"]["lr"] == base["settings"]["lr"]
    gain = base["eval_loss_before"] - base["eval_loss_after"]
    assert ramped["eval_loss_after"] < base["eval_loss_after"] + 0.25 * gain
    with pytest.raises(KeyboardInterrupt):
        train("cut", seesaw=True, on_step=stop_after(12))
    with pytest.raises(ValueError, match="--seesaw True, not False"):
        train("cut")
    assert train("cut", seesaw=True)["resumed_from"] == 12
    assert not tiny.moved(*(tiny.saved_weights(tmp_path / name) for name in ("whole", "cut")))


@pytest.mark.whole
def test_on_two_processes_a_plan_gives_the_losses_of_one(llama, rows_file, tmp_path):
    PLAN.to_csv(path := tmp_path / "plan.csv")
    finetune(llama, rows_file, out=tmp_path / "1", plan=path, optimizer="adamw", samples=0)
    flags = ("--out", tmp_path / "2", "--plan", path, "--optimizer", "adamw", "--samples", 0)
    done = processes.succeed(
        "-m", "thalweg", "finetune", llama, rows_file, *flags, "--json", ranks=2
    )
    one, two = ([line["loss"] for line in processes.metrics(tmp_path / name)] for name in "12")
    assert json.loads(done.stdout)["steps"] == 5 and one == pytest.approx(two, rel=1e-4)


def test_the_forecast_is_that_of_the_largest_batch(tmp_path):
    model = tiny.save(tmp_path / "model", width=256)
    rows = tiny.write_rows(
        tmp_path / "a.jsonl", [{"prompt": f"{n:02}", "completion": "a" * 200} for n in range(70)]
    )

    def forecast(**options):
        found = preview(model, rows, max_steps=50, **options)
        return found["largest_batch"], found["memory_bytes"]

    assert forecast(batch_size=16, seesaw=True) == forecast(batch_size=64)
    assert forecast(batch_size=16, seesaw=True, max_batch_size=32) == forecast(batch_size=32)
    assert forecast(batch_size=64)[1] > forecast(batch_size=32)[1]
    adamw = {"batch_size": 16, "optimizer": "adamw", "micro_batch_size": 16}
    assert forecast(seesaw=True, **adamw) == (64, forecast(**adamw)[1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seesaw": True, "minutes": 1}, "needs the number of steps"),
        ({"max_batch_size": 9}, "cap of --seesaw"),
        ({"plan": "plan.csv", "epochs": 2}, "drop --epochs"),
        ({"plan": "plan.csv", "seesaw": True}, "drop --seesaw"),
        ({"plan": "plan.csv"}, "plan.csv: cannot be read"),
        ({"plan": PLAN}, "to_csv"),
    ],
)
def test_what_does_not_go_together_is_refused(llama, rows_file, options, words):
    with pytest.raises(ValueError, match=words):
        preview(llama, rows_file, **options)
