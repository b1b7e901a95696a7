"""Generate greedy answers in batches, and compare them with the reference answers."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from thalweg.finetune._data._encoder import token_ids
from thalweg.finetune._data._store import Rows
from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._train._chat import greedy

_SPARE_TOKENS, _TO_REASON = 16, 256


def matches(answer: str, wanted: str, pattern: re.Pattern[str] | None = None) -> bool:
    """Return whether an answer matches the reference: as text, as JSON, or through a pattern.

    Surrounding whitespace and a leading ``<think>`` block are ignored. If the pattern finds nothing
    in the reference ``wanted``, the whole reference is compared.

    Example:
        >>> matches('{"b": 2, "a": 1.0}', '{"a": 1, "b": 2}'), matches("[1]", "[true]")
        (True, False)
        >>> matches("First 3, so 42.", "42", re.compile("[0-9]+"))
        True
    """
    answer, wanted = (text.rpartition("</think>")[2].strip() for text in (answer, wanted))
    if pattern is not None:
        if (found := _last_match(pattern, answer)) is None:
            return False
        answer, wanted = found, _last_match(pattern, wanted) or wanted
    if answer == wanted:
        return True
    try:
        return wanted[:1] in ("{", "[") and _parsed(answer) == _parsed(wanted)
    except (ValueError, ArithmeticError, RecursionError):
        return False


def _last_match(pattern: re.Pattern[str], text: str) -> str | None:
    if not (found := list(pattern.finditer(text))):
        return None
    return next((group for group in found[-1].groups() if group is not None), found[-1][0]).strip()


def _parsed(text: str) -> Any:
    def number(spelled: str) -> tuple[Decimal]:
        return (Decimal(spelled),)  # Wrapped, since Python takes true for 1.

    return json.loads(text, parse_int=number, parse_float=number)


@dataclass(frozen=True)
class _Question:
    """A row's last answer: where it starts, and the most tokens that the model may take."""

    row: int
    start: int
    room: int


@dataclass(frozen=True)
class Answering:
    """How answers are generated and judged."""

    pattern: re.Pattern[str] | None
    max_new_tokens: int | None
    batch_size: int

    def answer(
        self,
        strategy: Strategy,
        info: ModelInfo,
        rows: Rows,
        stops: list[int],
        most_tokens: int,
        on_progress: Callable[[float], None],
    ) -> dict[int, dict[str, Any]]:
        """Return each row's ``prompt``, ``wanted``, ``answer`` and outcome, by row index.

        A batch holds at most ``most_tokens``, unless one row alone has more. Rows that were cut
        short are left out, since the end of their answer is not known.
        """

        def decode(ids: list[int]) -> str:
            return info.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

        def until_stop(ids: list[int]) -> list[int]:
            return ids[: next((n for n, token in enumerate(ids) if token in stops), None)]

        limit = info.position_limit or 2**62
        asked = (self._question(n, rows[n], stops, limit) for n in range(len(rows)))
        questions, found = list(filter(None, asked)), dict[int, dict[str, Any]]()
        for batch in self._batches(questions, most_tokens, limit):
            whole, width = [rows[one.row] for one in batch], max(one.start for one in batch)
            ids = torch.full((len(batch), width), stops[0])
            mask = torch.zeros_like(ids)
            for line, (one, row) in enumerate(zip(batch, whole, strict=True)):
                ids[line, -one.start :] = torch.from_numpy(token_ids(row[: one.start]))
                mask[line, -one.start :] = 1
            out = strategy.generate(ids, mask, greedy(stops, max(one.room for one in batch)))
            for one, row, tokens in zip(batch, whole, out[:, width:].tolist(), strict=True):
                # Cut at its own limit, so that an answer does not depend on its batch.
                said, known = until_stop(tokens[: one.room]), token_ids(row).tolist()
                answer, wanted = decode(said), decode(until_stop(known[one.start :]))
                found[one.row] = {"prompt": decode(known[: one.start]), "wanted": wanted}
                found[one.row] |= {"answer": answer, "finished": len(said) < one.room}
                found[one.row]["correct"] = matches(answer, wanted, self.pattern)
            on_progress(len(found) / len(questions))
        return found

    def _question(
        self, number: int, row: np.ndarray, stops: list[int], limit: int
    ) -> _Question | None:
        edges = np.flatnonzero(np.diff(row >= 0, prepend=False, append=False))
        start, end = map(int, edges[-2:])
        if row[end - 1] not in stops:
            return None
        usual = max(2 * (end - start) + _SPARE_TOKENS, _TO_REASON if self.pattern else 0)
        return _Question(number, start, min(self.max_new_tokens or usual, limit - start))

    def _batches(
        self, questions: list[_Question], most_tokens: int, limit: int
    ) -> Iterator[list[_Question]]:
        """Group the questions by length. No row may run past the model's last position."""
        batch: list[_Question] = []
        for question in sorted(questions, key=lambda one: one.start + one.room):
            more = [*batch, question]
            length = max(one.start for one in more) + max(one.room for one in more)
            full = len(more) > self.batch_size or len(more) * length > most_tokens
            if batch and (full or length > limit):
                yield batch
                batch = []
            batch.append(question)
        if batch:
            yield batch
