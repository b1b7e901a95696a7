"""``v1/policy``: a tuning, and a search on scripted replies, stopped before scoring the last."""

import json
import shutil
from pathlib import Path

from tests.policy import toys
from thalweg.policy import Search, evolve, lunar_lander
from thalweg.policy._evaluate import Player

V1 = Path(__file__).parent / "v1/policy"


def test_a_version_1_search_opens_whole_and_carries_on(tmp_path, monkeypatch):
    toys.without_processes(monkeypatch)
    task, requests = lunar_lander(train_seeds=range(2), test_seeds=[10000]), []
    search = Search(
        task, lambda request: requests.append(request) or "", initial=[task.start], population=2,
        run_dir=shutil.copytree(V1 / "search", tmp_path / "out"),
    )  # fmt: skip
    found = [(one.operator, one.parents, one.status) for one in search.candidates]
    assert found == [
        ("initial", (), "ok"),
        ("init", (), "ok"),
        ("m1_m", (1,), "no_code"),
        ("m2_m", (1,), "ok"),
        ("e1", (3, 1), "ok"),
    ]
    best = search.best
    assert (best.id, best.thought, best.score) == (1, "Hover lower.", 0.7856191732644584)
    assert search.spent == 0.021374 and best.code in (V1 / "search/policy.py").read_text()
    search.run(6, report=False)
    (request,) = requests
    assert search.candidates[5].thought == "Damp the spin less." and len(request.images) == 1
    assert (request.operator, request.seed) == ("m1_m", 1277867659)


def test_a_version_1_tuning_opens_with_its_rounds(tmp_path, monkeypatch, blank_plots):
    batches, score = [], Player.score
    monkeypatch.setattr(Player, "score", lambda own, *job: batches.append(job) or score(own, *job))
    out = shutil.copytree(V1 / "tune", tmp_path / "out")
    options = {"train_seeds": 4, "test_seeds": 2, "max_steps": 40, "limits": toys.PROCESS}
    result = evolve("CartPole-v1", out=out, episodes=220, **options)
    saved = json.loads((V1 / "tune/result.json").read_text())
    assert all(result[key] == saved[key] for key in saved.keys() - {"thalweg", "isolation"})
    # After the first of its five rounds, another processor's eigenvectors may give other samples.
    assert sum(len(programs) > 1 for programs, _ in batches) < 5


def test_a_version_1_list_of_files_shows_what_may_be_deleted(tmp_path):
    out = shutil.copytree(V1 / "tune", tmp_path / "out")
    shutil.copy(V1 / "tune-files.jsonl", out / ".thalweg-files.jsonl")
    # Without its entries the journal accounts for no program, so only the list can.
    (journal := out / "journal.jsonl").write_text(journal.read_text().partition("\n")[0])
    Search(toys.line_task(), str, run_dir=out, force=True)
    assert not list(tmp_path.glob("out/*"))
