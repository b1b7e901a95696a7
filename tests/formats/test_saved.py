"""What earlier releases stored must still open. Never regenerate these files: add new ones.

``v1`` holds, for each optimizer, a four-step run stopped after step 2 and the state of each sign
optimizer after three steps; the record of a finished run; a journal of ``compare``; and the folder
of a comparison of optimizers.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import thalweg.optim
from tests import processes
from tests.compare import arms
from thalweg.compare import Arm, compare
from thalweg.finetune import compare_optimizers, finetune
from thalweg.lowrank import instant

V1 = Path(__file__).parent / "v1"
OPTIONS = {"max_steps": 4, "batch_size": 2, "lr": 0.02, "samples": 1}
CONTEST = {
    "minutes": 0.01,
    "optimizers": "layerwise,adamw",
    "trials": 1,
    "seeds": 2,
    "device": "cpu",
}
EXPECTED = json.loads((V1 / "expected.json").read_text())


@pytest.mark.parametrize("optimizer", EXPECTED)
def test_a_version_1_run_resumes(tmp_path, optimizer):
    out = shutil.copytree(V1 / optimizer, tmp_path / "out")
    record = finetune(V1 / "model", V1 / "rows.jsonl", out=out, optimizer=optimizer, **OPTIONS)
    assert (record["resumed_from"], record["steps"]) == (2, 4)
    losses = [line["loss"] for line in processes.metrics(out)]
    assert losses == pytest.approx(EXPECTED[optimizer], rel=1e-3)


def test_a_version_1_record_is_reported(tmp_path):
    out = shutil.copytree(V1 / "finished", tmp_path / "out")
    record = finetune(V1 / "model", V1 / "rows.jsonl", out=out, **OPTIONS)
    assert record == json.loads((V1 / "finished/run.json").read_text())


@pytest.mark.parametrize("name", ["ABSignSGD", "LayerwiseSignSGD"])
def test_a_version_1_optimizer_state_loads_whole(name):
    state = torch.load(V1 / f"{name}.pt", weights_only=True)
    layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(6))
    optimizer = getattr(thalweg.optim, name)(layers)
    optimizer.load_state_dict(state)
    assert optimizer.state_dict() == state
    assert (optimizer.param_groups[0]["lr"], getattr(optimizer, "active", 3)) == (0.25, 3)


def test_a_version_1_journal_is_resumed_without_a_run(tmp_path):
    out = shutil.copytree(V1 / "journal", tmp_path / "out")
    result = compare(arms.pair(lambda *_: 1 / 0), baseline="old", direction="min", run_dir=out)
    saved = json.loads((out / "expected.json").read_text())
    assert_same_arms(result, saved)
    assert result["new"].failures[0].error == "Unpicklable: too fast"


def test_a_version_2_journal_keeps_the_scores_of_the_examples(tmp_path):
    out = shutil.copytree(V1.parent / "v2/journal", tmp_path / "out")
    idle = {name: Arm(lambda *_: 1 / 0) for name in ("old", "new")}
    found = compare(idle, baseline="old", direction="min", run_dir=out)["new"]
    assert found.examples == 6 and found.interval == pytest.approx((-1.3896375, -0.8476958))


def test_a_version_1_comparison_of_optimizers_is_reported(tmp_path):
    out = shutil.copytree(V1 / "contest", tmp_path / "out")
    saved = json.loads((out / "comparison.json").read_text())
    result = compare_optimizers(V1 / "model", V1 / "rows.jsonl", out=out, **CONTEST)
    assert_same_arms(result, saved)
    assert (result.loss_before, result.recommended) == (saved["loss_before"], saved["recommended"])


def assert_same_arms(result, saved):
    assert list(result) == list(saved["arms"])
    for name, arm in saved["arms"].items():
        found = result[name]
        assert (found.scores, found.verdict) == (arm["scores"], arm["verdict"])
        assert (*found.interval, found.seconds) == pytest.approx((*arm["interval"], arm["seconds"]))
        assert list(map(list, found.runs[0].curve)) == arm["runs"][0]["curve"]


def test_a_version_1_run_on_pairs_resumes_with_its_reference(tmp_path, blank_plots):
    out = shutil.copytree(V1 / "pairs/run", tmp_path / "out")
    options = OPTIONS | {"samples": 0, "eval_rows": 2}
    record = finetune(V1 / "model", V1 / "pairs/pairs.jsonl", out=out, **options)
    losses = [*(line["loss"] for line in processes.metrics(out)), record["eval_loss_after"]]
    wanted = json.loads((V1 / "pairs/losses.json").read_text())
    assert record["resumed_from"] == 2 and losses == pytest.approx(wanted, rel=1e-2)


def test_a_version_1_state_of_instant_loads_whole():
    state, layer = torch.load(V1 / "Instant.pt", weights_only=True), torch.nn.Linear(32, 32)
    handle = instant(layer, every=4, calibration_steps=2)
    handle.load_state_dict(state)
    torch.testing.assert_close(handle.state_dict(), state, rtol=0, atol=0)
    assert state["steps"] == 5 and all(side["sums"].any() for side in state["sides"])
