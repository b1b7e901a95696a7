"""Tokenise text and conversations. A token that is masked from the loss is stored as ``~id``."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from thalweg._io import in_pieces
from thalweg.errors import InputError
from thalweg.finetune._data._conversations import Conversation
from thalweg.finetune._data._marks import Escaper, Marked, unmark, usable
from thalweg.finetune._data._messages import Message
from thalweg.finetune._data._template import Template, plain_template
from thalweg.finetune._data._turns import TurnFinder
from thalweg.finetune._notices import Notify

# This is far more than real text has. If a row has more, all of it is tokenised after all.
_CHARACTERS_A_TOKEN = 32


def token_ids(row: np.ndarray) -> np.ndarray:
    """Return a stored row's ids, trained or not."""
    return np.where(row < 0, ~row, row)


class Encoder:
    """Wraps a tokenizer so that a row's own text can never become a special token.

    Attributes:
        stop_ids: The tokens on which generation must stop for the trained model to end its answer.
    """

    def __init__(self, tokenizer: Any, stop_ids: list[int], notify: Notify) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise InputError(
                "The model's tokenizer gives no character offsets, which the masks need. "
                "Convert it to a tokenizer.json."
            )
        self.stop_ids = list(dict.fromkeys([tokenizer.eos_token_id, *stop_ids]))
        self._tokenizer, self._notify = tokenizer, notify
        added = tokenizer.added_tokens_decoder.values()
        self._special = [token.content for token in added if token.special]
        self._special += tokenizer.all_special_tokens
        self._escape = Escaper(self._special)
        self._start, self._unknown = self._find_start(), tokenizer.unk_token_id
        self._start_text = "".join(tokenizer.convert_ids_to_tokens(self._start))
        self._anchor = self._find_anchor()
        self._turns: TurnFinder | None = None
        # This finder only tells rendered chats from prose, and must not change the stop tokens.
        self._probe: TurnFinder | bool | None = None

    def learn_template(self) -> TurnFinder:
        """Study the chat template, after giving the tokenizer a plain one if it has none."""
        if self._turns is None:
            tokenizer = self._tokenizer
            if not tokenizer.chat_template:
                tokenizer.chat_template = plain_template(self._start_text)
                self._notify("Using a plain chat template, which is saved with the result.")
            template = Template(tokenizer, tokenizer.convert_ids_to_tokens(self.stop_ids))
            self.stop_ids = tokenizer.convert_tokens_to_ids(template.stops)
            self._turns = TurnFinder(template, self._special, tokenizer.eos_token)
        return self._turns

    def conversation(
        self, conversation: Conversation, longest: int | None = None, *, split: bool = True
    ) -> tuple[list[np.ndarray], list[str]]:
        """Return a conversation's rows, only one unless ``split``, and remarks for the user."""
        renderings, remarks = self.learn_template()(conversation, split=split)
        rows = [self._row(marked, longest) for marked in renderings]
        if any(marked.breaks for marked in renderings):
            remarks.append("text that spells a special token or a turn's opening stays plain text")
        unknown = self._unknown
        if unknown not in (None, *self.stop_ids) and any((row == unknown).any() for row in rows):
            remarks.append("the tokenizer has no token for some of the answer's characters")
        return rows, remarks

    def prompt(self, messages: list[Message]) -> list[int]:
        """Return the tokens of a chat that waits for the assistant's next turn."""
        text = self.learn_template().template.render(self._escape(messages), prompt=True)
        marked = unmark(text, [])
        return self._tokenize(marked.text, marked.breaks)[0].tolist()

    def _row(self, marked: Marked, longest: int | None) -> np.ndarray:
        """Return a row of which the first ``longest`` tokens are right.

        Tokenising takes a hundred times the text's size in memory, so the far end of a huge row
        is replaced by one token.
        """
        if longest is not None and len(marked.text) > (keep := _CHARACTERS_A_TOKEN * longest):
            breaks = [place for place in marked.breaks if place < keep]
            row = self._masked(Marked(marked.text[:keep], marked.spans, breaks))
            if len(row) > 2 * longest:
                last = self.stop_ids[0] if marked.spans[-1][1] > keep else ~self.stop_ids[0]
                return np.append(row, last)
        return self._masked(marked)

    def _masked(self, marked: Marked) -> np.ndarray:
        ids, offsets = self._tokenize(marked.text, marked.breaks)
        # At inference the prompt is tokenised alone, so no token may span the prompt and the
        # answer, except for the space that tokenizers put in front of a word.
        edges = (edge for span in marked.spans for edge in span)
        if joins := [edge for edge in edges if _joins(marked, offsets, edge)]:
            ids, offsets = self._tokenize(marked.text, sorted({*marked.breaks, *joins}))
        trained = np.zeros(len(ids), dtype=bool)
        for start, end in marked.spans:
            begun = (offsets[:, 1] > start) | (offsets[:, 0] >= start)
            trained |= begun & (offsets[:, 0] < end) & (offsets[:, 1] <= end)
        trained[0] = False
        return np.where(trained, ids, ~ids)

    def text(self, text: str, max_length: int) -> Iterator[np.ndarray]:
        """Yield the rows of a text column, which may have its start and end tokens written out."""
        tokenizer, end = self._tokenizer, self._tokenizer.eos_token
        if tokenizer.chat_template and self._is_rendered(text):
            self._notify("Some text is a chat that was already rendered; all of it is trained.")
            stops = self.learn_template().template.stops
            end = next((stop for stop in stops if text.rstrip().endswith(stop)), end)
            body = usable(text).removeprefix(self._start_text)
            whole = self._tokenize(_without(body, end), [])[0]
            return self._split([whole], tokenizer.convert_tokens_to_ids(end), max_length)
        body = _without(text.removeprefix(self._start_text), end)
        return self.document(in_pieces(body or text), max_length)

    def _is_rendered(self, text: str) -> bool:
        if not text.lstrip().startswith(("<", "[")):  # Prose has no use for the template.
            return False
        if self._probe is None:
            stops = self._tokenizer.convert_ids_to_tokens(self.stop_ids)
            try:
                self._probe = TurnFinder(Template(self._tokenizer, stops), self._special, "")
            except InputError:
                self._probe = False
        return isinstance(self._probe, TurnFinder) and self._probe.is_rendered(text)

    def document(self, pieces: Iterable[str], max_length: int) -> Iterator[np.ndarray]:
        """Yield a document and its end token, split into rows of at most ``max_length``."""

        def tokens(index: int, piece: str) -> np.ndarray:
            marked = unmark(self._escape(piece), [])
            if marked.breaks:
                self._notify("Some text spells a special token, and is trained as plain text.")
            return self._tokenize(marked.text, marked.breaks, continues=index > 0)[0]

        parts = itertools.starmap(tokens, enumerate(pieces))
        return self._split(parts, self._tokenizer.eos_token_id, max_length)

    def _split(self, parts: Iterable[np.ndarray], end: int, length: int) -> Iterator[np.ndarray]:
        start = np.array(self._start if length > len(self._start) + 1 else [], dtype=np.int32)
        room, rest = length - len(start), start[:0]

        def row(ids: np.ndarray) -> np.ndarray:
            ids = np.concatenate([start, ids])
            given = max(1, len(start))  # Nothing comes before the first token to predict it from.
            ids[:given] = ~ids[:given]
            return ids

        for ids in parts:
            rest = np.concatenate([rest, ids])
            while len(rest) > room:
                yield row(rest[:room])
                rest = rest[room:]
        # The end token must not be alone in its row, where it would not be trained.
        if len(rest) == room:
            if room + len(start) > 2:
                yield row(rest[:-1])
            rest = rest[-1:]
        yield row(np.append(rest, np.int32(end)))

    def _tokenize(
        self, text: str, breaks: list[int], *, continues: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids, and each one's span of characters. No token crosses a break."""
        ids, offsets = [], []
        for start, end in itertools.pairwise([0, *breaks, len(text)]):
            anchor, skip = self._anchor if start or continues else ("", 0)
            encoded = self._encode(anchor + text[start:end])
            if skip and encoded["offset_mapping"][skip - 1][1] > len(anchor):
                anchor, skip, encoded = "", 0, self._encode(text[start:end])
            ids.append(np.array(encoded["input_ids"][skip:], dtype=np.int32))
            spans = np.array(encoded["offset_mapping"][skip:], dtype=np.int64).reshape(-1, 2)
            offsets.append(spans + start - len(anchor))
        return np.concatenate(ids), np.concatenate(offsets)

    def _encode(self, text: str) -> Any:
        return self._tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )

    def _find_start(self) -> list[int]:
        """Return all the tokens that the tokenizer puts before a text."""
        whole, bare = self._tokenizer("a")["input_ids"], self._encode("a")["input_ids"]
        places = (at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
        return list(whole[: next(places, 0)])

    def _find_anchor(self) -> tuple[str, int]:
        """Return text, and its token count, after which the tokenizer adds no space of its own."""
        head = self._encode("a")["input_ids"]
        for anchor in ("", self._tokenizer.eos_token, "\n"):
            skip = len(self._encode(anchor)["input_ids"])
            tail = self._encode(anchor + "b")["input_ids"][skip:]
            if self._tokenizer.decode(head + tail).strip() == "ab":
                return anchor, skip
        return "", 0


def _without(text: str, end: str) -> str:
    return text.rstrip().removesuffix(end) if text.rstrip().endswith(end) else text


def _joins(marked: Marked, offsets: np.ndarray, place: int) -> bool:
    starts = offsets[(offsets[:, 0] < place) & (offsets[:, 1] > place), 0]
    return len(starts) > 0 and marked.text[starts[0] : place] != " "
