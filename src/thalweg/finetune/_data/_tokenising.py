"""Tokenise the examples in one pass, into the token file."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from thalweg._io import storage_errors
from thalweg.finetune._data._conversations import Conversation
from thalweg.finetune._data._encoder import Encoder
from thalweg.finetune._data._examples import Example, Examples
from thalweg.finetune._data._marks import BadRowError, SkipRowError
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._preferences import Preference
from thalweg.finetune._data._store import INDEX, ROW, TOKENS, Rows, RowWriter
from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._notices import Notify, Tally


class Tokenising:
    """Writes the rows. ``names`` lists the files that their index refers to."""

    def __init__(
        self, info: ModelInfo, text_length: int, longest: int | None, notify: Notify
    ) -> None:
        self.encoder = Encoder(info.tokenizer, info.stop_ids, notify)
        self.names: list[str] = []
        self._info, self._text_length, self._notify = info, text_length, notify
        self._longest, self._remarks = longest, Tally()
        self._facts: list[tuple[bool, int]] = []

    def run(self, sets: list[Examples], folder: Path) -> list[Rows | Pairs]:
        """Return each set's rows, or its pairs."""
        bounds = [0]
        with (
            storage_errors(folder / TOKENS),
            (folder / TOKENS).open("wb") as tokens,
            (folder / INDEX).open("wb") as index,
        ):
            writer = RowWriter(tokens, index)
            for examples in sets:
                for example in examples:
                    self._add(writer, example, examples.skipped)
                bounds.append(writer.rows)
            tokens.flush()
            os.fsync(tokens.fileno())
        self._remarks.report(self._notify, "Note on")
        entries = np.fromfile(folder / INDEX, dtype=ROW)
        (folder / INDEX).unlink()
        spans = list(itertools.pairwise(bounds))
        if sets[0].format != "preference":
            return [Rows(folder, entries[start:end]) for start, end in spans]
        pairs = Pairs.of(folder, Rows(folder, entries), self._facts)
        return [pairs.take(slice(start // 2, end // 2)) for start, end in spans]

    def _rows(self, example: Example) -> Iterator[np.ndarray]:
        content = example.content
        if isinstance(content, str):
            return self.encoder.text(content, self._text_length)
        if not isinstance(content, Conversation | Preference):
            return self.encoder.document(content, self._text_length)
        alone = isinstance(content, Conversation)
        chats = [content] if isinstance(content, Conversation) else [content.winner, content.loser]
        encoded = [self.encoder.conversation(chat, self._longest, split=alone) for chat in chats]
        for remark in dict.fromkeys(remark for _, remarks in encoded for remark in remarks):
            self._remarks.add(remark, self.names[-1], example.line)
        if isinstance(content, Preference):
            self._facts.append((content.loser_safe, content.prompt))
        return (row for rows, _ in encoded for row in rows)

    def _add(self, writer: RowWriter, example: Example, skipped: Tally) -> None:
        name = str(example.source.path)
        if self.names[-1:] != [name]:
            self.names.append(name)
        try:
            prompt = example.content.prompt if isinstance(example.content, Conversation) else None
            largest = writer.add(self._rows(example), len(self.names) - 1, example.line, prompt)
        except SkipRowError as reason:
            skipped.add(str(reason), name, example.line)
        except BadRowError as error:
            raise example.source.error(example.line, str(error)) from error
        else:
            if largest >= self._info.vocabulary:
                raise example.source.error(
                    example.line,
                    f"gives the token id {largest}, but the model has {self._info.vocabulary} "
                    "embeddings. Resize them to the tokenizer first.",
                )
