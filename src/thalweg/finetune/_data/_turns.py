"""Finding the assistant's turns in a rendered conversation, and checking that they are whole.

Before a conversation is rendered, whatever in its own text spells a special token or a turn's
opening is escaped, and each piece of text gets its message's number. So every opening and stop in
the rendering is the template's, and one scan finds the turns and whose words lie in each.

Then each turn is checked: all of its text must lie in its spans, which hold nobody else's, and all
that was said before it must be shown. A turn that fails in the middle of the chat, because the
template rewrites earlier turns, is rendered again as the last one and gets a row of its own.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from thalweg.finetune._data._adapting import (
    TAGS,
    THINK,
    THOUGHT_END,
    adapt,
    is_rendered,
    refuse_foreign_markup,
    tool_names,
)
from thalweg.finetune._data._conversations import Conversation
from thalweg.finetune._data._marks import (
    GLUE,
    NUMBER,
    BadRowError,
    Escaper,
    Marked,
    SkipRowError,
    any_of,
    numbered,
    unmark,
    usable,
    without_marks,
)
from thalweg.finetune._data._messages import Message
from thalweg.finetune._data._template import Template

# Without one of these a row teaches something false, so it is skipped.
_ANSWER, _CALL, _QUESTION = "an answer", "a tool call", "a user's message or a tool's result"
_APART = "the trained turns apart from the others"
_ESSENTIAL = (_ANSWER, _CALL, _QUESTION, _APART)
_SYSTEM = "a system message"
# This matches a template's empty think block, just before reasoning that was put into the content.
_EMPTY_THOUGHT = re.compile(
    rf"(?:{THINK}\s*(?:{THOUGHT_END}\s*)?|{THOUGHT_END}\s*)(?=<{GLUE}?think>{GLUE})"
)


@dataclass(frozen=True)
class _Span:
    """A stretch that the model would generate, and the messages whose words lie in it."""

    start: int
    end: int
    turns: set[int]
    stopped: bool


class _Rendering:
    """A conversation as text, with the spans of its turns, and those chosen to be trained here."""

    def __init__(self, text: str, spans: list[_Span], chat: Conversation) -> None:
        self.text, self._chat = text, chat
        self.chosen: set[tuple[int, int]] = set()
        self.spans: dict[int, list[_Span]] = defaultdict(list)
        for span in spans:
            for turn in span.turns:
                self.spans[turn].append(span)
        shown = {int(mark["number"]) for mark in re.finditer(NUMBER, text)}
        self._losses: dict[int, list[str]] = {}
        self._first_unseen: dict[str, int] = {}
        for number, said in enumerate(chat.messages):
            if said["role"] != "assistant" and number not in shown and said["content"].strip():
                lost = _SYSTEM if said["role"] == "system" else _QUESTION
                self._first_unseen.setdefault(lost, number)

    def losses(self, turn: int) -> list[str]:
        """Name what this rendering leaves out of a turn, or of the messages before it."""
        if turn not in self._losses:
            self._losses[turn] = self._check(turn)
        return self._losses[turn]

    def _check(self, turn: int) -> list[str]:
        said, spans = self._chat.messages[turn], self.spans[turn]
        text = "".join(self.text[span.start : span.end] for span in spans)
        lost = [name for name, number in self._first_unseen.items() if number < turn]
        if not _holds(text, said["content"]):
            lost.append("text beside a tool call" if "tool_calls" in said else _ANSWER)
        if not _holds(text, said.get("reasoning_content", "")):
            lost.append("reasoning")
        if not _holds_calls(text, said.get("tool_calls", [])):
            lost.append(_CALL)
        if any(not self._chat.trained[other] for span in spans for other in span.turns):
            lost.append(_APART)
        if spans and not spans[-1].stopped:
            lost.append("a token that ends the turn")
        return lost

    def cost(self, turn: int) -> tuple[int, int]:
        """Return a key by which the better rendering of a turn comes first."""
        lost = self.losses(turn)
        return sum(name in _ESSENTIAL for name in lost), len(lost)


class TurnFinder:
    """Renders conversations through one template, and finds what to train in them."""

    def __init__(self, template: Template, special: Iterable[str], end_token: str) -> None:
        self.template, self._end_token, self._special = template, end_token, tuple(special)
        next_turn = [template.next_turn] if template.next_turn else []
        markup = [*template.stops, *template.markup, *map(str.strip, template.openings + next_turn)]
        self._escape = Escaper([*self._special, *markup])
        # Such a template would take a tag that an answer only mentions for the end of a thought.
        tags = [THINK, THOUGHT_END] if THOUGHT_END in template.source else []
        self._escape_answer = Escaper([*self._special, *markup, *tags]).around_masks
        self._openings = re.compile(any_of(template.openings))
        self._events = re.compile(
            f"{NUMBER}|(?P<opening>{any_of(template.openings)})|(?P<stop>{any_of(template.stops)})"
            f"|(?={any_of(next_turn)}).",
            re.DOTALL,
        )

    def is_rendered(self, text: str) -> bool:
        """Whether a text is a chat that already went through this template."""
        return is_rendered(text, self.template, self._special)

    def __call__(self, chat: Conversation, *, split: bool) -> tuple[list[Marked], list[str]]:
        """Return a conversation's rows, only one unless ``split``, and remarks on what was done.

        Raises:
            SkipRowError: If the template cannot show something that the row needs.
            BadRowError: If it refuses the row, or shows no tool calls at all.
        """
        if chat.bare:
            prompt, answer = (said["content"] for said in chat.messages)
            if self.is_rendered(prompt):
                return [self._as_given(prompt, answer)], ["already rendered, so taken as it is"]
            refuse_foreign_markup(prompt)
            ended = chat.messages[1] | {"content": self._without_stop(answer)[0]}
            chat = Conversation([chat.messages[0], ended], chat.trained, chat.tools)
        chat = self._marked(adapt(chat, self.template))
        if self.template.style is None and any("tool_calls" in said for said in chat.messages):
            raise BadRowError(
                "has tool calls, and the model's chat template does not show them. Pass "
                "--chat-template FILE with a template that does, or --chat-template plain."
            )
        renderings, lost = self._choose(chat, split=split)
        rows = [unmark(one.text, sorted(one.chosen)) for one in reversed(renderings) if one.chosen]
        if any(without_marks(name) not in rows[-1].text for name in tool_names(chat.tools)):
            lost.append("the list of tools")
        remarks = [f"the chat template leaves out {name}" for name in dict.fromkeys(lost)]
        if len(rows) > 1:
            remarks.append("split into several rows, as the chat template rewrites earlier turns")
        if not self.template.thought_key and any(
            "reasoning_content" in said and TAGS not in said for said in chat.messages
        ):
            remarks.append("the chat template has no field for reasoning, so it is in think tags")
        return rows, remarks

    def _choose(self, chat: Conversation, *, split: bool) -> tuple[list[_Rendering], list[str]]:
        """Give each trained turn to the longest rendering that shows it best."""
        renderings, lost = [self._render(chat, len(chat.messages))], []
        turns = [number for number, wanted in enumerate(chat.trained) if wanted]
        for turn in reversed(turns):
            best = min(renderings[0], renderings[-1], key=lambda one: one.cost(turn))
            if best.losses(turn) and (split or len(turns) == 1):
                with contextlib.suppress(BadRowError):  # The whole chat was accepted.
                    own = self._as_last(chat, turn)
                    if own.cost(turn) < best.cost(turn):
                        renderings.append(best := own)
            for name in best.losses(turn):
                if name in _ESSENTIAL:
                    raise SkipRowError(
                        f"the chat template does not show {name}; --chat-template can give another"
                    )
                lost.append(name)
            best.chosen |= {(span.start, span.end) for span in best.spans[turn]}
        return renderings, lost

    def _as_last(self, chat: Conversation, turn: int) -> _Rendering:
        own = self._render(chat, turn + 1)
        if _SYSTEM not in own.losses(turn) or not own.spans[turn]:
            return own
        # Some templates show the system's text only when they are asked for a prompt.
        prompt = self._text(chat, turn, prompt=True)
        ends = [opening.end() for opening in self._openings.finditer(prompt)]
        text = prompt[: max(ends, default=0)] + own.text[own.spans[turn][0].start :]
        return min(own, self._scanned(text, chat), key=lambda one: one.cost(turn))

    def _render(self, chat: Conversation, count: int) -> _Rendering:
        return self._scanned(self._text(chat, count), chat)

    def _text(self, chat: Conversation, count: int, *, prompt: bool = False) -> str:
        """Render the first ``count`` messages."""
        messages = chat.messages[:count]
        thinking = any("reasoning_content" in said for said in chat.messages)
        if not self.template.thought_key:
            last = len(messages) - 1
            messages = [_inline_reasoning(said, at == last) for at, said in enumerate(messages)]
        elif (tags := self.template.thought_tags) and _thinks_and_answers(messages[-1]):
            messages[-1] = _inline_reasoning(messages[-1] | {TAGS: tags}, last=True)
        text = self.template.render(messages, chat.tools, prompt=prompt, thinking=thinking)
        return _EMPTY_THOUGHT.sub("", text) if GLUE in text else text

    def _marked(self, chat: Conversation) -> Conversation:
        messages = []
        for number, said in enumerate(chat.messages):
            texts = [key for key in ("content", "reasoning_content") if key in said]
            kept = ("role", TAGS, *texts)
            marked = {k: value if k in kept else self._escape(value) for k, value in said.items()}
            escape = self._escape_answer if said["role"] == "assistant" else self._escape
            # Templates test whether these are empty.
            optional = said["role"] == "system" or "tool_calls" in said
            for key in texts:
                if said[key].strip() or not optional:
                    marked[key] = numbered(escape(said[key]), number)
            for call in marked.get("tool_calls", []):
                call["function"]["name"] = numbered(call["function"]["name"], number)
            messages.append(marked)
        return Conversation(messages, chat.trained, self._escape(chat.tools))

    def _scanned(self, text: str, chat: Conversation) -> _Rendering:
        spans: list[_Span] = []
        start: int | None = None  # Of the turn that the next words would belong to.
        reopened: re.Match[str] | None = None  # An opening since that turn's last words.
        turns: set[int] = set()
        for event in self._events.finditer(text):
            if event["opening"] and turns:
                reopened = event
            elif event["opening"]:
                start = event.end()
            elif event["number"] is None:
                if turns and start is not None:
                    end = event.end() if event["stop"] else event.start()
                    stopped = bool(event["stop"]) or not self.template.ends_chats
                    spans.append(_Span(start, end, turns, stopped))
                # Gemma 4 goes on to the next call with no opening.
                start = _past_space(text, event.end()) if turns and event["stop"] else None
                turns, reopened = set(), None
            elif chat.messages[number := int(event["number"])]["role"] != "assistant":
                start, turns, reopened = None, set(), None
            elif start is not None:
                if reopened and number not in turns:
                    spans.append(_Span(start, reopened.start(), turns, stopped=False))
                    start, turns = reopened.end(), set()
                turns, reopened = turns | {number}, None
        if turns and start is not None:
            calls = "tool_calls" in chat.messages[max(turns)]
            text = text[: reopened.start() if reopened else None].rstrip("\n")
            text += (self.template.call_stop if calls else None) or self._end_token
            spans.append(_Span(start, len(text), turns, stopped=True))
        return _Rendering(text, spans, chat)

    def _without_stop(self, answer: str) -> tuple[str, str | None]:
        """Split off an end token that was written out at the end of a completion."""
        stop = next((s for s in self.template.stops if answer.rstrip().endswith(s)), None)
        return (answer.rstrip().removesuffix(stop) if stop else answer), stop

    def _as_given(self, prompt: str, answer: str) -> Marked:
        words, stop = self._without_stop(usable(answer))
        text = usable(prompt) + words + (stop or self.template.stops[0])
        return Marked(text, [(len(prompt), len(text))], [])


def _thinks_and_answers(said: Message) -> bool:
    return "reasoning_content" in said and "tool_calls" not in said


def _inline_reasoning(said: Message, last: bool) -> Message:
    """Put the reasoning in front of the answer. A template may strip it from earlier turns."""
    if TAGS not in said and "reasoning_content" not in said:
        return said
    before, after = said.get(TAGS, (f"{THINK}\n", f"\n{THOUGHT_END}\n\n"))
    if last:
        before, after = (tag.replace("<", f"<{GLUE}") for tag in (before, after))
    before = before.replace("think>", f"think>{GLUE}")
    return said | {"content": before + said.get("reasoning_content", "") + after + said["content"]}


def _past_space(text: str, at: int) -> int:
    while text[at : at + 1].isspace():
        at += 1
    return at


def _in_order(text: str, words: Iterable[str], at: int = 0) -> bool:
    for word in words:
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True


def _holds(text: str, piece: str) -> bool:
    """Whether a piece is in the text. Templates may change the spaces in it."""
    return piece.strip() in text or _in_order(text, piece.split())


def _holds_calls(text: str, calls: list[dict[str, Any]]) -> bool:
    """Whether each call is in the text. Templates order and escape arguments in their own ways."""
    functions = [call["function"] for call in calls]
    leaves = (leaf for function in functions for leaf in _leaves(function["arguments"]))
    return _in_order(text, (function["name"] for function in functions)) and all(
        _in_order(text, re.findall("[A-Za-z0-9]+", leaf)) for leaf in leaves
    )


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
