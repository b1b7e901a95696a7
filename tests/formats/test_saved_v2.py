"""Never regenerate ``v2``: a run of four steps stopped after two, and a finished run's record.

Both are of the model and the rows in ``v1``. The checkpoint holds ``SpectralAdafactor``'s state.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests import processes
from tests.formats.test_saved import CONTEST, OPTIONS, V1
from thalweg.finetune import compare_optimizers, finetune

V2 = Path(__file__).parent / "v2"
pytestmark = pytest.mark.usefixtures("blank_plots")


def test_a_version_2_run_resumes(tmp_path):
    out = shutil.copytree(V2 / "spectral", tmp_path / "out")
    record = finetune(V1 / "model", V1 / "rows.jsonl", out=out, **OPTIONS)
    wanted = json.loads((V2 / "losses.json").read_text())
    assert (record["resumed_from"], record["settings"]["optimizer"]) == (2, "spectral")
    assert [line["loss"] for line in processes.metrics(out)] == pytest.approx(wanted, rel=1e-3)


def test_a_version_2_result_is_reported(tmp_path):
    out = shutil.copytree(V2 / "finished", tmp_path / "out")
    record = finetune(V1 / "model", V1 / "rows.jsonl", out=out, **OPTIONS)
    assert record == json.loads((V2 / "finished/run.json").read_text())


def test_a_version_2_comparison_is_reported(tmp_path):
    out = shutil.copytree(V2 / "comparison", tmp_path / "out")
    saved = json.loads((out / "comparison.json").read_text())
    result = compare_optimizers(V1 / "model", V1 / "rows.jsonl", out=out, **CONTEST)
    assert {name: arm.scores for name, arm in result.items()} == {
        name: arm["scores"] for name, arm in saved["arms"].items()
    }


def test_a_version_1_run_keeps_its_default_optimizer_until_it_is_replaced(tmp_path):
    out = shutil.copytree(V1 / "layerwise", tmp_path / "out")
    arguments, options = (V1 / "model", V1 / "rows.jsonl"), OPTIONS | {"out": out}
    with pytest.raises(ValueError, match="--optimizer layerwise, not spectral"):
        finetune(*arguments, **options, optimizer="spectral")
    record = finetune(*arguments, **options, force=True)
    assert (record["resumed_from"], record["settings"]["optimizer"]) == (2, "layerwise")
    assert finetune(*arguments, **options) == record
    assert finetune(*arguments, **options, force=True)["settings"]["optimizer"] == "spectral"


def test_a_version_1_result_is_missed_when_gone_and_replaced_by_force(tmp_path):
    out = shutil.copytree(V1 / "model", tmp_path / "out")
    shutil.copy(V1 / "finished/run.json", out)
    (out / "model.safetensors").rename(out / "model-00001-of-00001.safetensors")
    index = {"weight_map": {"any": "model-00001-of-00001.safetensors"}}
    (out / "model.safetensors.index.json").write_text(json.dumps(index))
    (out / "model-mine.safetensors").write_text("mine")
    gone = shutil.copytree(out, tmp_path / "gone", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(ValueError, match="is gone"):
        finetune(V1 / "model", V1 / "rows.jsonl", out=gone, **OPTIONS)
    finetune(V1 / "model", V1 / "rows.jsonl", out=out, force=True, **OPTIONS)
    assert {path.name for path in out.glob("model*")} == {
        "model.safetensors",
        "model-mine.safetensors",
    }


def test_a_version_1_run_does_not_resume_under_another_template(tmp_path):
    out, model = (shutil.copytree(V1 / name, tmp_path / name) for name in ("layerwise", "model"))
    with (model / "chat_template.jinja").open("a") as file:
        file.write(" ")
    with pytest.raises(ValueError, match="another chat template"):
        finetune(model, V1 / "rows.jsonl", out=out, **OPTIONS)
