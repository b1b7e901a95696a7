"""Concurrent calls to a proposer under a spending cap.

Each call reserves its worst-case cost first, and its actual cost then replaces the reservation.
"""

import contextlib
import dataclasses
import threading
from collections import deque
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from thalweg._checks import check_number
from thalweg.errors import InputError
from thalweg.policy._failures import retries, status_of, was_free
from thalweg.policy._history import History, money
from thalweg.policy._messages import Reply, Request, find_code
from thalweg.policy._task import LOG

Proposer = Callable[[Request], str | Reply]
# The seconds before each retry, unless the server names its own.
PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
_LONGEST_PAUSE = 120.0
# The search stops after this many consecutive replies that were billed or cut off and hold no
# program.
MOST_WASTED = 5


class Buyer:
    """Requests replies from a proposer in the order of their ids, and records them in a history.

    A call that does not fit under the cap waits for those in flight to settle, so the cap stops a
    search at the same request whatever the concurrency. With a priced proposer, no other call
    starts during the first, or during the first with a picture: their bills test the worst case.

    Attributes:
        stop_reason: Why a reply did not come: ``"spend"`` or ``"no_code"``.
    """

    def __init__(
        self, history: History, proposer: Proposer, cap: float | None, concurrency: int
    ) -> None:
        self._history, self._proposer, self._concurrency = history, proposer, concurrency
        self._cap = None if cap is None else money(cap)
        self._state, self._turn = threading.Condition(), threading.Lock()
        self._queue: deque[tuple[int, Request]] = deque()
        self._in_flight: dict[int, Fraction] = {}
        self._threads, self.stop_reason = 0, "spend"
        self._wasted: list[Reply] = []
        # Whether a request has pictures, for each kind of request that may run concurrently.
        self._tried = set() if hasattr(proposer, "max_cost") else {False, True}
        self._error: BaseException | None = None
        # Three stages of stopping: no new requests, then no retries, then no writes to the journal.
        self._exhausted = self._halted = self._abandoned = False

    def __enter__(self) -> "Buyer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Wait for the calls in flight, unless the user interrupted, and raise any error."""
        try:
            self._halt()
            if kind is None or issubclass(kind, Exception):
                with self._state:
                    self._state.wait_for(lambda: not self._threads)
        finally:
            with self._state:
                self._abandoned = True
        if kind is None and self._error is not None:
            raise self._error

    @property
    def settled(self) -> float:
        """The amount spent, without the reservations of the calls in flight."""
        with self._state:
            return float(self._history.spent - sum(self._in_flight.values()))

    def order(self, requests: dict[int, Request]) -> None:
        """Start requesting these replies, once the previous requests have finished."""
        with self._state:
            self._state.wait_for(lambda: not self._threads)
            self._queue += requests.items()
            for _ in range(min(self._concurrency, len(requests)) if self._concurrency > 1 else 0):
                # A daemon, so that Ctrl-C need not wait for a slow server.
                threading.Thread(target=self._work, daemon=True).start()
                self._threads += 1

    def reply(self, id: int) -> Reply | None:
        """Wait for a reply; None if the cap or an error means that it will not come."""
        replies = self._history.replies
        if self._concurrency == 1 and id not in replies:
            self._buy_next()
        with self._state:
            self._state.wait_for(lambda: id in replies or not self._threads)
        return replies.get(id)

    def _work(self) -> None:
        try:
            while self._buy_next():
                pass
        finally:
            with self._state:
                self._threads -= 1
                self._state.notify_all()

    def _buy_next(self) -> bool:
        with contextlib.ExitStack() as turn:
            turn.enter_context(self._turn)
            try:
                if not self._queue or self._exhausted:
                    return False
                id, request = self._queue.popleft()
                call = self._reserve(id, request, worst := self._worst_case(request), retry=False)
                if (kind := bool(request.images)) in self._tried:
                    turn.close()
                self._tried.add(kind)
                return self._buy(call, id, request, worst)
            except BaseException as error:
                self._fail(error)
                return False

    def _buy(self, call: int | None, id: int, request: Request, worst: float) -> bool:
        """Make a reserved call, and its retries; return whether a reply came."""
        tries = 0
        while call is not None:
            try:
                self._settle(call, id, _as_reply(self._proposer(request), worst), worst)
                return True
            except BaseException as error:
                with self._state:
                    if was_free(error) and not self._abandoned:
                        self._history.release(call, id)
                if tries >= retries(error):
                    # Halt before this call ends, or a call that waits for its budget would start.
                    self._fail(error)
                    return False
                failure = error
            finally:
                self._end_call(call)
            self._pause(failure, PAUSES[tries])
            tries += 1
            call = self._reserve(id, request, worst, retry=True)
        return False

    def _fail(self, error: BaseException) -> None:
        with self._state:
            self._error = self._error or error
            self._halt()

    def _worst_case(self, request: Request) -> float:
        if (max_cost := getattr(self._proposer, "max_cost", None)) is None:
            return 0.0
        check_number("The proposer's max_cost", worst := max_cost(request))
        return float(worst)

    def _reserve(self, id: int, request: Request, worst: float, *, retry: bool) -> int | None:
        with self._state:
            while not self._halted and (retry or not self._exhausted):
                if self._cap is None or self._history.spent + money(worst) <= self._cap:
                    call = self._history.reserve(id, request.operator, worst)
                    self._in_flight[call] = money(worst)
                    return call
                if not self._in_flight:
                    if not self._exhausted:
                        LOG.warning(
                            "Stopping at the cap: the next call could cost %.4g, and %.4g is left. "
                            "Raise --max-spend, or lower --max-tokens.",
                            *(worst, max(0, self._cap - self._history.spent)),
                        )
                    self._exhausted = True
                    self._state.notify_all()
                    break
                self._state.wait()
        return None

    def _settle(self, call: int, id: int, reply: Reply, worst: float) -> None:
        with self._state:
            if not self._abandoned:
                self._history.settle(call, id, reply)
            if self._cap is not None and money(reply.cost) > money(worst):
                LOG.warning(
                    "Stopping: a call was billed %g, above the %g reserved as its worst case, so "
                    "the cap cannot be kept. Raise --image-tokens, and check that the server "
                    "obeys the token limit.",
                    *(reply.cost, worst),
                )
                self._halt()
            self._count_waste(reply)
            self._end_call(call)

    def _count_waste(self, reply: Reply) -> None:
        if not reply.cut_off and find_code(reply.text):
            self._wasted.clear()
        elif reply.cut_off or reply.cost:
            self._wasted.append(reply)
        if len(self._wasted) >= MOST_WASTED and not self._halted:
            LOG.warning(
                "Stopping: %d replies in a row had no program, and %d of them were cut off. A "
                "reasoning model can spend a whole reply on reasoning: raise --max-tokens, lower "
                "--reasoning-effort, or try another model. The same command resumes the search.",
                *(len(self._wasted), sum(one.cut_off for one in self._wasted)),
            )
            self.stop_reason = "no_code"
            self._halt()

    def _end_call(self, call: int) -> None:
        with self._state:
            self._in_flight.pop(call, None)
            self._state.notify_all()

    def _halt(self) -> None:
        with self._state:
            self._exhausted = self._halted = True
            self._state.notify_all()

    def _pause(self, error: Any, seconds: float) -> None:
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            if (asked := float(error.response.headers["retry-after"])) >= 0:
                seconds = min(asked, _LONGEST_PAUSE)
        # The error's text is not logged, since it may quote an API key.
        cause = status_of(error) or "no connection"
        LOG.info("A call failed (%s). Trying again in %g s.", cause, seconds)
        with self._state:
            self._state.wait_for(lambda: self._halted, seconds)


def _as_reply(answer: object, worst: float) -> Reply:
    # Plain text reports no cost, so it is charged its reservation.
    reply = Reply(answer, cost=worst) if isinstance(answer, str) else answer
    if not isinstance(reply, Reply):
        raise InputError(f"A proposer must return text or a Reply, got {type(answer).__name__}.")
    # A lone surrogate could be neither compiled nor sent back in a prompt.
    return dataclasses.replace(reply, text=reply.text.encode(errors="replace").decode())
