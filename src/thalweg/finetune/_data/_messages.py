"""Normalise the messages of any data set into the form that chat templates take."""

import ast
import itertools
import json
import re
from typing import Any, NamedTuple

from thalweg._io import column_name, parse_json, spelling
from thalweg.finetune._data._marks import (
    MASK,
    UNMASK,
    BadRowError,
    SkipRowError,
    balanced,
    usable,
)

Message = dict[str, Any]
_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
_FLAGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
# OpenAI's spelling, Axolotl's two, and ms-swift's two.
_TRAIN_KEYS = ("weight", "train", "training", "loss", "loss_scale")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_LOOKS_LIKE_MESSAGES = re.compile(
    r"""\s*(\[\s*)?\{\s*(["'].*)?["'](role|from)["']\s*:""", re.DOTALL
)
_STARTS_LIKE_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")


class Turn(NamedTuple):
    """A message, and whether the row says to train it: None where it does not say."""

    message: Message
    trained: bool | None


def as_flag(value: Any) -> bool | None:
    """Return what a JSON value or a cell means as a flag, or None if it is not one."""
    if not isinstance(value, str | int | float):
        return None
    return _FLAGS.get(str(value).strip().casefold())


def is_chat(value: Any) -> bool:
    """Whether a value is a message or a list of them."""
    items = value if isinstance(value, list) else [value]
    return any(
        isinstance(item, dict) and not {"role", "from"}.isdisjoint(map(column_name, map(str, item)))
        for item in items
    )


def chat_in(value: Any, *, strict: bool = False) -> Any:
    """Parse a string that encodes messages; return any other value unchanged.

    With ``strict``, a string that starts like messages and cannot be parsed is refused.
    """
    if not isinstance(value, str):
        return [chat_in(item) for item in value] if isinstance(value, list) else value
    if not _LOOKS_LIKE_MESSAGES.match(value):
        return value
    try:
        found = _parsed(value, "a cell with messages")
    except BadRowError:
        if strict and _STARTS_LIKE_A_CHAT.match(value):
            raise
        return value
    items = found if isinstance(found, list) else [found]
    spoken = all(
        isinstance(item, dict)
        and column_name(str(item.get("role", item.get("from")))) in _ROLES
        and not item.keys().isdisjoint({"content", "value", "tool_calls"})
        for item in items
    )
    return found if spoken else value


def read_turns(value: Any, name: str) -> list[Turn]:
    """Return the turns of the column ``name``."""
    if value is None:
        raise SkipRowError("missing messages")
    turns: list[Turn] = []
    for item in as_list(value, name):
        raw = _fields(item)
        new = _turns(raw)
        # ms-swift gives each call a message of its own, after the text that goes with them.
        if _speaker(raw) in _CALLERS and turns and turns[-1].message["role"] == "assistant":
            said, trained = turns[-1]
            calls = new[0].message.get("tool_calls")
            if calls and (trained is False) == (new[0].trained is False):
                said["tool_calls"] = said.get("tool_calls", []) + calls
                continue
        turns += new
    return turns


def read_tools(value: Any) -> list[Any] | None:
    """Return a row's tools, each wrapped as a function, which is how templates expect them."""
    tools = []
    for item in as_list(value or [], "tools"):
        tool = _parsed(item, "a tool") if isinstance(item, str) else item
        if isinstance(tool, dict) and "name" in tool and "function" not in tool:
            renamed = {"input_schema": "parameters"}
            schema = {renamed.get(key, key): part for key, part in tool.items() if key != "type"}
            tool = {"type": "function", "function": schema}
        tools.append(tool)
    return tools or None


def _fields(item: Any) -> dict[str, Any]:
    # Parquet's JSON type gives each message as a string.
    item = chat_in(item) if isinstance(item, str) else item
    if not isinstance(item, dict):
        raise BadRowError(f"a message must be an object with role and content, got {show(item)}.")
    return {column_name(str(key)): value for key, value in item.items() if value is not None}


def _speaker(raw: dict[str, Any]) -> str:
    return column_name(str(raw.get("role", raw.get("from"))))


def _turns(raw: dict[str, Any]) -> list[Turn]:
    role = _ROLES.get(_speaker(raw))
    if role is None:
        given = show(raw.get("role", raw.get("from")))
        raise BadRowError(f"unknown role {given}. Use system, user, assistant or tool.")
    refuse_media(raw)
    names: Message = {key: spelling(raw[key]) for key in ("name", "tool_call_id") if key in raw}
    value = raw.get("content", raw.get("value"))
    if role == "assistant":
        return [_answer(raw, value, names)]
    # Anthropic's API gives the results of tools as parts of the user's message.
    results, value = _take_parts(value, "tool_result")
    turns = [
        turn
        for part in results
        for turn in _turns(
            {"role": "tool", "content": part.get("content") or ""}
            | ({"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {})
        )
    ]
    content = read_text(value, "content", structured=role == "tool")
    if content is not None:
        turns.append(Turn({"role": role, "content": content} | names, as_flag(raw.get("train"))))
    if not turns and role != "system":
        raise SkipRowError("missing prompt")
    return turns


def _answer(raw: dict[str, Any], value: Any, names: Message) -> Turn:
    calls = as_list(raw.get("tool_calls") or raw.get("function_call") or [], "tool_calls")
    if _speaker(raw) in _CALLERS and value:
        calls, value = as_list(value, "a call"), None
    uses, value = _take_parts(value, "tool_use")
    thoughts, value = _take_parts(value, "reasoning", "thinking")
    trained = _wanted(raw)
    thought = next((raw[key] for key in _THOUGHT_KEYS if raw.get(key)), None)
    content = _masked_text(value, "content", raw.get("train_detail"), trained is not False)
    reasoning = _masked_text(thoughts or thought, "reasoning_content", None, trained is not False)
    if content is None and not (calls or uses or reasoning):
        raise SkipRowError("missing answer")
    message: Message = {"role": "assistant", "content": content or ""} | names
    if calls or uses:
        message["tool_calls"] = [read_call(call) for call in (*calls, *uses)]
    if reasoning and reasoning.strip():
        message["reasoning_content"] = reasoning
    if trained is False and MASK in message["content"] + (reasoning or ""):
        trained = True  # Some part asks to be trained, and the rest is masked.
    return Turn(message, trained)


def _take_parts(value: Any, *kinds: str) -> tuple[list[Any], Any]:
    """Return the parts of these types, and the rest of the content."""
    if not isinstance(value, list):
        return [], value
    taken = [part for part in value if isinstance(part, dict) and part.get("type") in kinds]
    return taken, [part for part in value if part not in taken] if taken else value


def _wanted(fields: dict[str, Any]) -> bool | None:
    """Return whether a message or a part says that it is trained."""
    said = []
    for key in (*_TRAIN_KEYS, "masked"):
        if fields.get(key) is None:
            continue
        if (flag := as_flag(fields[key])) is None:
            raise BadRowError(
                f"{key!r} must be true, false, 1 or 0, got {show(fields[key])}. A turn is either "
                "trained or not; other weights are not supported."
            )
        said.append(flag != (key == "masked"))
    return all(said) if said else None


def _masked_text(value: Any, name: str, details: Any, default: bool) -> str | None:
    """Return an answer's text, with marks around the parts that are not to be trained."""
    text = read_text(value, name)
    if not text:
        return text
    usable(text)
    if details:
        pieces = _by_offsets(text, as_list(details, "train_detail"))
    elif isinstance(value, list):
        flags = (_wanted(part) if isinstance(part, dict) else None for part in value)
        wanted = (default if flag is None else flag for flag in flags)
        pieces = [(_part_text(part) or "", flag) for part, flag in zip(value, wanted, strict=True)]
    else:
        return text
    if all(flag == default for _, flag in pieces):
        return text
    joined = "".join(piece if flag else MASK + piece + UNMASK for piece, flag in pieces)
    # An empty mask records that a part of an untrained turn is trained after all.
    return balanced(joined.replace(UNMASK + MASK, "")) + ("" if default else MASK + UNMASK)


def _by_offsets(text: str, details: list[Any]) -> list[tuple[str, bool]]:
    """Read Axolotl's ranges of characters, whose ends are inclusive. The rest is not trained."""
    flags = bytearray(len(text))
    for detail in details:
        fields = detail if isinstance(detail, dict) else {}
        start, last = fields.get("begin_offset"), fields.get("end_offset")
        if not (isinstance(start, int) and isinstance(last, int) and 0 <= start <= last):
            raise BadRowError(
                f"train_detail needs begin_offset, end_offset and train, got {show(detail)}."
            )
        flags[start : last + 1] = bytes([_wanted(fields) is not False]) * len(
            text[start : last + 1]
        )
    runs = itertools.groupby(zip(text, flags, strict=True), lambda pair: pair[1])
    return [("".join(letter for letter, _ in run), bool(flag)) for flag, run in runs]


def read_call(call: Any) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, with its arguments as an object."""
    call = _parsed(call, "a tool call") if isinstance(call, str) else call
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError(f"a tool call needs a name, got {show(call)}.")
    given = (function.get(key) for key in ("arguments", "parameters", "args", "input"))
    arguments: Any = next(filter(None, given), {})
    if isinstance(arguments, str):
        arguments = _parsed(arguments, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise BadRowError(f"a tool call's arguments must be an object, got {show(arguments)}.")
    named = {"id": spelling(call["id"])} if call.get("id") is not None else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def read_text(value: Any, name: str, *, structured: bool = False) -> str | None:
    """Return text, a number or a list of text parts as text; with ``structured``, any JSON."""
    if value is None or isinstance(value, str):
        return value
    if (isinstance(value, float) and value != value) or (value == [] and not structured):
        return None
    if isinstance(value, int | float):
        return spelling(value)
    if isinstance(value, list) and value:
        parts = [_part_text(part) for part in value]
        if all(part is not None for part in parts):
            return "".join(filter(None, parts))
    if structured:
        return json.dumps(value, ensure_ascii=False, default=str)
    raise BadRowError(f"{name!r} must be text or a list of text parts, got {show(value)}.")


def _part_text(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    kind = part.get("type")
    if kind in ("thinking", "reasoning") and part.get(kind) is not None:
        return read_text(part[kind], kind)
    keys = ("text", "value", "content") if kind in ("text", "reasoning") else ("text",)
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def refuse_media(fields: dict[str, Any]) -> None:
    """Refuse a row or a message whose answer may depend on something that is not text."""
    for name in MEDIA:
        if fields.get(name) not in (None, "", "[]", [], {}):
            raise BadRowError(
                f"has {name!r}, and only text is trained: the model would learn to answer without "
                "it. Remove that field if the answers do not depend on it."
            )


def as_list(value: Any, name: str) -> list[Any]:
    """Return a list, a single object or the JSON of either as a list."""
    value = _parsed(value, repr(name)) if isinstance(value, str) else value
    if not isinstance(value, list | dict):
        raise BadRowError(f"{name!r} must be a list, got {show(value)}.")
    return value if isinstance(value, list) else [value]


def _parsed(text: str, what: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        cause = error
    try:  # pandas writes a list into a cell as Python prints it.
        return parse_json(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise BadRowError(f"{what} must be JSON, but {show(text)} is not: {cause}.") from cause


def show(value: Any) -> str:
    """Return a value for a message, kept short."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
