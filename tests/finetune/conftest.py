import pytest

from thalweg.finetune._train import _evaluation, _rate_search


@pytest.fixture(autouse=True)
def _quick_runs(request, monkeypatch):
    """Plots, general text and trial runs are most of a tiny run. Tests marked whole keep them."""
    if request.node.get_closest_marker("whole"):
        return
    request.getfixturevalue("blank_plots")
    general = _evaluation.general_rows
    for module in ("_train._evaluation", "_compare._trial"):
        name = f"thalweg.finetune.{module}.general_rows"
        monkeypatch.setattr(name, lambda info: [row[:48] for row in general(info)[:1]])
    monkeypatch.setattr(_rate_search, "_CHEAP_STEPS", 0)
