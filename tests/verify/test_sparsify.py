"""The check on a few digits, with a clock that counts the edges that are sketched."""

import types

import pytest

from thalweg.sparsify import GraphSparsifier, HypergraphSparsifier, _reduce
from thalweg.verify import _adaptive_stream, verify
from thalweg.verify._papers import sparsify as paper


@pytest.fixture
def check(monkeypatch):
    monkeypatch.delenv("THALWEG_DATA", raising=False)
    monkeypatch.setattr(paper, "QUICK", paper._Scale(350, 2, 2))
    monkeypatch.setattr(paper, "PER_NODE", 8)
    monkeypatch.setattr(paper, "CUT_EPSILONS", (0.2,))
    monkeypatch.setattr(paper, "EPSILON", 0.7072)
    # On so short a stream the plain tree is not far behind. This gives a claim that can be broken.
    monkeypatch.setitem(paper.METHODS, paper.PLAIN, paper.METHODS["uniform"])
    sketched, sketch = [], _reduce.make_sketch

    def counted(edges, *rest):
        sketched.append(len(edges))
        return sketch(edges, *rest)

    monkeypatch.setattr(_reduce, "make_sketch", counted)
    monkeypatch.setattr(paper, "time", types.SimpleNamespace(perf_counter=lambda: sum(sketched)))

    def run(**options):
        (entry,) = verify("sparsify", **options)["papers"]
        assert entry["error"] is None, entry["error"]
        return entry, [claim["verdict"] for claim in entry["claims"]]

    return run


def test_the_claims_hold_where_the_size_allows(check, tmp_path):
    entry, verdicts = check(report=tmp_path / "a.html")
    assert [verdicts[0], *verdicts[3:]] == ["holds", "not tested", *["holds"] * 7], entry["claims"]
    assert all(name in (tmp_path / "a.html").read_text() for name in paper.METHODS)
    # So short a stream saves too few reductions. With the times of a long one, the rule is met.
    rule, figures = paper.PAPER.claims[1].judge, entry["figures"]
    assert verdicts[1] == "not shown"
    for race in figures["races"].values():
        tuned, ours = (race["arms"][name]["means"] for name in (paper.TUNED, paper.OURS))
        assert ours["seconds"] < tuned["seconds"]
        tuned |= {"seconds": 3 * ours["seconds"], "test": ours["test"]}
    assert rule(figures)[0]


def test_claims_fail_when_the_weights_are_wrong(check, monkeypatch):
    class Inflating(GraphSparsifier):
        def result(self):
            return 20 * super().result()

    class Forgetting(HypergraphSparsifier):
        def result(self, *, hold=None):
            incidence, weights = super().result(hold=hold)
            return incidence, weights / 10 if hold else weights

    monkeypatch.setattr(paper, "GraphSparsifier", Inflating)
    monkeypatch.setattr(_adaptive_stream, "HypergraphSparsifier", Forgetting)
    monkeypatch.setattr(paper.MinCutSketch, "min_cut", lambda self: (0.0, None))
    _, verdicts = check()
    assert [verdicts[i] for i in (0, 1, 2, 5, 8, 9, 10)] == ["not shown"] * 7
