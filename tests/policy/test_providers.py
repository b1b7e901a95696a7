"""Both official SDKs against the loopback stand-in. No real model is involved."""

import base64

import pytest

from tests.policy import toys
from tests.policy.standin import IMAGE_TOKENS, KEY, PRICE, REPLY_TOKENS
from thalweg.policy import AnthropicProposer, OpenAIProposer, Request, Search, _buyer

KINDS = {"openai": OpenAIProposer, "anthropic": AnthropicProposer}
REQUEST = Request("m1_m", (), "Fly é" * 30, (b"\x89PNG picture",))


@pytest.fixture(params=KINDS)
def provider(request):
    return request.param


@pytest.fixture
def make(provider, server):
    client = server.client(provider)
    yield lambda **more: KINDS[provider]("stand-in", **{"client": client, "price": PRICE} | more)
    assert client.max_retries == 2
    client.close()


@pytest.fixture
def search(make, tmp_path, scored, monkeypatch):
    monkeypatch.setattr(_buyer, "PAUSES", (0,) * 7)
    proposer = make(max_tokens=200, image_tokens=1000)
    return lambda **options: Search(toys.line_task(), proposer, run_dir=tmp_path, **options)


def test_a_call_has_the_documented_form_and_costs_its_usage(provider, make, server):
    reply, picture = make()(REQUEST), base64.b64encode(REQUEST.images[0]).decode()
    (call,) = server.calls
    text = {"type": "text", "text": REQUEST.text}
    if provider == "openai":
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}
        content, more = [text, image], {}
    else:
        source = {"type": "base64", "media_type": "image/png", "data": picture}
        content, more = [{"type": "image", "source": source}, text], {"stream": True}
    assert KEY in (call["headers"]["x-api-key"] or call["headers"]["authorization"])
    messages = [{"role": "user", "content": content}]
    assert call["body"] == {"model": "stand-in", "messages": messages, "max_tokens": 25000} | more
    assert reply.text.startswith("<idea>") and not reply.cut_off
    assert reply.cost == (2 * (50 + IMAGE_TOKENS) + 8 * REPLY_TOKENS) / 1e6
    assert make().max_cost(REQUEST) == (2 * (180 + 64 + 40000) + 8 * 25000) / 1e6
    make(options={"temperature": 1, "timeout": 60})(REQUEST)
    assert server.calls[1]["body"] == call["body"] | {"temperature": 1}
    make(reasoning_effort="low")(REQUEST)
    effort = (
        {"reasoning_effort": "low"}
        if provider == "openai"
        else {"output_config": {"effort": "low"}}
    )
    assert server.calls[2]["body"] == call["body"] | effort


def test_odd_answers_are_never_free_and_never_hold_the_key(make, server):
    plans = [{"usage": False}, {"read": 0, "written": 0}, {"text": None}, {"cut": True}]
    plans += [{"text": f"Your key is {KEY}."}, {"answer": {"welcome": "to the wrong page"}}]
    server.plan, proposer = plans.__getitem__, make()
    unbilled, zero, empty, cut, echo = (proposer(REQUEST) for _ in range(5))
    assert unbilled.cost == zero.cost == proposer.max_cost(REQUEST)
    assert empty.text == "" and empty.cost > 0 and cut.cut_off and echo.text == "Your key is [key]."
    with pytest.raises(ValueError, match="Check the base URL"):
        proposer(REQUEST)


def test_options_that_would_break_the_cap_are_refused(make):
    for options in ({"n": 4}, {"max_tokens": 9000}, {"extra_body": {"n": 4}}, {"tools": []}):
        with pytest.raises(ValueError, match="no bound"):
            make(options=options)
    assert make(options={"system": "x" * 999}).max_cost(REQUEST) > make().max_cost(REQUEST) + 0.001
    for words, options in {
        "price": {"price": 1},
        "client": {"client": "key"},
        "reasoning_effort": {"reasoning_effort": "hard"},
    }.items():
        with pytest.raises(ValueError, match=words):
            make(**options)


def test_faults_of_a_server_are_retried_by_us_alone_and_refusals_are_not(search, server, provider):
    sdk, statuses = __import__(provider), [429, 500, 529, None, 200, *[503] * 5, 401, 400]
    server.plan = lambda number: {"status": statuses[number]}
    assert search().run(1, report=False).id == 0 and len(server.calls) == 5
    for error, calls in (
        (sdk.APIStatusError, 10),
        (sdk.AuthenticationError, 11),
        (sdk.BadRequestError, 12),
    ):
        with pytest.raises(error):
            search().run(2)
        assert len(server.calls) == calls
    assert search().spent >= server.billed
    if provider == "openai":
        server.plan = lambda number: {"status": 429, "code": "insufficient_quota"}
        with pytest.raises(sdk.RateLimitError):
            search().run(2)
        assert len(server.calls) == 13


def test_a_concurrent_search_with_errors_stays_under_its_cap(search, server, tmp_path):
    odd = {3: {"status": 429}, 5: {"status": 500}, 6: {"status": None}, 9: {"usage": False}}
    server.plan = lambda number: odd.get(number, {})
    (found := search(max_spend=0.05, concurrency=4, population=4)).run(99, report=False)
    assert found.stop_reason == "spend" and 0.03 < server.billed <= found.spent <= 0.05
    assert any(one.operator == "m1_m" for one in found.candidates)
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
