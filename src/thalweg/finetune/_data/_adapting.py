"""Reshape a conversation's reasoning and tool calls so that the template renders each once."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from thalweg.finetune._data._conversations import Conversation
from thalweg.finetune._data._marks import MASK, BadRowError, SkipRowError, balanced
from thalweg.finetune._data._messages import Message, read_call
from thalweg.finetune._data._template import Template

THINK, THOUGHT_END = "<think>", "</think>"
# This message key holds the think tags, with their whitespace, that surrounded its reasoning.
TAGS = "thought_tags"
_Turns = list[tuple[Message, bool]]
_FOREIGN = re.compile(
    r"(<\|im_start\|>assistant|assistant<\|end_header_id\|>|<start_of_turn>model|\[/INST\]"
    r"|<\|assistant\|>|<\|start\|>assistant)\s*$"
)


def adapt(conversation: Conversation, template: Template) -> Conversation:
    """Return the conversation with reasoning, tool calls and results in the template's fields."""
    turns = list(zip(conversation.messages, conversation.trained, strict=True))
    turns = [(_extract_reasoning(said, template), wanted) for said, wanted in turns]
    tools = conversation.tools
    if tools or any(said["role"] == "tool" or "tool_calls" in said for said, _ in turns):
        system = "".join(said["content"] for said, _ in turns if said["role"] == "system")
        if "<tools>" in system and all(name in system for name in tool_names(tools)):
            tools = None
        turns = _linked(list(_untagged(turns, template, system)))
        if template.style is not None and not template.parallel_calls:
            turns = list(_one_call_at_a_time(turns))
        if not template.mixes_call_text:
            turns = [(_text_into_thought(said), wanted) for said, wanted in turns]
    return Conversation([said for said, _ in turns], [wanted for _, wanted in turns], tools)


def tool_names(tools: list[Any] | None) -> list[str]:
    """Return the names of the tools that have one."""
    functions = (tool.get("function") for tool in tools or [] if isinstance(tool, dict))
    return [str(one["name"]) for one in functions if isinstance(one, dict) and "name" in one]


def _extract_reasoning(said: Message, template: Template) -> Message:
    """Move the reasoning in an answer's leading think tags into ``reasoning_content``."""
    if said["role"] != "assistant":
        return said
    if THOUGHT_END not in said["content"]:
        # Training on its end token would teach the model to stop in the middle of its reasoning.
        if said["content"].lstrip().startswith(f"{THINK}\n"):
            raise SkipRowError("a thought that never ends")
        return said
    thought, _, answer = said["content"].partition(THOUGHT_END)
    lead, opened, inner = thought.partition(THINK)
    if opened and not lead.replace(MASK, "").strip():
        thought = (MASK if MASK in lead else "") + inner
    else:
        # If the prompt opens the think block, the output has only the closing tag, on its own line.
        apart = thought.endswith("\n") or answer.startswith("\n")
        if opened or not apart or THOUGHT_END not in template.source:
            return said
    thought, answer = balanced(thought), balanced(answer)
    core, words = thought.strip(), answer.lstrip()
    before, after = thought.split(core, 1) if core else (thought, "")
    tags = (
        THINK + (before if opened else "\n"),
        after + THOUGHT_END + answer[: len(answer) - len(words)],
    )
    earlier = said.get("reasoning_content", "")
    both = earlier if core in earlier else "\n\n".join(filter(None, (earlier, core)))
    return said | {"content": words, TAGS: tags} | ({"reasoning_content": both} if both else {})


def _tagged(text: str, tag: str) -> tuple[str, list[str]] | None:
    """Split a text that ends in ``<tag>`` blocks into what comes before them, and their insides."""
    lead, *blocks = text.split(f"<{tag}>")
    ends = [block.partition(f"</{tag}>") for block in blocks]
    if not ends or any(not closed or rest.strip() for _, closed, rest in ends):
        return None
    return lead.rstrip(), [inside.strip() for inside, _, _ in ends]


def _untagged(turns: _Turns, template: Template, system: str) -> Iterator[tuple[Message, bool]]:
    """Undo the tags of the Hermes format, which the template would write a second time."""
    # A system text that teaches the tags is only right if the answers keep them.
    takes_calls = "<tool_call>" in template.call_sample or (
        template.style is not None and "<tool_call>" not in system
    )
    takes_results = takes_calls or "<tool_response>" in template.call_sample
    for said, wanted in turns:
        if said["role"] == "tool" and takes_results:
            found = _tagged(said["content"], "tool_response")
            if found and not found[0]:
                yield from ((said | {"content": result}, False) for result in found[1])
                continue
        if said["role"] == "assistant" and takes_calls and "tool_calls" not in said:
            yield _with_calls_apart(said), wanted
        else:
            yield said, wanted


def _with_calls_apart(said: Message) -> Message:
    if MASK in said["content"] or not (found := _tagged(said["content"], "tool_call")):
        return said
    try:
        return said | {"content": found[0], "tool_calls": [read_call(call) for call in found[1]]}
    except BadRowError:
        return said  # Not JSON, so it is trained as it is written.


def _linked(turns: _Turns) -> _Turns:
    """Give each call an id, and each result the id and name of its call, as a server does."""
    linked, waiting, numbers = [], list[dict[str, Any]](), itertools.count(1)
    for said, wanted in turns:
        more: Message = {}
        if "tool_calls" in said:
            # Mistral's templates want nine letters or digits.
            calls = [{"id": f"call{next(numbers):05}"} | call for call in said["tool_calls"]]
            more, waiting = {"tool_calls": calls}, list(calls)
        elif said["role"] == "tool" and waiting:
            by_id = [call for call in waiting if call["id"] == said.get("tool_call_id")]
            by_name = [call for call in waiting if call["function"]["name"] == said.get("name")]
            waiting.remove(call := (by_id or by_name or waiting)[0])
            more = {"tool_call_id": call["id"], "name": said.get("name", call["function"]["name"])}
        linked.append((said | more, wanted))
    return linked


def _one_call_at_a_time(turns: _Turns) -> Iterator[tuple[Message, bool]]:
    """Turn parallel calls into a turn for each call, followed by its result."""
    at = 0
    while at < len(turns):
        said, wanted = turns[at]
        at += 1
        if len(calls := said.get("tool_calls", [])) < 2:
            yield said, wanted
            continue
        results = []
        while at < len(turns) and turns[at][0]["role"] == "tool":
            results.append(turns[at])
            at += 1
        for call in calls:
            yield said | {"tool_calls": [call]}, wanted
            said = {"role": "assistant", "content": ""}
            own = [turn for turn in results if turn[0].get("tool_call_id") == call["id"]][:1]
            for turn in own:
                results.remove(turn)
            yield from own
        yield from results


def _text_into_thought(said: Message) -> Message:
    if not ("tool_calls" in said and said["content"] and "reasoning_content" in said):
        return said
    thought = f"{said['reasoning_content']}\n\n{said['content']}"
    return said | {"content": "", "reasoning_content": thought}


def is_rendered(text: str, template: Template, starts: tuple[str, ...]) -> bool:
    """Whether a text is a chat that went through this template. ``starts`` are its tokens."""
    text = text.lstrip()
    begins = text.startswith(tuple(filter(None, (template.question, *template.markup, *starts))))
    return begins and any(text.find(opening.strip(), 1) > 0 for opening in template.openings)


def refuse_foreign_markup(prompt: str) -> None:
    """Refuse a prompt that was rendered for another family of models."""
    if found := _FOREIGN.search(prompt[-80:]):
        raise BadRowError(
            f"its prompt ends with {found[0].strip()!r}, so it was rendered by another chat "
            "template than the model's. Give the rows as messages or as bare prompts, or pass "
            "that template with --chat-template FILE."
        )
