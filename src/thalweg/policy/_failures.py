"""What a failed call to a model means: whether it was free, and whether to try it again."""

import re
from typing import Any

from thalweg.errors import TrainingError

_RATE_LIMIT, _TIMEOUT, _OVERLOADED = 429, 408, (503, 529)
_LIMIT = r"max_(?:completion_)?tokens"
_UNKNOWN = r"unsupported|not supported|unrecognized|unknown|extra_forbidden"
_TOO_LARGE = r"too large|exceed|maximum|at most|less than|must be <=|valid range"
_PICTURES = r"image[ _](?:input|url)|multi-?modal|support (?:images?|vision)"
_HINTS = {
    400: "the model's name, --reasoning-effort, and that it takes images (or pass --no-pictures)",
    401: "the key",
    402: "the account's credit",
    403: "the key",
    404: "the model's name and the base URL",
    413: "the quota, or lower --max-tokens",
    429: "the quota, or lower --concurrency or --max-tokens",
}


class CallError(TrainingError):
    """A failure that the SDK does not raise, or raises with a misleading status.

    Attributes:
        status_code: The HTTP status that describes it.
        started: The model had begun to answer, so the call may be billed.
        hint: What to check, if the status does not say.
    """

    def __init__(self, text: str, status: int, *, started: bool = False, hint: str = "") -> None:
        super().__init__(text)
        self.status_code, self.started, self.hint = status, started, hint


def status_of(error: BaseException) -> int:
    """Return an error's HTTP status, or 0 if it has none."""
    return status if isinstance(status := getattr(error, "status_code", None), int) else 0


def was_free(error: BaseException) -> bool:
    """Whether the server turned a request away, or never got it.

    After a timeout, a lost connection or another server error, the model may have run.
    """
    if status := status_of(error):
        refused = (400 <= status < 499 and status != _TIMEOUT) or status in _OVERLOADED
        return refused and not getattr(error, "started", False)
    return _is(error, "APIConnectionError") and _is(
        error.__cause__, "ConnectError", "ConnectTimeout"
    )


def retries(error: BaseException) -> int:
    """Return how many more tries an error deserves. A rate limit may last over a minute."""
    if (status := status_of(error)) == _RATE_LIMIT:
        return 0 if getattr(error, "code", None) == "insufficient_quota" else 7
    return 4 if status >= 500 or status == _TIMEOUT or is_lost_connection(error) else 0


def is_lost_connection(error: BaseException) -> bool:
    """Whether it is a connection error of an SDK, or of its HTTP library in a stream."""
    return _is(error, "APIConnectionError", "TransportError")


def refuses_limit_name(error: BaseException) -> bool:
    """Whether the server does not know the token limit's parameter by the name that was sent."""
    return _says(error, _LIMIT) and _says(error, _UNKNOWN)


def refuses_limit_size(error: BaseException) -> bool:
    """Whether the token limit is more than the model can write, or than its context holds."""
    return (_says(error, _LIMIT) and _says(error, _TOO_LARGE)) or _says(error, "context length")


def refuses_pictures(error: BaseException) -> bool:
    """Whether the model takes no images. llama.cpp says so with status 500."""
    return _says(error, _PICTURES, statuses=(400, 404, 415, 422, 500))


def hint_for(error: BaseException) -> str:
    """Return what the user should check."""
    if refuses_limit_size(error):
        return "that the model can write --max-tokens after the prompt, or lower it"
    if isinstance(error, CallError) and error.hint:
        return error.hint
    if (status := status_of(error)) >= 500:
        return "the server, or try again later"
    return _HINTS.get(status, "the server and the base URL")


def _says(error: BaseException, pattern: str, statuses: tuple[int, ...] = (400, 422)) -> bool:
    return status_of(error) in statuses and bool(re.search(pattern, str(error), re.IGNORECASE))


def _is(error: Any, *names: str) -> bool:
    # By name, since neither SDK need be installed.
    return any(kind.__name__ in names for kind in type(error).__mro__)
