import pytest

from tests.policy import standin, toys
from thalweg.policy import Task
from thalweg.verify import verify
from thalweg.verify._papers import mles as paper


@pytest.fixture
def server(monkeypatch):
    with standin.serving(monkeypatch) as server:
        yield server


@pytest.fixture
def check(server, monkeypatch):
    task = toys.line_task(start=toys.walker(0.3, 0.3))
    monkeypatch.setattr(paper, "lunar_lander", lambda: task)
    monkeypatch.setattr(paper, "evaluate", toys.reference)
    monkeypatch.setattr(paper, "QUICK", paper._Scale(2, 150, 4, 2))
    toys.without_processes(monkeypatch)

    def run():
        (entry,) = verify("mles")["papers"]
        assert entry["error"] is None, entry["error"]
        return [claim["verdict"] for claim in entry["claims"]], entry["claims"][0]["measured"]

    return run


@pytest.fixture
def idle_tuning(monkeypatch):
    monkeypatch.setattr(paper, "tune", lambda code, task, **options: code)
    monkeypatch.setattr(paper, "cartpole", lambda: Task("CartPole-v1", test_seeds=[99]))


def name_a_model(monkeypatch, server, folder, **more):
    given = {"PROVIDER": "openai", "MODEL": "stand-in", "PRICE": "2 8", "DIR": folder}
    given |= {"MAX_TOKENS": 4096}
    for name, value in (given | {"BASE_URL": server.url("openai")} | more).items():
        monkeypatch.setenv(f"THALWEG_MLES_{name}", str(value))


def test_without_an_endpoint_the_claim_is_not_tested_and_the_baseline_holds(
    check, server, monkeypatch
):
    monkeypatch.setattr(paper, "QUICK", paper._Scale(1, 150, 4, 2))
    pole = toys.line_task(
        score=lambda episodes: 520 + sum(e.total for e in episodes) / len(episodes)
    )
    monkeypatch.setattr(paper, "cartpole", lambda: pole)
    verdicts, measured = check()
    assert verdicts == ["not tested", "holds", "holds"] and "THALWEG_MLES_MAX_SPEND" in measured
    assert not server.calls


def test_an_endpoint_without_a_cap_is_not_called_and_idle_tuning_is_not_shown(
    check, idle_tuning, server, monkeypatch, tmp_path
):
    name_a_model(monkeypatch, server, tmp_path)
    verdicts, measured = check()
    assert verdicts == ["not tested", "not shown", "not shown"] and not server.calls
    assert measured.endswith("THALWEG_MLES_MAX_SPEND is not set.")


def test_one_cap_covers_all_searches_and_pictures_must_matter(
    check, idle_tuning, server, monkeypatch, tmp_path
):
    name_a_model(monkeypatch, server, tmp_path, MAX_SPEND=0.045)
    server.write = lambda text: toys.fenced(toys.walker(*[1 if "picture" in text else 0.5] * 2))
    verdicts, measured = check()
    assert (
        verdicts[0] == "not tested" and "raise the cap" in measured and 0 < server.billed <= 0.045
    )
    name_a_model(monkeypatch, server, tmp_path, MAX_SPEND=1)
    assert check()[0][0] == "holds" and len(server.calls) == 4 * 7
    name_a_model(monkeypatch, server, tmp_path, MAX_SPEND=1, MODEL="blind")
    server.write = lambda text: toys.fenced(toys.walker(1, 1))
    assert check()[0][0] == "not shown"
