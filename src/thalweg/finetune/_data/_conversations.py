"""Convert one record, in any column layout, to text or to a conversation."""

from dataclasses import dataclass
from typing import Any

from thalweg.finetune._data._layouts import LABELS, Layout
from thalweg.finetune._data._marks import BadRowError, SkipRowError
from thalweg.finetune._data._messages import (
    Message,
    Turn,
    as_flag,
    as_list,
    chat_in,
    is_chat,
    read_text,
    read_tools,
    read_turns,
    refuse_media,
    show,
)
from thalweg.preference.internal import digest


@dataclass(frozen=True)
class Conversation:
    """Messages as chat templates take them.

    Attributes:
        trained: A flag for each message. Only the assistant's can be trained.
        bare: Whether the row is one text and its answer, which may have been rendered already.
    """

    messages: list[Message]
    trained: list[bool]
    tools: list[Any] | None = None
    bare: bool = False

    @property
    def prompt(self) -> int:
        """A hash of what is said before the first trained turn, the system's text aside."""
        before = self.messages[: self.trained.index(True)]
        return digest([said["content"].split() for said in before if said["role"] != "system"])


def to_text(fields: dict[str, Any], layout: Layout) -> str:
    """Return a record's document."""
    text = read_text(fields.get(layout.columns[0]), layout.columns[0])
    if text is None or not text.strip():
        raise SkipRowError("missing text")
    return text


def to_conversation(fields: dict[str, Any], layout: Layout) -> Conversation:
    """Return the conversation of a chat, or of a prompt and its completion."""
    extra = {name: fields[name] for name in layout.optional if fields.get(name) not in (None, "")}
    if not layout.named:
        refuse_media(fields)
    _check_label(extra, layout)
    if layout.format == "chat":
        turns, bare = read_turns(fields.get(layout.columns[0]), layout.columns[0]), False
    else:
        turns, bare = _prompt_and_answer(fields, extra, layout)
    turns = _with_system(_history(extra.get("history")) + turns, extra)
    if any(wanted and said["role"] != "assistant" for said, wanted in turns):
        raise BadRowError(
            "asks to train a turn that is not the assistant's, which is not supported. Remove its "
            "'train', or give the rendered chats in a text column, where every token is trained."
        )
    trained = [said["role"] == "assistant" and wanted is not False for said, wanted in turns]
    if not any(trained):
        raise SkipRowError("no assistant turn")
    tools = read_tools(extra.get("tools") or extra.get("functions"))
    return Conversation([said for said, _ in turns], trained, tools, bare and len(turns) == 2)


def _check_label(extra: dict[str, Any], layout: Layout) -> None:
    """Skip an answer that is labelled as bad, as in data for KTO."""
    for name in LABELS:
        if as_flag(extra.get(name)) is not False:
            continue
        if name != "label" or str(extra[name]).strip().casefold() == "false":
            raise SkipRowError(f"{name} is false")
        if not layout.named:
            raise BadRowError(
                f"its label is {show(extra[name])}, which may mark a bad answer or be a class. "
                "Write false to skip such rows, or rename the column to train on them."
            )


def _prompt_and_answer(
    fields: dict[str, Any], extra: dict[str, Any], layout: Layout
) -> tuple[list[Turn], bool]:
    asks, answers = layout.columns
    prompt, answer = fields.get(asks), fields.get(answers)
    if answer is None:
        raise SkipRowError("missing answer")
    # Outside a table, a string that looks like messages may be the row's literal text.
    spelled = chat_in(prompt, strict=layout.cells), chat_in(answer, strict=layout.cells)
    if layout.cells or (is_chat(spelled[1]) and (prompt is None or is_chat(spelled[0]))):
        prompt, answer = spelled
    if is_chat(answer):
        after = read_turns(answer, answers)
    else:
        read_text(answer, answers)  # So that an error names the column.
        after = read_turns([_said("assistant", answer)], answers)
    if is_chat(prompt):
        before = read_turns(prompt, asks)
    else:
        parts = [read_text(prompt, asks), *(_passage(extra, name) for name in ("input", "context"))]
        text = "\n\n".join(filter(None, parts))
        before = [] if prompt is None and not text else [Turn(_said("user", text), None)]
    bare = not is_chat(prompt) and not is_chat(answer)
    return _joined(before, after), bare


def _passage(extra: dict[str, Any], name: str) -> str | None:
    value = extra.get(name)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return read_text(value, name, structured=True)


def _joined(before: list[Turn], after: list[Turn]) -> list[Turn]:
    """Join a prompt and its completion. Published sets often repeat the first in the second."""
    spoken = [[said for said, _ in part if said["role"] != "system"] for part in (before, after)]
    if not spoken[1] or spoken[1][0]["role"] == "assistant":
        if not before:
            raise SkipRowError("missing prompt")
        return [Turn(said, False) for said, _ in before] + after
    asked = [said["content"].split() for said in spoken[1] if said["role"] != "assistant"]
    opening = spoken[0][0]["content"].split() if spoken[0] else None
    # A prompt given as text may be any of the chat's questions.
    if opening and opening not in (asked if len(spoken[0]) == 1 else asked[:1]):
        return [Turn(said, False) for said, _ in before] + after
    system = [turn for turn in before[:1] if turn.message["role"] == "system"]
    given = [said for said, _ in before[:-1]]
    whole = [Turn(said, False if said in given else wanted) for said, wanted in after[:-1]]
    return (system if after[0].message["role"] != "system" else []) + whole + after[-1:]


def _history(value: Any) -> list[Turn]:
    """Read the earlier turns: messages, or pairs of a question and an answer."""
    items = as_list(value or [], "history")
    if is_chat(items):
        return read_turns(items, "history")
    if any(not isinstance(pair, list) or len(pair) != 2 for pair in items):
        raise BadRowError(f"'history' must hold [question, answer] pairs, got {show(value)}.")
    said = [[_said("user", asked), _said("assistant", answer)] for asked, answer in items]
    return read_turns([message for pair in said for message in pair], "history")


def _with_system(turns: list[Turn], extra: dict[str, Any]) -> list[Turn]:
    name = "system" if "system" in extra else "system_prompt"
    system = read_text(extra.get(name), name)
    if not system or not turns:
        return turns
    first = turns[0].message
    if first["role"] != "system":
        return [Turn(_said("system", system), None), *turns]
    if system.strip() in first["content"]:
        return turns
    # As one message, since many templates show only one.
    both = "\n\n".join(filter(None, (system, first["content"])))
    return [Turn(first | {"content": both}, None), *turns[1:]]


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}
