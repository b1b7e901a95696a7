"""The ways in which real servers differ, each played by the loopback stand-in."""

import json
import socket
import time

import openai
import pytest

from tests.policy import standin, toys
from thalweg.errors import TrainingError
from thalweg.policy import AnthropicProposer, OpenAIProposer, Request, Search, _buyer
from thalweg.policy._providers import worded_errors

KINDS = {"openai": OpenAIProposer, "anthropic": AnthropicProposer}
REQUEST = Request("init", (), "Walk.")
BLIND = ("e1", "e2", "m1", "m2")
TOO_LONG = {
    "openai": "max_tokens is too large: {}. This model supports at most 8192 completion tokens.",
    "anthropic": "max_tokens: {} > 8192, which is the maximum allowed number of output tokens",
}


@pytest.fixture
def make(server):
    clients = []

    def make(provider="openai", **options):
        clients.append(server.client(provider))
        return KINDS[provider]("stand-in", client=clients[-1], price=standin.PRICE, **options)

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def run(tmp_path, scored, monkeypatch):
    monkeypatch.setattr(_buyer, "PAUSES", (0,) * 7)
    task = toys.line_task(evidence=lambda env, episode: b"\x89PNG\r\n\x1a\n")

    def run(proposer, proposals, **options):
        search = Search(task, proposer, run_dir=tmp_path, **{"population": 4} | options)
        with worded_errors(proposer):
            search.run(proposals, report=False)
        return search

    return run


def thinking(tokens, obeys=("max_tokens", "max_completion_tokens")):
    """A model that needs that many tokens, on a server that knows the limit by those names."""

    def quirk(body):
        limit = min([tokens, *(body[name] for name in obeys if name in body)])
        return {"written": limit} | ({"text": None, "cut": True} if limit < tokens else {})

    return quirk


@pytest.mark.parametrize("provider", KINDS)
def test_the_default_leaves_room_to_think_and_wasted_replies_stop_the_search(
    make, run, server, caplog, provider
):
    server.quirk = thinking(22000)
    stopped = run(make(provider, max_tokens=4096), 200, max_spend=5, concurrency=4)
    assert stopped.stop_reason == "no_code" and 5 <= len(server.calls) <= 8
    assert stopped.spent == float(server.billed) < 0.3 and "raise --max-tokens" in caplog.text
    resumed = run(make(provider), 9, max_spend=5)
    assert resumed.stop_reason == "proposals" and resumed.best is not None
    assert resumed.spent == float(server.billed)


def test_only_wasted_replies_in_a_row_count(make, run, server):
    server.plan = lambda number: {} if number in (4, 9) else {"text": "I would rather not."}
    assert run(make(), 99).stop_reason == "no_code" and len(server.calls) == 15


@pytest.mark.parametrize("provider", KINDS)
def test_the_default_limit_shrinks_to_the_models_and_a_given_one_does_not(
    make, run, server, provider
):
    def quirk(body):
        refusal = {"status": 400, "message": TOO_LONG[provider].format(body["max_tokens"])}
        return refusal if body["max_tokens"] > 8192 else {}

    server.quirk = quirk
    with pytest.raises(TrainingError, match="can write --max-tokens"):
        run(make(provider, max_tokens=25000), 2)
    assert run(make(provider), 2, concurrency=4).spent == float(server.billed)
    assert [one["body"]["max_tokens"] for one in server.calls] == [25000, 25000, 12500, 6250, 6250]


def test_rate_limits_cost_nothing_also_after_resuming(make, run, server):
    server.plan = lambda number: {} if number % 6 == 5 else {"status": 429}
    search = run(make(), 2, max_spend=0.25)
    assert (search.stop_reason, len(server.calls)) == ("proposals", 12)
    assert search.spent == run(make(), 2).spent == float(server.billed) < 0.01


def test_a_server_that_is_not_running_costs_nothing(make, run):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/v1"
        with (
            openai.OpenAI(api_key=standin.KEY, base_url=url) as client,
            pytest.raises(TrainingError, match="the server and the base URL"),
        ):
            run(OpenAIProposer("stand-in", client=client, price=standin.PRICE), 1)
    assert run(make(), 0).spent == 0


def test_a_server_that_knows_only_max_tokens_stays_under_the_cap(make, run, server):
    server.quirk = thinking(40000, obeys=["max_tokens"])
    search = run(make(max_tokens=4096), 99, max_spend=0.1, concurrency=4)
    assert search.stop_reason == "spend" and 0.05 < search.spent == float(server.billed) <= 0.1


def test_a_server_that_knows_only_max_completion_tokens_is_asked_twice_once(make, run, server):
    message = "Unsupported parameter: 'max_tokens' is not supported with this model."
    server.quirk = lambda body: {"status": 400, "message": message} if "max_tokens" in body else {}
    assert run(make(), 4, concurrency=4).spent == float(server.billed)
    limits = [one["body"].get("max_completion_tokens") for one in server.calls]
    assert limits == [None, *[25000] * 4]


@pytest.mark.parametrize("pictured", [False, True])
def test_a_bill_above_the_worst_case_is_paid_for_one_call_only(make, run, server, pictured):
    def quirk(body):
        dear = isinstance(body["messages"][0]["content"], list) == pictured
        return {"read": 90000, "wait": lambda: time.sleep(0.1)} if dear else {}

    server.quirk = quirk
    search = run(make(max_tokens=200), 99, max_spend=9, concurrency=4, operators=["m1_m"])
    assert search.stop_reason == "spend" and len(server.calls) == 1 + 4 * pictured


@pytest.mark.parametrize(
    "broken",
    [
        {"ending": [{"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}]},
        {"ending": []},
        {"ending": [], "missing": 9},
    ],
)
def test_a_stream_that_breaks_off_is_tried_again_and_keeps_its_worst_case(
    make, run, server, broken
):
    server.plan = lambda number: {} if number else broken
    search = run(make("anthropic", max_tokens=64000), 1)
    assert search.best is not None and len(server.calls) == 2 and 0.512 < search.spent < 0.52


def test_an_error_inside_status_200_is_taken_as_that_error(make, run, server):
    def inside(code):
        return {"answer": {"error": {"code": code, "message": f"No, {standin.KEY}"}}, "free": True}

    partial = {"message": {"content": toys.fenced(toys.walker(1, 1))}, "finish_reason": "error"}
    plans = [inside(429), inside("503"), {}, inside(402)]
    plans += [{"answer": {"choices": [partial | {"error": {"code": 429}}]}}, {"bytes": b" \n"}, {}]
    server.plan = plans.__getitem__
    with pytest.raises(TrainingError, match=r"402.*No, \[key\].*Check the account's credit"):
        run(make(), 2)
    assert run(make(), 1).spent == float(server.billed) and len(server.calls) == 4
    assert 0.4 < run(make(), 2).spent < 0.41 and len(server.calls) == 7


def test_content_in_parts_is_joined_without_the_thought(make, server):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    parts = [thought, {"type": "text", "text": "Go "}, thought, {"type": "text", "text": "left."}]
    server.plan = lambda number: {"text": parts}
    assert make()(REQUEST).text == "Go left."


def test_refused_pictures_are_named_at_once_and_the_run_resumes_without(
    make, run, server, tmp_path
):
    refusal = {"status": 500, "free": True, "message": "image input is not supported - hint: if"}
    server.quirk = lambda body: refusal if isinstance(body["messages"][0]["content"], list) else {}
    with pytest.raises(TrainingError, match=r"image input is not supported.*add --no-pictures"):
        run(make(), 8, concurrency=4)
    assert len(server.calls) == 7
    search = run(make(), 8, operators=BLIND)
    assert [one.operator for one in search.candidates[4:]] == list(BLIND)
    assert len(server.calls) == 9 and search.spent == float(server.billed)
    # The last reply is bought but not scored, and pictures are switched on again.
    *lines, last = (journal := tmp_path / "journal.jsonl").read_text().splitlines(keepends=True)
    assert json.loads(last)["event"] == "candidate"
    journal.write_text("".join(lines))
    assert run(make(), 8).candidates == search.candidates
    with pytest.raises(ValueError, match="holds another run, with operators"):
        run(make(), 8, operators=["m1"])
