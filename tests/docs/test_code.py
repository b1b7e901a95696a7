"""The manual's Python runs: a page's blocks in order, in one namespace and an empty folder.

What a page leaves to its reader (a model, a loader, a file) comes from ``names(monkeypatch)`` in
``setups/PAGE.py``. It runs in that folder, returns a dict, and may yield it to clean up after. A
block below ``<!-- not run: REASON -->`` is only compiled, and has its imports resolved.
"""

import ast
import contextlib
import inspect
import runpy
from pathlib import Path

import pytest
import torch

from tests.docs.pages import blocks, each_page
from tests.finetune.hub import loopback_only

SETUPS = Path(__file__).parent / "setups"


@pytest.fixture
def offline(monkeypatch):
    loopback_only(monkeypatch)


def supplied(setup, monkeypatch):
    names = runpy.run_path(str(setup))["names"] if setup.exists() else lambda monkeypatch: {}
    if inspect.isgeneratorfunction(names):
        return contextlib.contextmanager(names)(monkeypatch)
    return contextlib.nullcontext(names(monkeypatch))


def run(text, filename, names):
    namespace = {"__name__": "__main__"} | names
    for block in blocks(text, "python", "py"):
        # Padded, so that a traceback points at the page's own line.
        tree = ast.parse("\n" * (block.line - 1) + block.code, filename)
        if block.not_run:
            compile(tree, filename, "exec")
            tree.body = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
        exec(compile(tree, filename, "exec"), namespace)
    return namespace


@each_page(lambda text: blocks(text, "python", "py"))
def test_a_pages_python_runs(page, tmp_path, monkeypatch, offline, blank_plots):
    name = page.stem.lower().replace("-", "_")
    setup = SETUPS / f"{name}.py"
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with supplied(setup, monkeypatch) as names:
        run(page.read_text(encoding="utf-8"), str(page), names)


def test_blocks_share_their_names_and_a_marked_one_only_imports():
    text = "```python\na = b\n```\n- Then:\n  ```python\n  a += 1\n  ```\n```\nnot code\n```\n"
    text += "<!-- not run: it costs -->\n```python\nfrom math import {}\na = 0\n```\n"
    assert run(text.format("pi"), "page.md", {"b": 1})["a"] == 2
    with pytest.raises(ImportError):
        run(text.format("pie"), "page.md", {"b": 1})
