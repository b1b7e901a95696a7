"""A loopback server that answers as OpenAI's and Anthropic's documented endpoints do, and bills."""

import contextlib
import hashlib
import json
import os
import threading
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.policy import toys

KEY = "dummy-key-for-the-stand-in"
PRICE = (2, 8)
IMAGE_TOKENS, REPLY_TOKENS = 800, 90
_ERRORS = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}


def program_for(text):
    """The same reply to the same prompt, so that two runs can be compared."""
    left, right, *_ = hashlib.sha256(text.encode()).digest()
    return toys.fenced(toys.walker(left / 200, right / 200))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        content = body["messages"][0]["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        text = "".join(part.get("text", "") for part in parts)
        read = len(text) // 3 + IMAGE_TOKENS * sum(part["type"] != "text" for part in parts)
        with server.lock:
            number = len(server.calls)
            server.calls.append({"path": self.path, "headers": self.headers, "body": body})
            plan = {"status": 200, "read": read, "written": REPLY_TOKENS} | server.plan(number)
            plan |= server.quirk(body)
            # The worst that a provider could do: bill every call that it did not turn away.
            if plan["status"] in (200, 500, 502, 504, None) and not plan.get("free"):
                tokens = plan["read"] * PRICE[0] + plan["written"] * PRICE[1]
                server.billed += Fraction(tokens, 10**6)
        plan.get("wait", lambda: None)()
        if plan["status"] is None:
            return
        plan["text"] = plan["text"] if "text" in plan else server.write(text)
        answer = {"/v1/chat/completions": _openai, "/v1/messages": _anthropic}[self.path](plan)
        if not plan.get("usage", True):
            del answer["usage"]
        data, kind = json.dumps(plan.get("answer", answer)).encode(), "application/json"
        if body.get("stream") and plan["status"] == 200 and "answer" not in plan:
            data, kind = _stream(answer, plan), "text/event-stream"
        data = plan.get("bytes", data)
        with contextlib.suppress(OSError):
            self.send_response(plan["status"])
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(data) + plan.get("missing", 0)))
            self.send_header("retry-after", "0")
            self.end_headers()
            self.wfile.write(data)


def _error(plan):
    message = plan.get("message", f"Refused, key {KEY}.")
    return {"type": _ERRORS.get(plan["status"], "api_error"), "message": message}


def _openai(plan):
    if plan["status"] != 200:
        return {"error": _error(plan) | {"param": None, "code": plan.get("code")}}
    message = {"role": "assistant", "content": plan["text"], "refusal": None}
    reason = "length" if plan.get("cut") else "stop"
    usage = {"prompt_tokens": plan["read"], "completion_tokens": plan["written"]}
    return {
        "id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "stand-in",
        "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
        "usage": usage | {"total_tokens": plan["read"] + plan["written"]},
    }  # fmt: skip


def _anthropic(plan):
    if plan["status"] != 200:
        return {"type": "error", "error": _error(plan), "request_id": "req_1"}
    content = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]
    content += [{"type": "text", "text": plan["text"]}] * (plan["text"] is not None)
    return {
        "id": "msg_1", "type": "message", "role": "assistant", "model": "stand-in",
        "content": content, "stop_reason": "max_tokens" if plan.get("cut") else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": plan["read"], "output_tokens": plan["written"]},
    }  # fmt: skip


def _stream(message, plan):
    """Anthropic's events. ``plan["ending"]`` takes the place of the two that close the message."""
    opening, closing = message | {"content": [], "stop_reason": None}, {}
    if "usage" in message:
        opening["usage"] = message["usage"] | {"output_tokens": 1}
        closing["usage"] = {"output_tokens": plan["written"]}
    events = [{"type": "message_start", "message": opening}, {"type": "ping"}]
    for index, block in enumerate(message["content"]):
        kind, at = block["type"], {"index": index}
        events.append({"type": "content_block_start", "content_block": block | {kind: ""}} | at)
        for piece in (block[kind][:9], block[kind][9:]):
            delta = {"type": f"{kind}_delta", kind: piece}
            events.append({"type": "content_block_delta", "delta": delta} | at)
        events.append({"type": "content_block_stop"} | at)
    closing |= {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}}
    events += plan.get("ending", [closing, {"type": "message_stop"}])
    return "".join(f"event: {one['type']}\ndata: {json.dumps(one)}\n\n" for one in events).encode()


class StandIn(ThreadingHTTPServer):
    """``plan(n)`` and ``quirk(body)`` change an answer; ``write(prompt)`` gives its usual text."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.lock, self.calls, self.billed = threading.Lock(), [], Fraction(0)
        self.plan, self.write = lambda number: {}, program_for
        self.quirk = lambda body: {}

    def url(self, provider):
        return f"http://127.0.0.1:{self.server_port}" + "/v1" * (provider == "openai")

    def client(self, provider):
        name = {"openai": "OpenAI", "anthropic": "Anthropic"}[provider]
        return getattr(__import__(provider), name)(api_key=KEY, base_url=self.url(provider))


@contextlib.contextmanager
def serving(monkeypatch):
    """Start the stand-in, and leave the SDKs no key, proxy or address but its own."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "THALWEG_MLES_")) or "proxy" in name.lower():
            monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("ANTHROPIC_OPEN_TELEMETRY", "false")
    with StandIn() as server:
        for provider in ("openai", "anthropic"):
            monkeypatch.setenv(f"{provider.upper()}_API_KEY", KEY)
            monkeypatch.setenv(f"{provider.upper()}_BASE_URL", server.url(provider))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
