"""The examples, in their folder and in the docstrings."""

import doctest
import importlib
import pkgutil
import re
import runpy

import pytest
import transformers

import thalweg
from tests.processes import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_an_example_runs_and_shows_a_gain(path, capsys):
    for name in re.findall(r'^MODEL = "(.*)"', path.read_text(), re.MULTILINE):
        try:
            transformers.utils.cached_file(name, "model.safetensors")
        except OSError:
            pytest.skip(f"{name} cannot be downloaded")
    runpy.run_path(str(path), run_name="__main__")
    costs = re.findall(r"(?:loss|error|steps|edges|copies) (\S+) -> (\S+)", capsys.readouterr().out)
    assert costs and all(float(after) < 0.8 * float(before) for before, after in costs)


def test_the_docstrings_are_right():
    names = [module.name for module in pkgutil.walk_packages(thalweg.__path__, "thalweg.")]
    # These import Triton or Liger, and have no examples.
    names = [name for name in names if not name.endswith(("._triton", "._fused", "._liger"))]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)
