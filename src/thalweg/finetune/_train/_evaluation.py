"""Scoring a model before and after: held-out loss, loss on general text, and a few answers."""

import math
from importlib import resources
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._batches import count_trained
from thalweg.finetune._data._encoder import token_ids
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._prepare import Prepared, sides
from thalweg.finetune._data._store import Rows
from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._notices import Notices
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._train._preference import score_pairs

_GENERAL_ROW, _TRAINED_ROWS = 128, 4
_NEW_TOKENS, _LONGEST_PROMPT, _TEXT_PROMPT = 40, 256, 16


class Evaluator:
    """The scores that a run takes before its first step and after its last."""

    def __init__(
        self, info: ModelInfo, data: Prepared, config: FinetuneConfig, notify: Notices
    ) -> None:
        self._info, self._data, self._config, self._notify = info, data, config, notify
        self._samples = SampleGenerator(info, sides(data.held_out)[0], config.samples, data.summary)
        self.cases = self._samples.cases

    def score(self, strategy: Strategy, *, trained: bool) -> dict[str, Any]:
        """Return the held-out loss, the loss on general text and the sample answers."""
        train, held_out = self._data.train, self._data.held_out
        scores: dict[str, Any]
        if isinstance(held_out, Pairs):
            scores = score_pairs(strategy if trained else None, held_out, self._config)
        else:
            scores = {"eval_loss": mean_loss(strategy, held_out)}
        if not len(held_out) and isinstance(train, Rows):
            # With nothing held out, these still show a run that ruined the model.
            some = train.take(np.argsort(train.index["content"])[:_TRAINED_ROWS])
            scores["train_loss"] = mean_loss(strategy, some)
        scores["general_loss"] = mean_loss(strategy, general_rows(self._info))
        return scores | {"answers": self._samples.answer(strategy, self._notify)}


def mean_loss(strategy: Strategy, rows: Rows | list[np.ndarray]) -> float | None:
    """Return the loss of a trained token, on average; None if there is none or it is not finite."""
    listed = [rows[number] for number in range(len(rows))]
    loss, count = -float(strategy.score(listed).sum()), count_trained(listed)
    return loss / count if count and math.isfinite(loss) else None


def general_rows(info: ModelInfo) -> list[np.ndarray]:
    """Return some English prose on everyday subjects, whose loss shows what a run forgot."""
    text = resources.files(__package__).joinpath("general.txt").read_text(encoding="utf-8")
    length = min(_GENERAL_ROW, info.position_limit or _GENERAL_ROW)
    rows = [np.array(info.tokenizer(part)["input_ids"][:length]) for part in text.split("\n\n")]
    rows = [row for row in rows if len(row) > 1 and row.max() < info.vocabulary]
    return [np.concatenate([~row[:1], row[1:]]) for row in rows]


class SampleGenerator:
    """Answers a few held-out prompts, greedily."""

    def __init__(self, info: ModelInfo, rows: Rows, count: int, summary: dict[str, Any]) -> None:
        self._tokenizer, self._stops = info.tokenizer, summary["stop_ids"]
        limit = info.position_limit or _LONGEST_PROMPT + _NEW_TOKENS
        self._new_tokens = min(_NEW_TOKENS, limit // 2)
        room = min(_LONGEST_PROMPT, limit - self._new_tokens)
        self._prompts, self.cases = [], []
        for number in np.argsort(rows.index["length"], kind="stable")[:count]:
            row = rows[number]
            text = summary["format"] == "text"
            start = max(1, min(_TEXT_PROMPT, len(row) // 2)) if text else int(np.argmax(row >= 0))
            answer = row[start : start + self._new_tokens]
            answer = answer[np.cumprod(answer >= 0, dtype=bool)]
            self._prompts.append(token_ids(row[:start])[-room:].tolist())
            prompt, wanted = self._prompts[-1], answer.tolist()
            self.cases.append({"prompt": self._decode(prompt), "wanted": self._decode(wanted)})

    def answer(self, strategy: Strategy, notify: Notices) -> list[str]:
        """Return the model's answer to each prompt."""
        if not self._prompts:
            return []
        width, pad = max(map(len, self._prompts)), self._stops[0]
        ids = [[pad] * (width - len(prompt)) + prompt for prompt in self._prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in self._prompts]
        config = GenerationConfig(
            max_new_tokens=self._new_tokens,
            do_sample=False,
            eos_token_id=self._stops,
            pad_token_id=pad,
        )
        try:
            out = strategy.generate(torch.tensor(ids), torch.tensor(mask), config)
        except (RuntimeError, ValueError) as error:
            # The samples are an illustration, and no reason to lose a run.
            notify(f"The report has no sample answers, since generating failed: {error}")
            return []
        return [self._decode(self._to_stop(row)) for row in out[:, width:].tolist()]

    def _to_stop(self, ids: list[int]) -> list[int]:
        return ids[: next((i + 1 for i, token in enumerate(ids) if token in self._stops), None)]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
