"""The chat templates that TRL ships, each on a tiny tokenizer that has its special tokens."""

import importlib.util
import itertools
import re
from pathlib import Path

from tests import tiny
from thalweg.finetune._data._conversations import to_conversation
from thalweg.finetune._data._encoder import Encoder, token_ids
from thalweg.finetune._data._layouts import Layout
from thalweg.finetune._notices import Notices

SHIPPED = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
# The tokens that each family's generation config stops on. The first is the tokenizer's end token.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gemma4|diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|endoftext|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</s>", "</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    "phi3|phi4_mini": ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}
_SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|<｜[^<>]+｜>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")


def stops_of(name):
    return next(stops for family, stops in STOPS.items() if re.match(family, name))


def tokenizer_of(name):
    source, stops = (SHIPPED / f"{name}.jinja").read_text(encoding="utf-8"), stops_of(name)
    special = {*_SPECIAL.findall(source), *stops, "<s>"}
    return tiny.tokenizer(source, special=sorted(special), end=stops[0])


def shipped(name):
    return Masker(tokenizer_of(name), stops_of(name))


class Masker:
    """Called with a chat, returns the runs of text that are trained in all of its rows."""

    def __init__(self, tokenizer, stops=()):
        self.tokenizer = tokenizer
        self.encoder = Encoder(tokenizer, tokenizer.convert_tokens_to_ids(list(stops)), Notices())

    def row(self, messages, **fields):
        example = to_conversation({"messages": messages, **fields}, Layout("chat", ("messages",)))
        self.rows, self.remarks = self.encoder.conversation(example)
        self.texts = [self.tokenizer.decode(token_ids(row).tolist()) for row in self.rows]
        self.ids, self.text = token_ids(self.rows[-1]).tolist(), self.texts[-1]
        return self.rows[-1]

    def __call__(self, messages, **fields):
        self.row(messages, **fields)
        tokens = itertools.chain(*(row.tolist() for row in self.rows))
        runs = itertools.groupby(tokens, lambda token: token >= 0)
        return [self.tokenizer.decode(list(run)) for trained, run in runs if trained]


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
