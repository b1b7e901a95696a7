"""Proposers that ask a model through OpenAI's or Anthropic's official SDK."""

import base64
import contextlib
import json
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from thalweg._checks import check_choice, check_integer, check_number, import_extra
from thalweg.errors import InputError, TrainingError
from thalweg.policy._failures import (
    CallError,
    hint_for,
    is_lost_connection,
    refuses_limit_name,
    refuses_limit_size,
    refuses_pictures,
    status_of,
)
from thalweg.policy._history import money
from thalweg.policy._messages import Reply, Request
from thalweg.policy._task import LOG

# OpenAI's recommended budget for a reasoning model's reasoning and answer together.
DEFAULT_MAX_TOKENS, _FEWEST_TOKENS = 25000, 1000
_LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
# The tokens of the chat template around a message.
_FRAME = 64
_OF_THE_CALL = ("timeout", "extra_headers", "extra_query")
# With any of these, a call could cost more than its reservation.
_UNBOUNDED = (
    "model", "messages", "n", "stream", "tools", "functions", "web_search_options", "prediction",
    "cache_control", "mcp_servers", "container", "extra_body",
)  # fmt: skip
# A shorter key is a placeholder for a local server, and may well be a word in a program.
_SHORTEST_SECRET = 12
# The SDKs' timeout of ten minutes is too short for a long reply that is not streamed.
_SECONDS_A_CALL, _SECONDS_TO_CONNECT = 3600.0, 5.0
_NO_MODEL = "The server's response is not a model's reply. Check the base URL."
_STREAM_STATUSES = {"overloaded_error": 529, "rate_limit_error": 429, "invalid_request_error": 400}


class ModelProposer(ABC):
    """What both providers share: the options, the token limit, and worst-case and actual cost."""

    _sdk: str
    _efforts: tuple[str, ...] = ("low", "medium", "high", "xhigh", "max")

    def __init__(
        self,
        model: str,
        *,
        client: Any,
        price: Sequence[float],
        max_tokens: int | None = None,
        image_tokens: int = 40000,
        reasoning_effort: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, str) or not model:
            raise InputError(f"model must be a model's name, got {model!r}.")
        if not isinstance(price, Sequence) or len(price) != 2:
            raise InputError(f"price must be (input, output) per million tokens, got {price!r}.")
        for rate in price:
            check_number("Each price", rate)
        self._may_shorten = max_tokens is None
        max_tokens = DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens
        check_integer("max_tokens", max_tokens, least=1)
        if reasoning_effort is not None:
            check_choice("reasoning_effort", reasoning_effort, list(self._efforts))
        check_integer("image_tokens", image_tokens, least=0)
        if not hasattr(client, "with_options") or type(client).__name__.startswith("Async"):
            raise InputError(
                f"client must be the SDK's synchronous client, got {type(client).__name__}."
            )
        self._body = dict(options or {})
        self._call = {name: self._body.pop(name) for name in _OF_THE_CALL if name in self._body}
        for name, value in self._body.items():
            longer = name in _LIMIT_NAMES and value != max_tokens
            if name in _UNBOUNDED or longer:
                raise InputError(f"options may not set {name}: a call's cost would have no bound.")
        self._body = {name: value for name, value in self._body.items() if name not in _LIMIT_NAMES}
        self._limit_name = _LIMIT_NAMES[0]
        self.model, self.price, self.reasoning_effort = model, tuple(price), reasoning_effort
        self.max_tokens, self.image_tokens = int(max_tokens), int(image_tokens)
        # The SDK's own retries would be calls with no cost reserved under the cap.
        self._client = client.with_options(max_retries=0)

    def __call__(self, request: Request) -> Reply:
        """Request one reply. If the server rejects the token limit, adjust it and resend."""
        while True:
            name, limit = self._limit_name, self.max_tokens
            try:
                return self._ask(request, {name: limit})
            except json.JSONDecodeError as error:
                raise CallError("The server's response is incomplete", 502, started=True) from error
            except (sys.modules[self._sdk].APIError, CallError) as error:
                if getattr(error, "started", False):
                    raise
                if self._adjust_limit(error, name, limit):
                    continue
                if request.images and refuses_pictures(error):
                    hint = "that the model takes images, or add --no-pictures"
                    raise CallError(self._redact(str(error)), 400, hint=hint) from None
                raise

    @abstractmethod
    def _ask(self, request: Request, limit: dict[str, int]) -> Reply:
        """Make one call. ``limit`` maps the token limit's parameter name to its value."""

    def _adjust_limit(self, error: Exception, name: str, limit: int) -> bool:
        """Rename or lower the token limit as an error requires; return whether to resend."""
        if self._may_shorten and refuses_limit_size(error) and limit // 2 >= _FEWEST_TOKENS:
            # Only ever lower, so that the reservations of other calls still hold.
            self.max_tokens = min(self.max_tokens, limit // 2)
            LOG.info("The model cannot write %d tokens. Asking for %d.", limit, self.max_tokens)
            return True
        if self._sdk == "openai" and name == _LIMIT_NAMES[0] and refuses_limit_name(error):
            self._limit_name = _LIMIT_NAMES[1]
            return True
        return False

    def max_cost(self, request: Request) -> float:
        """Return the most that a request can cost: no token is shorter than a byte."""
        texts = [self._body[name] for name in ("system", "response_format") if name in self._body]
        size = len(request.text.encode()) + sum(len(json.dumps(text)) for text in texts)
        return self._cost(size + _FRAME + self.image_tokens * len(request.images), self.max_tokens)

    def _redact(self, text: str) -> str:
        """Return text without the client's key, which a server may echo."""
        for name in ("api_key", "auth_token"):
            secret = getattr(self._client, name, None)
            if isinstance(secret, str) and len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[key]")
        return text

    def _cost(self, read: int, written: int) -> float:
        return float((read * money(self.price[0]) + written * money(self.price[1])) / 10**6)

    def _reply(self, request: Request, text: str, read: Any, written: Any, cut: bool) -> Reply:
        billed = type(read) is int and type(written) is int and read > 0 and written >= 0
        cost = self._cost(read, written) if billed else self.max_cost(request)
        return Reply(self._redact(text), cost=cost, cut_off=cut)


class OpenAIProposer(ModelProposer):
    """A proposer that calls the chat completions API of OpenAI, or of a compatible server.

    A call's worst-case cost is ``(bytes of text + 64 + image_tokens * pictures) * input price +
    max_tokens * output price``. Its cost is the usage that the server reports, or else that worst
    case. The SDK's retries are off, since :class:`Search` retries and reserves the cost of each.

    The token limit is sent as ``max_tokens``, since Ollama and llama-cpp-python silently ignore
    ``max_completion_tokens``. If a server refuses ``max_tokens``, as OpenAI's reasoning models do,
    the limit is sent as ``max_completion_tokens`` from then on.

    Args:
        model: The model's name. For the operators with pictures, it must take images.
        client: An ``openai.OpenAI``. It is not changed.
        price: The price of a million input tokens and of a million output tokens. The spending cap
            relies on them.
        max_tokens: The longest reply, reasoning included. By default it is 25,000, and is halved
            while the server refuses it as more than the model can write.
        image_tokens: An upper bound on the tokens that one picture is billed as.
        reasoning_effort: How much a reasoning model thinks: ``"none"``, ``"minimal"``, ``"low"``,
            ``"medium"``, ``"high"``, ``"xhigh"`` or ``"max"``. By default the model's own.
        options: Further fields of the request, such as ``{"temperature": 1}``. By default none is
            sent.

    Raises:
        ValueError: If an option is out of range, or would leave a call's cost without a bound.
    """

    _sdk = "openai"
    _efforts = ("none", "minimal", *ModelProposer._efforts)

    def _ask(self, request: Request, limit: dict[str, int]) -> Reply:
        content: list[dict[str, Any]] = [{"type": "text", "text": request.text}]
        for image in request.images:
            address = f"data:image/png;base64,{base64.b64encode(image).decode()}"
            content.append({"type": "image_url", "image_url": {"url": address}})
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        answer = self._client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": content if request.images else request.text}],
            extra_body=self._body | effort,
            **limit,
            **self._call,
        )
        choice = self._choice(answer)
        text = getattr(getattr(choice, "message", None), "content", None)
        if isinstance(text, list):
            # Mistral's reasoning models answer in parts, of which some are thought.
            parts = (part for part in text if isinstance(part, dict) and part.get("type") == "text")
            text = "".join(part.get("text") or "" for part in parts)
        usage = getattr(answer, "usage", None)
        read, written, total = (
            getattr(usage, f"{part}_tokens", None) for part in ("prompt", "completion", "total")
        )
        if type(read) is int and type(written) is int and type(total) is int:
            # Some servers count reasoning in the total only.
            written = max(written, total - read)
        cut = getattr(choice, "finish_reason", None) in ("length", "model_length", "content_filter")
        return self._reply(request, text if isinstance(text, str) else "", read, written, cut)

    def _choice(self, answer: Any) -> Any:
        """Return the answer's choice, or raise the error that came with status 200 in its place."""
        choices = getattr(answer, "choices", None)
        choice = choices[0] if isinstance(choices, list) and choices else None
        error = getattr(answer, "error", None) or getattr(choice, "error", None)
        if error or getattr(choice, "finish_reason", None) == "error":
            code = str(error.get("code")) if isinstance(error, dict) else ""
            status = int(code) if code.isdecimal() and 400 <= int(code) < 600 else 502
            text = self._redact(f"Error code: {status} - {error or 'the model stopped'}")
            raise CallError(text, status, started=choice is not None)
        # The SDK passes on whatever comes with status 200, such as a web page from a wrong address.
        if not isinstance(choices, list):
            raise InputError(_NO_MODEL)
        return choice


class AnthropicProposer(ModelProposer):
    """A proposer that calls Anthropic's Messages API. ``client`` is an ``anthropic.Anthropic``.

    The arguments and the cost accounting are those of :class:`OpenAIProposer`, and the lowest
    ``reasoning_effort`` is ``"low"``. Calls stream, as the SDK requires for long replies.
    """

    _sdk = "anthropic"

    def _ask(self, request: Request, limit: dict[str, int]) -> Reply:
        content: list[dict[str, Any]] = []
        for image in request.images:
            data = base64.b64encode(image).decode()
            source = {"type": "base64", "media_type": "image/png", "data": data}
            content.append({"type": "image", "source": source})
        content.append({"type": "text", "text": request.text})
        body = dict(self._body)
        if self.reasoning_effort:
            body["output_config"] = {
                **body.get("output_config", {}),
                "effort": self.reasoning_effort,
            }
        stream = self._client.messages.create(
            model=self.model,
            messages=[{"role": "user", "content": content}],
            stream=True,
            extra_body=body,
            **limit,
            **self._call,
        )
        with stream:
            text, usage, reason = self._collect(stream)
        read, written = usage.get("input_tokens"), usage.get("output_tokens")
        if type(read) is int:
            read += sum(usage.get(f"cache_{part}_input_tokens", 0) for part in ("creation", "read"))
        cut = reason in ("max_tokens", "model_context_window_exceeded", "refusal")
        return self._reply(request, text, read, written, cut)

    def _collect(self, stream: Any) -> tuple[str, dict[str, Any], str]:
        """Return a stream's text, its usage and the reason why it stopped."""
        texts, usage, reason, started = [], {}, None, False
        try:
            for event in stream:
                if event.type == "message_start":
                    # Its count of output tokens is only of the first few.
                    started, usage = True, _counts(event.message) | {"output_tokens": None}
                elif event.type == "content_block_delta" and event.delta.type == "text_delta":
                    texts.append(event.delta.text)
                elif event.type == "message_delta":
                    usage, reason = usage | _counts(event), event.delta.stop_reason
        except Exception as error:
            if not status_of(error) and not is_lost_connection(error):
                raise
            # An error in a stream has the stream's status, which is 200.
            said = self._redact(str(error))
            status = next((code for kind, code in _STREAM_STATUSES.items() if kind in said), 502)
            raise CallError(said, status, started=started) from None
        if not started:
            raise InputError(_NO_MODEL)
        if reason is None:
            raise CallError("The server's response is incomplete", 502, started=True)
        return "".join(texts), usage, reason


def _counts(holder: Any) -> dict[str, Any]:
    usage = getattr(holder, "usage", None) or {}
    return {name: count for name, count in dict(usage).items() if type(count) is int}


@contextlib.contextmanager
def worded_errors(proposer: ModelProposer) -> Iterator[None]:
    """Turn a failed call into one error message, with the API key redacted."""
    try:
        yield
    except (sys.modules[proposer._sdk].APIError, CallError) as error:
        said = " ".join(proposer._redact(str(error)).split())[:500].rstrip(".")
        raise TrainingError(
            f"A call to the model failed: {said}. Check {hint_for(error)}. The replies so far are "
            "saved, and the same command resumes the search."
        ) from None


_PROVIDERS = {
    "openai": (OpenAIProposer, "OpenAI", ("OPENAI_API_KEY",)),
    "anthropic": (AnthropicProposer, "Anthropic", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")),
}


def connect(provider: str, model: str, base_url: str | None, **options: Any) -> Any:
    """Return a provider's proposer, with the key that the SDK finds in its usual variable."""
    check_choice("--provider", provider, list(_PROVIDERS))
    proposer, client, variables = _PROVIDERS[provider]
    # An empty URL would silently send requests to the provider, not to the intended server.
    if base_url is not None and not base_url.startswith(("http://", "https://")):
        raise InputError("--base-url must begin with http:// or https://.")
    if not any(options["price"]) and base_url is None:
        raise InputError(f"--price 0 0 is for a server of your own (--base-url), not {provider}'s.")
    if not any(os.environ.get(name) for name in variables):
        raise InputError(
            f"--provider {provider} needs a key in {variables[0]}. For a server of your own that "
            "takes none, set it to any word."
        )
    sdk = import_extra(provider, extra="policy", purpose=f"--provider {provider}")
    address = {} if base_url is None else {"base_url": base_url}
    timeout = sdk.Timeout(_SECONDS_A_CALL, connect=_SECONDS_TO_CONNECT)
    return proposer(model, client=getattr(sdk, client)(timeout=timeout, **address), **options)
