"""A chat model's answers to everyday prompts: as a check on forgetting, and as rows against it."""

import difflib
import itertools
import statistics
from collections.abc import Sequence
from importlib import resources
from typing import Any

import torch
from transformers import GenerationConfig

from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._strategies._base import Strategy

# None of these is among the prompts of --replay, which would otherwise train on the check.
PROBES = (
    "What is the capital of France?",
    "Who wrote Romeo and Juliet?",
    "Why is the sky blue?",
    "Give me one tip for sleeping better.",
    "Anna is 31 and lives in Oslo. Write her a birthday greeting.",
    "Hello! How are you today?",
)
_PROBE_TOKENS, _REPLAY_TOKENS, _AT_ONCE = 24, 48, 8
# An answer that shares less of its words with the earlier one has changed outright.
_CHANGED = 0.2


def greedy(stops: list[int], max_new_tokens: int) -> GenerationConfig:
    """Return settings that take the likeliest token, whatever the model's own defaults add."""
    return GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=stops,
        pad_token_id=stops[0],
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        min_length=0,
        use_cache=True,
    )


def generate(
    strategy: Strategy, prompts: Sequence[list[int]], new_tokens: int, stops: list[int]
) -> list[list[int]]:
    """Return each prompt's greedy continuation, up to and with its stop token."""
    pad, answers, settings = stops[0], [], greedy(stops, new_tokens)
    for start in range(0, len(prompts), _AT_ONCE):
        some = prompts[start : start + _AT_ONCE]
        width = max(map(len, some))
        ids = [[pad] * (width - len(prompt)) + prompt for prompt in some]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in some]
        out = strategy.generate(torch.tensor(ids), torch.tensor(mask), settings)
        for row in out[:, width:].tolist():
            answers.append(row[: next((i + 1 for i, t in enumerate(row) if t in stops), None)])
    return answers


def _ask(
    strategy: Strategy, info: ModelInfo, texts: Sequence[str], new_tokens: int, stops: list[int]
) -> list[tuple[list[int], list[int]]]:
    """Return each prompt's tokens and its answer's; nothing if the model has no room for them."""
    chats = ([{"role": "user", "content": text}] for text in texts)
    render = info.tokenizer.apply_chat_template
    prompts = [list(render(chat, add_generation_prompt=True)["input_ids"]) for chat in chats]
    if info.position_limit and max(map(len, prompts)) + new_tokens > info.position_limit:
        return []
    return list(zip(prompts, generate(strategy, prompts, new_tokens, stops), strict=True))


def answer_probes(strategy: Strategy, info: ModelInfo, stops: list[int]) -> list[str]:
    """Return the start of the model's answer to each of :data:`PROBES`."""
    asked = _ask(strategy, info, PROBES, _PROBE_TOKENS, stops)
    return [info.tokenizer.decode(answer, skip_special_tokens=True) for _, answer in asked]


def replay_rows(
    strategy: Strategy, info: ModelInfo, stops: list[int], wanted: int
) -> list[list[int]]:
    """Return up to ``wanted`` general prompts with the model's own answers, as stored rows."""
    text = resources.files(__package__).joinpath("prompts.txt").read_text(encoding="utf-8")
    asked = _ask(strategy, info, text.splitlines()[:wanted], _REPLAY_TOKENS, stops)
    return [[~token for token in prompt] + answer for prompt, answer in asked]


def compare_answers(before: list[str], after: list[str]) -> dict[str, Any] | None:
    """Return how far the answers to :data:`PROBES` have changed, if both sets are known."""
    if not before or not after:
        return None
    shares = list(map(similarity, before, after))
    cases = zip(PROBES, before, after, strict=True)
    return {
        "similarity": statistics.fmean(shares),
        "unrelated": statistics.fmean(similarity(*two) for two in itertools.pairwise(before)),
        "changed": sum(share < _CHANGED for share in shares),
        "answers": [dict(zip(("prompt", "before", "after"), case, strict=True)) for case in cases],
    }


def similarity(first: str, second: str) -> float:
    """Return the share of two texts' words that they have in common, in the same order.

    Quotes and brackets stay on their words, so the same facts in another format count as changed.

    Example:
        >>> similarity("It is Paris.", "it is paris"), similarity("Paris.", '{"city": "Paris"}')
        (1.0, 0.0)
    """
    one, other = ([word.rstrip(".,!?") for word in t.lower().split()] for t in (first, second))
    return difflib.SequenceMatcher(None, one, other).ratio()
