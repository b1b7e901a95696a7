import gc
import os
import signal

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["DDE_BACKEND"] = "pytorch"
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# One thread here and in every child, so that their results agree bit for bit.
os.environ["OMP_NUM_THREADS"] = "1"

from pathlib import Path

import hypothesis
import pytest

from tests import tiny
from thalweg.finetune._model._quantised import import_bitsandbytes

# Before peft can import it in a way that fetches a kernel from the hub.
import_bitsandbytes()
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Returns a function that saves a tiny model with its tokenizer, once for each kind."""
    made = {}

    def folder(family="llama", template=tiny.CHATML, dtype="float32"):
        key = (family, template, dtype)
        if key not in made:
            made[key] = tiny.save(tmp_path_factory.mktemp(family), family, template, dtype)
        return made[key]

    return folder


@pytest.fixture
def llama(model_folder):
    return model_folder()


@pytest.fixture
def rows_file(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(40))


@pytest.fixture
def blank_plots(monkeypatch):
    """Drawing is half of a tiny run, so tests that look at no picture leave it out."""
    for kind in ("Lines", "Bars", "Intervals"):
        monkeypatch.setattr(f"thalweg._report.{kind}.image", lambda plot: "")


@pytest.fixture
def quick_runs(monkeypatch, blank_plots):
    """Scoring the general text is most of the other half."""
    monkeypatch.setattr("thalweg.finetune._train._evaluation.general_rows", lambda info: [])


@pytest.fixture
def real_data():
    folder = Path(os.environ.get("THALWEG_DATA", "/nonexistent"))
    if not folder.is_dir():
        pytest.skip("THALWEG_DATA does not name a folder with the real data sets")
    return folder


def pytest_collection_finish():
    # Else every collection of garbage walks through all of torch and transformers again.
    gc.collect()
    gc.freeze()
