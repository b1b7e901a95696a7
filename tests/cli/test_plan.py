import json

import numpy as np
import pytest
from typer.testing import CliRunner

from thalweg.batching import Plan, ScalingLaw, late_switch
from thalweg.cli._app import app

LAW = ScalingLaw(1.5, 3.0, 0.4, 2.0, 0.55, tau=20.0)
PILOTS = {"4": [4] * 800, "32": [32] * 100, "4,32@400": [4] * 400 + [32] * 50}
SEESAW = ("seesaw", "--batch-size", 64, "--total-samples", 64_000)


def thalweg(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)])


@pytest.fixture
def pilots(tmp_path):
    arguments = []
    for number, (spec, sizes) in enumerate(PILOTS.items()):
        steps = np.linspace(1, len(sizes), 25).round()
        rows = zip(steps, LAW.predict(Plan(sizes), steps), strict=True)
        text = "Wall time,Step,Value\n" + "".join(f"0,{step},{loss}\n" for step, loss in rows)
        (path := tmp_path / f"[b]{number}.csv").write_text(text)
        arguments += [path, "--pilot-batch", spec]
    return ["switch", *arguments, "--total-samples", 12_800]


@pytest.mark.parametrize(("name", "saved"), [("cosine", 0.400), ("linear", 0.421), ("wsd", 0.094)])
def test_seesaw_writes_the_plan_that_it_describes(tmp_path, name, saved):
    done = thalweg(*SEESAW, "--schedule", name, "--out", out := tmp_path / "plan.csv", "--json")
    found, plan = json.loads(done.stdout), Plan.from_csv(out)
    assert (found["steps"], found["total_samples"]) == (len(plan), 64_000)
    assert list(map(tuple, found["stages"])) == plan.stages
    assert 1 - len(plan) / found["base_steps"] == pytest.approx(saved, abs=0.005)


def test_seesaw_draws_and_speaks_of_steps_and_not_of_speed(tmp_path):
    done = thalweg(*SEESAW, "--multiple-of", 64, "--plot", picture := tmp_path / "a.png")
    assert "in place of 1,000" in done.stdout and "faster" not in done.stdout
    assert done.stdout.count("%  ") == 4 and picture.read_bytes().startswith(b"\x89PNG")


def test_switch_finds_the_plan_of_the_law_behind_its_pilots(pilots, tmp_path):
    out, picture = tmp_path / "plan.csv", tmp_path / "a.svg"
    found = json.loads(thalweg(*pilots, "--out", out, "--plot", picture, "--json").stdout)
    best, plan = late_switch(LAW, total_samples=12_800, batch_sizes=[4, 32]), Plan.from_csv(out)
    assert found["loss"] == pytest.approx(LAW.predict(best), abs=1e-3) == LAW.predict(plan)
    for one in found["constant"]:
        alone = Plan([one["batch_size"]] * one["steps"])
        assert one["loss"] == pytest.approx(LAW.predict(alone), abs=2e-3)
    for share in found["switch"]["span"]:
        edge = Plan([4] * round(share * 3200) + [32] * round((1 - share) * 400))
        assert LAW.predict(edge) - LAW.predict(best) == pytest.approx(0.005, abs=1e-3)
    assert all(one["error"] < 1e-3 and one["left_out_error"] > 0 for one in found["pilots"])
    assert "<svg" in picture.read_text()


def test_switch_prints_its_budget_its_pilots_and_its_doubts(pilots):
    done = thalweg(*pilots, "--max-steps", 1000, "--batch-sizes", "4,64", "--schedule", "linear")
    assert "over --max-steps" in done.stdout and "[b]2.csv" in done.stdout
    assert "within 0.005" in done.stdout and "when left out" in done.stdout
    assert "64 is outside" in done.stderr
    assert "learning rate and the batch size together" in done.stderr


def test_bad_input_exits_2_and_writes_over_nothing(pilots, tmp_path):
    (mine := tmp_path / "mine.csv").write_text("mine")
    cases = {
        "--force": [*SEESAW, "--out", mine],
        "must end in .png": [*SEESAW, "--plot", tmp_path / "a.gif"],
        "such as 0.1": [*SEESAW, "--warmup", 100],
        "not a multiple": [*SEESAW, "--multiple-of", 48],
        "also an input": [*pilots, "--out", pilots[1], "--force"],
        "at least 400": [*pilots, "--max-steps", 399],
        "like 256,2048": [*pilots, "--batch-sizes", "big"],
        "--pilot-batch": [*pilots[:2], *pilots[-2:]],
    }
    for words, arguments in cases.items():
        done = thalweg(*arguments)
        assert (done.exit_code, done.stdout) == (2, "") and words in done.stderr
    assert mine.read_text() == "mine" and len(list(tmp_path.iterdir())) == 4
