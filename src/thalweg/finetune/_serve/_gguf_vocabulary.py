"""Convert the tokenizer that training uses into a GGUF vocabulary for llama.cpp."""

import json
import re
from typing import Any

import gguf
from tokenizers import Regex, pre_tokenizers

from thalweg.finetune._serve._modelfile import adds_start_token

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
# llama.cpp has these pre-tokenizers built in, under these names.
SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"],
    "qwen2": [rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"],
    "tekken": [
        rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
    ],
}
_PROBE = (
    "It's camelCase: I'LL pay  $1234567.89 (or 42%)!\n\n/path\r\n\t x   7 \n  na\xefve "
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u4f60\u597d\uff0c\u4e16\u754c \U0001f642 a_b-c  "
)
_SPACE = "\u2581"
_BYTE = re.compile("<0x[0-9A-F]{2}>")


class UnsupportedError(Exception):
    """We cannot convert this model. The message says what about it is in the way."""


class Vocabulary:
    """A byte-level BPE tokenizer, or one in SentencePiece's style with byte fallback."""

    def __init__(self, tokenizer: Any, size: int, stops: list[int]) -> None:
        self._tokenizer, self._size, self._stops = tokenizer, size, stops
        self._model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        if self._model["type"] != "BPE":
            raise UnsupportedError(f"its tokenizer is a {self._model['type']} one")
        self._merges = [
            merge.split(" ") if isinstance(merge, str) else merge for merge in self._model["merges"]
        ]

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        """Describe the tokens, the special ones and the chat template."""
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._merges)))}
        tokens, types = self._tokens(ranks)
        if self._model["byte_fallback"]:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            # It joins the neighbours whose union has the highest score, as BPE does by rank.
            writer.add_token_scores(
                [-float(ranks.get(token, len(self._merges))) for token in tokens]
            )
            writer.add_add_space_prefix(self._adds_space())
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._split())
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        writer.add_vocab_size(self._size)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        self._add_special(writer)

    def _tokens(self, merged: dict[str, int]) -> tuple[list[str], list[int]]:
        tokenizer, kinds = self._tokenizer, gguf.TokenType
        known = {number: token for token, number in tokenizer.get_vocab().items()}
        added, special = tokenizer.added_tokens_decoder, {*tokenizer.all_special_ids, *self._stops}
        tokens, types = [], []
        for number in range(self._size):
            token, kind = known.get(number, f"[PAD{number}]"), kinds.NORMAL
            if number not in known:
                kind = kinds.UNUSED
            elif self._model["byte_fallback"] and number == tokenizer.unk_token_id:
                kind = kinds.UNKNOWN
            elif number in special or (number in added and added[number].special):
                kind = kinds.CONTROL
            elif self._model["byte_fallback"] and _BYTE.fullmatch(token):
                kind = kinds.BYTE
            # Gemma lists its runs of spaces as added tokens, and also forms them by merging.
            elif number in added and not (_SPACE in token and token in merged):
                kind = kinds.USER_DEFINED
            tokens.append(token)
            types.append(int(kind))
        return tokens, types

    def _split(self) -> str:
        """Return the name of the built-in pre-tokenizer that splits a test text as ours does."""
        core = self._tokenizer.backend_tokenizer
        same_text = core.normalizer is None or core.normalizer.normalize_str(_PROBE) == _PROBE
        found = core.pre_tokenizer.pre_tokenize_str(_PROBE) if core.pre_tokenizer else []
        for name, patterns in SPLITS.items():
            steps: list[Any] = [pre_tokenizers.Split(Regex(one), "isolated") for one in patterns]
            steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
            words = pre_tokenizers.Sequence(steps).pre_tokenize_str(_PROBE)
            if same_text and [word for word, _ in words] == [word for word, _ in found]:
                return name
        raise UnsupportedError("its tokenizer splits text in a way of its own")

    def _adds_space(self) -> bool:
        """Whether text gets a space in front; in a chat, the text that follows a special token.

        llama.cpp does the same at the start and after each special token, which not all do.
        """
        tokenizer = self._tokenizer
        lead = tokenizer.eos_token if tokenizer.chat_template else ""
        return any(token.startswith(_SPACE) for token in tokenizer.tokenize(lead + "a"))

    def _add_special(self, writer: gguf.GGUFWriter) -> None:
        tokenizer, start = self._tokenizer, self._tokenizer.bos_token_id
        others = [stop for stop in self._stops if stop != tokenizer.eos_token_id]
        numbers = {"bos": start, "eos": tokenizer.eos_token_id, "pad": tokenizer.pad_token_id}
        numbers |= {"unk": tokenizer.unk_token_id} | dict(zip(("eot", "eom"), others, strict=False))
        for name, number in numbers.items():
            if number is not None and number < self._size:
                getattr(writer, f"add_{name}_token_id")(number)
        writer.add_add_bos_token(adds_start_token(tokenizer))
        writer.add_add_eos_token(False)
        if isinstance(template := tokenizer.chat_template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        if template:
            writer.add_chat_template(template)
