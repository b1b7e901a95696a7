"""The small mode of benchmarks/gpu.py."""

import json
import runpy

import pytest

from tests.processes import ROOT


def test_the_small_mode_checks_measures_and_saves(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    main, out = runpy.run_path(str(ROOT / "benchmarks/gpu.py"))["main"], tmp_path / "gpu.json"
    assert main(["--small", "--out", str(out)]) == 0
    saved = json.loads(out.read_text())
    runs = {run["method"]: run for run in saved["runs"]}
    assert saved["check"]["agrees"] and runs.keys() == {"thalweg", "LoRA", "AdamW"}
    assert all(len(run["seconds"]) == 5 for run in runs.values())
    assert runs["thalweg"]["strategy"] == "resident" and runs["thalweg"]["forecast_bytes"]
    for arguments in (["--small", "--out", str(out)], ["--device", "cpu"]):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
