import itertools
import json
import random
import threading
import time

import pytest

from tests.policy import toys
from thalweg.policy import Reply, Search, _buyer

PROGRAM = toys.fenced(toys.walker(1, 1))


class RefusedError(Exception):
    def __init__(self, status_code):
        self.status_code = status_code


class Priced:
    """Reserves 0.1 a call. ``answer(n, request)`` gives the nth reply."""

    def __init__(self, answer):
        self.answer, self.count, self.calls = answer, itertools.count(), []

    def max_cost(self, request):
        return 0.1

    def __call__(self, request):
        self.calls.append(request)
        return self.answer(next(self.count), request)


@pytest.fixture
def run(tmp_path, scored, monkeypatch):
    monkeypatch.setattr(_buyer, "PAUSES", (0,) * 7)

    def run(proposer, proposals=100, folder="run", **options):
        search = Search(toys.line_task(), proposer, run_dir=tmp_path / folder, **options)
        search.run(proposals, report=False)
        return search

    return run


def failing(status, times):
    def answer(number, request):
        if number < times:
            raise RefusedError(status)
        return Reply(PROGRAM, cost=0.01)

    return Priced(answer)


def test_the_cap_stops_at_the_same_request_whatever_the_concurrency(run):
    def answer(number, request):
        time.sleep(random.random() / 500)
        return Reply(PROGRAM, cost=(request.seed % 9 + 1) / 100)

    one, many = (run(Priced(answer), folder=str(n), max_spend=1, concurrency=n) for n in (1, 8))
    assert one.stop_reason == many.stop_reason == "spend" and 0.9 < one.spent == many.spent <= 1
    assert one.candidates == many.candidates


@pytest.mark.parametrize("seed", range(4))
def test_under_concurrency_and_errors_the_cap_is_never_passed(run, tmp_path, seed):
    draw, exposed = random.Random(seed), []

    def answer(number, request):
        # What would be owed if the process died now, by the journal alone.
        lines = (tmp_path / "run/journal.jsonl").read_text().split("\n")[1:-1]
        costs = {
            entry["call"]: entry["cost"] for entry in map(json.loads, lines) if "call" in entry
        }
        exposed.append((number < len(costs), sum(costs.values())))
        time.sleep(draw.random() / 500)
        if draw.random() < 0.3:
            raise RefusedError(draw.choice([429, 500, 529, 400]))
        return Reply(PROGRAM, cost=draw.choice([0.02, 0.1]))

    proposer = Priced(answer)
    for _ in range(30):
        try:
            search = run(proposer, max_spend=2, concurrency=6)
            break
        except RefusedError:
            pass
    assert all(reserved and owed <= 2 + 1e-9 for reserved, owed in exposed)
    assert search.stop_reason == "spend" and 1.9 < search.spent <= 2


def test_spend_survives_resuming_and_text_without_a_bill_costs_its_reservation(run):
    proposer = Priced(lambda *_: PROGRAM)
    assert run(proposer, max_spend=0.3).spent == 0.3 and len(proposer.calls) == 3
    assert run(proposer, max_spend=0.2).stop_reason == "spend" and len(proposer.calls) == 3
    done = run(proposer, 5, max_spend=0.5)
    assert (done.spent, done.stop_reason, len(proposer.calls)) == (0.5, "proposals", 5)


def test_each_retry_is_reserved_and_they_are_few(run):
    assert run(failing(500, 2), 1, "a", max_spend=1).spent == 0.21
    stopped = run(proposer := failing(504, 9), 1, "b", max_spend=0.25)
    assert (stopped.stop_reason, stopped.spent, len(proposer.calls)) == ("spend", 0.2, 2)
    for status, calls, spent in (
        (500, 5, 0.5),
        (408, 5, 0.5),
        (503, 5, 0),
        (429, 8, 0),
        (404, 1, 0),
    ):
        with pytest.raises(RefusedError):
            run(proposer := failing(status, 9), 3, str(status), max_spend=1)
        assert len(proposer.calls) == calls
        assert run(proposer, 0, str(status)).spent == spent


def test_a_bill_above_its_reservation_stops_the_search_and_is_counted(run, caplog):
    search = run(Priced(lambda *_: Reply(toys.fenced(toys.walker(1, 1)), cost=0.15)), max_spend=9)
    assert (search.stop_reason, search.spent, search.best.id) == ("spend", 0.15, 0)
    assert "above the 0.1 reserved" in caplog.text


def test_an_error_keeps_the_replies_that_were_in_flight(run):
    together = threading.Barrier(4, timeout=60)

    def answer(number, request):
        if number and together.wait() == 0:
            raise RefusedError(401)
        time.sleep(0.05)
        return Reply(PROGRAM, cost=0.01)

    with pytest.raises(RefusedError):
        run(Priced(answer), 5, concurrency=4)
    assert run(again := failing(0, 0), 5).spent == 0.05 and len(again.calls) == 1


def test_after_ctrl_c_a_late_reply_does_not_reach_the_folder(tmp_path, scored):
    flying, release, threads = threading.Event(), threading.Event(), []

    def answer(number, request):
        if number:
            threads.append(threading.current_thread())
            flying.set()
            release.wait(60)
        return Reply(PROGRAM, cost=0.01)

    def interrupt(candidate):
        flying.wait(60)
        raise KeyboardInterrupt

    search = Search(toys.line_task(), Priced(answer), run_dir=tmp_path / "run", concurrency=2)
    with pytest.raises(KeyboardInterrupt):
        search.run(2, on_candidate=interrupt)
    before = (tmp_path / "run/journal.jsonl").read_bytes()
    release.set()
    threads[0].join(60)
    assert (tmp_path / "run/journal.jsonl").read_bytes() == before and search.spent == 0.11
