"""Learn how a chat template formats turns, by rendering small conversations through it."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from thalweg.errors import InputError
from thalweg.finetune._data._marks import BadRowError, any_of, unescaped
from thalweg.finetune._data._messages import Message

_PLAIN = """\
{%- if tools %}{{ '### Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
    {%- if message.role != 'assistant' or not loop.last %}{{ '\\n\\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"""

_ASK, _ANSWER, _ASK_AGAIN, _ANSWER_AGAIN, _RESULT, _THOUGHT = (f"Zq{x}7" for x in "abcdef")
_NAME, _ID, _VALUE, _OTHER_VALUE = "zq_probe", "zq1234567", "zq_value", "zq_other"
_KEYS = {"zq_key": {"type": "string", "description": "A key."}}
_SCHEMA = {"type": "object", "properties": _KEYS, "required": list(_KEYS)}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A.", "parameters": _SCHEMA}}
]
_QUESTION: Message = {"role": "user", "content": _ASK}
_REPLY: Message = {"role": "assistant", "content": _ANSWER}
_THINKING = {"reasoning_content": _THOUGHT}
# These are the keys where a template may look for reasoning; "content" means a part of the content.
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "content")
# The two names by which a server switches a template to thinking.
_SWITCHES = {"enable_thinking": True, "thinking": True}


def plain_template(start: str) -> str:
    """Return the template for a model that has none. ``start`` goes before every chat."""
    return (f"{{{{- {json.dumps(start, ensure_ascii=False)} }}}}" if start else "") + _PLAIN


@dataclass(frozen=True)
class CallStyle:
    """How a template wants a tool call: templates raise, or print Python, on the other forms."""

    arguments_as_text: bool = False
    empty_content: str | None = ""


class Template:
    """A tokenizer's chat template, and the text that it puts around an assistant's turn.

    Attributes:
        openings: What can come just before an assistant's turn.
        question: What comes just before a user's turn in the middle of a chat.
        stops: The tokens that end a turn, and never occur within one.
        call_stop: The one of them that ends a tool call, if any does.
        ends_chats: Whether the last turn ends with one of them.
        markup: The added tokens that set turns apart, whether or not they are flagged as special.
        next_turn: What follows a turn in the middle of a chat, if no stop does; else None.
        style: How to pass tool calls, or None if the template leaves them out.
        parallel_calls: Whether it shows several calls in one turn.
        mixes_call_text: Whether it accepts a call that comes with both text and reasoning.
        thought_key: Where it looks for a turn's reasoning, or None if it has no place for it.
        thought_tags: The tags to put around reasoning before an answer, if the template does not
            render it there.
        call_sample: A rendered call and its result.
    """

    def __init__(self, tokenizer: Any, known_stops: Collection[str]) -> None:
        self._tokenizer, self._known = tokenizer, known_stops
        self._added = list(tokenizer.added_tokens_decoder.values())
        self.source = str(tokenizer.chat_template)
        self.style: CallStyle | None = None
        self.thought_key: str | None = None
        self.thought_tags: tuple[str, str] | None = None
        self.call_stop: str | None = None
        self.call_sample, self.parallel_calls, self.mixes_call_text = "", False, True
        # The templates of some models for images show only content that is a list of parts.
        self._in_parts = False
        self._in_parts = _ASK not in self._try([_QUESTION, _REPLY])
        self._in_parts = self._in_parts and _ASK in self._try([_QUESTION, _REPLY])
        self._learn_style()
        self._learn_thoughts()
        try:
            self._learn_turns()
        except (BadRowError, ValueError) as error:
            raise InputError(
                f"The chat template cannot be used for training: {error} Pass another with "
                "--chat-template FILE, or --chat-template plain."
            ) from error
        if self.style is not None:
            self._learn_calls()

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        *,
        prompt: bool = False,
        thinking: bool = False,
    ) -> str:
        """Return a conversation as text; with ``prompt``, ready for the assistant's next turn."""
        try:
            text = self._tokenizer.apply_chat_template(
                [self._styled(message) for message in messages],
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                **(_SWITCHES if thinking else {}),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRowError(f"the model's chat template refuses the row ({error}).") from error
        return unescaped(text)

    def _try(self, messages: list[Message], *, prompt: bool = False, thinking: bool = False) -> str:
        tools = _TOOLS if any("tool_calls" in message for message in messages) else None
        try:
            return self.render(messages, tools, prompt=prompt, thinking=thinking)
        except BadRowError:
            return ""

    def _styled(self, message: Message) -> Message:
        message = dict(message)
        parts = [{"type": "text", "text": message["content"]}]
        if self._in_parts:
            message["content"] = parts
        if (thought := message.pop("reasoning_content", None)) and self.thought_key:
            as_part = [{"type": "thinking", "thinking": thought}, *parts]
            message[self.thought_key] = as_part if self.thought_key == "content" else thought
        if "tool_calls" not in message or self.style is None:
            return message
        calls = message["tool_calls"]
        if self.style.arguments_as_text:
            calls = [call | {"function": _with_text_arguments(call["function"])} for call in calls]
        content = message["content"] or self.style.empty_content
        return message | {"content": content, "tool_calls": calls}

    def _learn_style(self) -> None:
        for style in (CallStyle(text, empty) for text in (False, True) for empty in ("", None)):
            self.style = style
            self.call_sample = self._try([_QUESTION, _calls(_VALUE), _result(), _REPLY])
            if _VALUE in self.call_sample and f"'zq_key': '{_VALUE}'" not in self.call_sample:
                return
        self.style, self.call_sample = None, ""

    def _learn_thoughts(self) -> None:
        for key in _THOUGHT_KEYS:
            self.thought_key = key
            for turn in (_REPLY, _calls(_VALUE)):
                text = self._try([_QUESTION, turn | _THINKING], thinking=True)
                if _THOUGHT in text and not re.search(f"""['"]{_THOUGHT}""", text):
                    return
        self.thought_key = None

    def _learn_thought_tags(self) -> None:
        """Copy the tags from a template that renders reasoning only before a tool call."""
        bare, full = (
            self._try([_QUESTION, _calls(_VALUE) | more], thinking=True)
            .partition(_ASK)[2]
            .partition(self.openings[-1] or self.openings[0])[2]
            for more in ({}, _THINKING)
        )
        before, found, after = full.removesuffix(bare).partition(_THOUGHT)
        self.thought_tags = (before, after) if found and full.endswith(bare) else None

    def _learn_turns(self) -> None:
        words = [_ASK, _ANSWER, _ASK_AGAIN, _ANSWER_AGAIN]
        turns = [{"role": ("user", "assistant")[i % 2], "content": w} for i, w in enumerate(words)]
        parts = re.split("|".join(words), self.render(turns))
        if len(parts) != 5:
            raise ValueError("it does not show each message once.")
        _, first, between, last, tail = parts
        asked = self.render(turns[:1]).partition(_ASK)[2]
        prompted = self.render(turns[:1], prompt=True).partition(_ASK)[2]
        thought = self._try([_QUESTION, _REPLY | _THINKING], thinking=True).partition(_ASK)[2]
        pondering = self._try([_QUESTION], prompt=True, thinking=True).partition(_ASK)[2]
        # Some templates open a think block in their generation prompt, or only in the last turn.
        leads = [first, last, *([prompted] if prompted != asked else [])]
        more = [text for text in (thought, pondering) if text and text != asked]
        self.openings = [_opening(leads, asked), _opening(leads + more, asked)]
        if not self.openings[0]:
            raise ValueError("it puts nothing between a question and its answer.")
        # A model that stopped on a token between its reasoning and its answer would never answer.
        self._inner = thought.partition(_THOUGHT)[2].partition(_ANSWER)[0]
        if self.thought_key and _THOUGHT not in thought:
            self._learn_thought_tags()
        ends = [self._first_stop(gap) for gap in (tail, between)]
        self.stops = list(dict.fromkeys([*filter(None, ends), *self._known]))
        # A template that always ends with a prompt has the end of the user's turn in its opening.
        apart = (re.split(any_of(self.stops), text)[-1].lstrip() or text for text in self.openings)
        self.openings = list(dict.fromkeys(filter(None, apart)))
        self.ends_chats = ends[0] is not None
        added = (token.content for token in self._added)
        self.markup = [token for token in added if token.strip() and token in between + asked]
        self.next_turn = None if ends[1] else between or None
        self.question = (between.partition(ends[1])[2] if ends[1] else between).strip() or between

    def _first_stop(self, gap: str) -> str | None:
        special = [t.content for t in self._added if t.special and t.content not in self._inner]
        for candidates in (self._known, special):
            if found := [token for token in candidates if token in gap]:
                return min(found, key=lambda token: (gap.index(token), -len(token)))
        return None

    def _learn_calls(self) -> None:
        before, _, after = self.call_sample.partition(_RESULT)
        # The result's name and id differ from row to row.
        gap = re.split(f"{_ID}|{_NAME}", after.partition(_ANSWER)[0])[-1].strip()
        if gap and not any(opening in after for opening in self.openings):
            self.openings.append(gap)
        ending = before.partition(_VALUE)[2]
        stops = [token for token in self.stops if token in ending]
        if not stops:  # The model hands over with the token that opens the result.
            alone = self._try([_QUESTION, _calls(_VALUE)]).partition(_VALUE)[2]
            rest = ending[len(os.path.commonprefix([alone, ending])) :]
            last = [t.content for t in self._added if t.special and alone.endswith(t.content)]
            stops = [stop] if (stop := self._first_stop(rest)) else last
            self.stops += stops
        self.call_stop = min(stops, key=ending.find, default=None)
        both = self._try([_QUESTION, _calls(_VALUE, _OTHER_VALUE)])
        self.parallel_calls = _VALUE in both and _OTHER_VALUE in both
        full = _calls(_VALUE) | _THINKING | {"content": _ANSWER}
        self.mixes_call_text = bool(self._try([_QUESTION, full], thinking=True))


def _opening(leads: list[str], asked: str) -> str:
    lead = re.sub(r"<[^<>]*$|\[[^\[\]]*$", "", os.path.commonprefix(leads))
    # Without the end of the user's turn, since other roles may end differently.
    return (lead.removeprefix(asked).lstrip() or lead.lstrip()).rstrip(" ")


def _calls(*values: str) -> Message:
    functions = [{"name": _NAME, "arguments": {"zq_key": value}} for value in values]
    calls = [{"id": _ID, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result() -> Message:
    return {"role": "tool", "content": _RESULT, "tool_call_id": _ID, "name": _NAME}


def _with_text_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
