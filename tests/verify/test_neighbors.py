"""The check on smaller data."""

import sys

import pytest

from thalweg.neighbors import DenoisedNeighbors
from thalweg.verify import verify
from thalweg.verify._papers import neighbors as paper

pytestmark = pytest.mark.filterwarnings("ignore:No noise floor")


@pytest.fixture
def verdicts(monkeypatch):
    # The same digits, whether or not MNIST is installed.
    monkeypatch.setitem(sys.modules, "mlxtend", None)
    images, name = paper.load_images()
    coarse = images.reshape(-1, 28, 28)[:1500, ::2, ::2].reshape(1500, -1)
    monkeypatch.setattr(paper, "load_images", lambda: (coarse, name))
    monkeypatch.setattr(paper, "SHAPES", ((4, 128), (8, 192)))
    monkeypatch.setattr(paper, "NOISES", (paper.JUDGED,))

    def run(**options):
        (entry,) = verify("neighbors", **options)["papers"]
        assert entry["error"] is None, entry["error"]
        return [claim["verdict"] for claim in entry["claims"]]

    return run


def test_every_claim_can_hold(verdicts, tmp_path):
    assert verdicts(report=tmp_path / "a.html") == ["holds"] * 5
    assert paper.TUNED in (tmp_path / "a.html").read_text()


def test_raw_search_in_its_place_shows_none_of_the_methods_claims(verdicts, monkeypatch):
    monkeypatch.setattr(paper, "DenoisedNeighbors", lambda **_: DenoisedNeighbors(noise=0))
    monkeypatch.setattr(paper, "EXCESS", 1)
    assert verdicts() == ["not shown"] * 5
