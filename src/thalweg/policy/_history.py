"""The state in a run's journal: its calls and their cost, its replies, candidates and scores."""

import dataclasses
import json
import math
import threading
from fractions import Fraction
from operator import index
from typing import Any

from thalweg._io import Journal
from thalweg.policy._evaluate import Evaluation
from thalweg.policy._messages import Candidate, Reply
from thalweg.policy._spaces import plain, to_json
from thalweg.policy._task import Episode


def money(amount: float) -> Fraction:
    """Return an amount as an exact decimal fraction, so that sums are exact in any order."""
    return Fraction(repr(float(amount)))


class History:
    """A journal's entries, applied in order. Threads may add to it at once.

    Attributes:
        candidates: By id.
        replies: By the id of the candidate that each was requested for.
        marks: For a candidate, the digests of its syntax ``tree`` and of its ``behaviour``.
        worst: The worst episode of each candidate that entered the population, as JSON has it.
        tests: The held-out evaluations by id, without their episodes.
        rounds: The scores of a tuning's batches, by a digest of their programs and seeds.
        spent: The cost of all billed calls, plus the reservation of each unbilled one.
        unbilled: The reservations of those calls, by call.
        operators: By id, the operator of the last request that was sent for it.
    """

    def __init__(self, journal: Journal | None = None) -> None:
        self.candidates: dict[int, Candidate] = {}
        self.replies: dict[int, Reply] = {}
        self.marks: dict[int, dict[str, str]] = {}
        self.worst: dict[int, dict[str, Any]] = {}
        self.tests: dict[int, Evaluation] = {}
        self.rounds: dict[str, list[float | None]] = {}
        self.spent = Fraction(0)
        self.unbilled: dict[int, Fraction] = {}
        self.operators: dict[int, str] = {}
        self._journal, self._calls, self._lock = journal, 0, threading.RLock()
        for line, entry in journal.entries.items() if journal else ():
            try:
                self._apply(entry)
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise journal.damaged(line) from error  # type: ignore[union-attr]

    def ordered(self, below: float = float("inf")) -> list[Candidate]:
        """Return the candidates whose id is below a bound, by id."""
        return [self.candidates[id] for id in sorted(self.candidates) if id < below]

    def lineage(self, id: int) -> list[Candidate]:
        """Return a candidate and its ancestors, by id."""
        found, waiting = set(), [id]
        while waiting:
            if (one := waiting.pop()) not in found and one in self.candidates:
                found.add(one)
                waiting += self.candidates[one].parents
        return [self.candidates[one] for one in sorted(found)]

    def reserve(self, id: int, operator: str, cost: float) -> int:
        """Journal a call's worst-case cost, and return the call's number."""
        with self._lock:
            call = self._calls
            self._add(event="reserve", call=call, id=id, operator=operator, cost=cost)
        return call

    def release(self, call: int, id: int) -> None:
        """Replace the reservation of a call that cost nothing by one of zero."""
        self._add(event="reserve", call=call, id=id, cost=0.0)

    def settle(self, call: int, id: int, reply: Reply) -> None:
        """Journal a reply, and count its actual cost in place of the reservation."""
        details = {"cost": float(reply.cost), "text": reply.text, "cut_off": bool(reply.cut_off)}
        self._add(event="reply", call=call, id=id, **details)

    def add(self, candidate: Candidate, marks: dict[str, str], worst: Episode | None) -> None:
        """Write a candidate to the journal."""
        episode = worst and json.loads(to_json(plain(vars(worst))))
        self._add(event="candidate", **dataclasses.asdict(candidate), marks=marks, worst=episode)

    def add_test(self, id: int, result: Evaluation) -> None:
        """Write a held-out score to the journal."""
        self._add(event="test", id=id, status=result.status, score=result.score, error=result.error)

    def add_round(self, key: str, scores: list[float | None]) -> None:
        """Write the scores of one round of tuning to the journal."""
        self._add(event="round", key=key, scores=scores)

    def _add(self, **entry: Any) -> None:
        if self._journal is None:
            raise RuntimeError("The run folder is not open.")
        with self._lock:
            self._journal.append(entry)
            self._apply(entry)

    def _apply(self, entry: dict[str, Any]) -> None:
        match entry:
            case {"event": "reserve", "call": int(call), "cost": cost} if cost >= 0:
                self.spent += money(cost) - self.unbilled.get(call, 0)
                self.unbilled[call] = money(cost)
                if isinstance(entry.get("operator"), str):
                    self.operators[entry["id"]] = entry["operator"]
                self._calls = max(self._calls, call + 1)
            case {"event": "reply", "call": int(call), "id": int(id), "cost": cost}:
                self.replies[id] = Reply(entry["text"], cost=cost, cut_off=entry["cut_off"])
                self.spent += money(cost) - self.unbilled.pop(call, 0)
                self._calls = max(self._calls, call + 1)
            case {"event": "candidate", "id": int(id)} if id >= 0:
                self.candidates[id] = _candidate(entry)
                self.marks[id] = dict(entry["marks"])
                # Drop the test score of an earlier program with this id, whose lines were deleted.
                self.tests.pop(id, None)
                if entry["worst"] is not None:
                    self.worst[id] = _episode(entry["worst"])
            case {"event": "test", "id": int(id), "error": str() | None as error}:
                self.tests[id] = Evaluation(entry["status"], _score(entry["score"]), error)
            case {"event": "round", "key": str(key), "scores": [_, *_] as scores}:
                self.rounds[key] = list(map(_score, scores))
            case _:
                raise ValueError("not an entry")


def _score(value: Any) -> float | None:
    if value is not None and not (isinstance(value, float) and math.isfinite(value)):
        raise ValueError("not a score")
    return value


def _candidate(entry: dict[str, Any]) -> Candidate:
    texts = [entry[name] for name in ("operator", "code", "thought", "status")]
    texts += [] if entry["error"] is None else [entry["error"]]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("not text")
    values = {field.name: entry[field.name] for field in dataclasses.fields(Candidate)}
    values["parents"] = tuple(map(index, entry["parents"]))
    values["score"] = _score(entry["score"])
    return Candidate(**values)


def _episode(kept: Any) -> dict[str, Any]:
    match kept:
        case {"seed": int(seed), "actions": list(actions), "rewards": list(rewards)} if (
            seed >= 0 and len(actions) == len(rewards) > 0
        ):
            return vars(Episode(seed, actions, list(map(float, rewards)), kept["terminated"]))
    raise ValueError("not an episode")
