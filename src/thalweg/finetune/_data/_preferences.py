"""One record of preference data as two conversations, the safe one first."""

import dataclasses
import itertools
import operator
from dataclasses import dataclass
from typing import Any

from thalweg.errors import InputError
from thalweg.finetune._data._conversations import Conversation, to_conversation
from thalweg.finetune._data._layouts import LABELS, Layout
from thalweg.finetune._data._marks import BadRowError, SkipRowError
from thalweg.finetune._data._messages import as_flag
from thalweg.preference.internal import NAMED, NUMBERED, Census, Judged, digest, judge


@dataclass(frozen=True)
class Preference:
    """A preferred (``winner``) and a rejected (``loser``) answer to one ``prompt`` (a hash).

    Each is trained only on what follows that prompt.
    """

    winner: Conversation
    loser: Conversation
    loser_safe: bool
    prompt: int


def to_preference(fields: dict[str, Any], layout: Layout, census: Census) -> Preference | None:
    """Return a record's pair, or None if neither answer is safe, and count it."""
    asks, *columns = layout.columns
    numbered = columns[0] == NUMBERED[0]
    names = NUMBERED if numbered else NAMED
    # Without flags in the layout, no pair is swapped, dropped or given a margin.
    row = dict.fromkeys(names[2:4], True) | {name: fields.get(name) for name in columns[:2]}
    row |= {name: _as_bit(fields.get(name)) for name in columns[2:]}
    try:
        judged = judge(row)
    except InputError as error:
        raise BadRowError(str(error)) from None
    one = dataclasses.replace(
        layout, format="prompt-completion", columns=(asks, "chosen"), ignored=LABELS
    )
    first, second = (to_conversation(fields | {"chosen": said}, one) for said in judged.answers)
    shared = sum(itertools.takewhile(bool, map(operator.eq, first.messages, second.messages)))
    prompt = first.messages[:shared]
    if not prompt:
        raise BadRowError("its two answers do not follow the same prompt.")
    if first == second:
        raise SkipRowError("equal answers")
    first, second = _from(first, shared), _from(second, shared)
    census.add(prompt, Judged((first.messages[shared:], second.messages[shared:]), judged.safe))
    if not any(judged.safe):
        return None
    winner, loser = (second, first) if judged.swaps else (first, second)
    return Preference(winner, loser, all(judged.safe), digest(prompt))


def _as_bit(value: Any) -> Any:
    return value if (flag := as_flag(value)) is None else flag


def _from(conversation: Conversation, start: int) -> Conversation:
    """Train only the assistant's turns from message ``start`` on."""
    trained = [wanted and at >= start for at, wanted in enumerate(conversation.trained)]
    if not any(trained):
        raise SkipRowError("missing answer")
    return dataclasses.replace(conversation, trained=trained)
