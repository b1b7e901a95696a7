"""Detect a file's data format from its column names."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from thalweg._io import column_name
from thalweg.preference.internal import layout_of

_PAIRS = [
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("input", "output"),
    ("prompt", "response"),
    ("query", "response"),
]
_ASKS = ("prompt", "question", "instruction", "input", "query", "conversations", "messages")
# These say whether an answer is good, in data for KTO.
LABELS = ("label", "kto_tag")
_SAFETY = re.compile("safe|toxic|(?<![a-z])harm(?!on)")
KNOWN = (
    "Use the columns messages, conversations, prompt and completion, question and answer, input "
    "and output, instruction and output or response, chosen and rejected, or text; or name yours "
    "with --prompt-column and --completion-column, or --text-column."
)


@dataclass(frozen=True)
class Layout:
    """A format, and its columns: the text or the chat; or the prompt, the answers and any flags.

    Attributes:
        named: Whether the user chose the columns.
        cells: Whether the file is a table, where every value is a string.
        ignored: Optional columns that this file uses for something else.
    """

    format: str
    columns: tuple[str, ...]
    named: bool = False
    cells: bool = False
    ignored: tuple[str, ...] = ()

    @property
    def optional(self) -> tuple[str, ...]:
        """The columns that are read if a row has them."""
        if self.format == "text":
            return ()
        extra = ["system", "system_prompt", "tools", "functions"]
        if self.format != "chat":
            extra += [
                "history",
                "context",
                *(["input"] if self.columns[0] == "instruction" else []),
            ]
        if self.format != "preference":
            extra += LABELS
        return tuple(name for name in extra if name not in self.columns + self.ignored)

    @property
    def flagged(self) -> bool:
        """Whether these are pairs with a safety flag for each answer."""
        return self.format == "preference" and len(self.columns) > 4


@dataclass(frozen=True)
class Columns:
    """The columns that the user named, if any."""

    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    plain_dpo: bool = False

    @property
    def named(self) -> list[str]:
        """The column names that were given."""
        return [name for name in (self.prompt, self.completion, self.text) if name]

    def layouts(self, names: Collection[str]) -> list[Layout]:
        """Return the layouts that these column names allow. More than one is an ambiguity."""
        if self.text:
            return _present([Layout("text", (column_name(self.text),))], names)
        prompt, completion = (column_name(name or "") for name in (self.prompt, self.completion))
        pairs = dict.fromkeys((prompt or asks, completion or answers) for asks, answers in _PAIRS)
        paired = _present([Layout("prompt-completion", p) for p in pairs if p[0] != p[1]], names)
        # Alpaca's input belongs to its instruction, and is no prompt of its own.
        extras = {name for layout in paired for name in layout.optional}
        paired = [layout for layout in paired if layout.columns[0] not in extras]
        paired = [layout for layout in paired if layout.columns[0] != "query"] or paired
        answers = layout_of(names)
        if not self.completion and all(name in names for name in answers[:2]):
            asks = prompt or next((name for name in _ASKS if name in names), "prompt")
            plain = self.plain_dpo or not safety_columns(names)
            flags = answers[4:] if plain else answers[2:]
            known = not prompt or prompt in names
            return [Layout("preference", (asks, *answers[:2], *flags))] if known else []
        if self.completion and not prompt and not paired and completion in names:
            # The prompt is a chat, or else each completion is a whole one.
            asks = next((name for name in _ASKS if name in names and name != completion), "prompt")
            whole = asks in names or completion in ("chosen", "rejected")
            return [Layout("prompt-completion", (asks, completion))] if whole else []
        if self.named:
            return paired
        # Published data sets often have rendered text beside the messages; the richer form is used.
        chat = _present([Layout("chat", ("messages",)), Layout("chat", ("conversations",))], names)
        return chat[:1] or paired or _present([Layout("text", ("text",))], names)


def safety_columns(names: Collection[str]) -> list[str]:
    """Return the columns that look as if they say whether an answer is safe."""
    return [name for name in names if _SAFETY.search(name)]


def _present(layouts: list[Layout], names: Collection[str]) -> list[Layout]:
    return [layout for layout in layouts if all(name in names for name in layout.columns)]
