"""Scoring a model before and after: held-out loss, loss on general text, and a few answers."""

import math
from importlib import resources
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from thalweg.finetune._data._batches import collate, count_trained
from thalweg.finetune._data._encoder import token_ids
from thalweg.finetune._data._store import Rows
from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._notices import Notices
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.lm import causal_lm_loss, float32_compute

_GENERAL_ROW = 128
_NEW_TOKENS, _LONGEST_PROMPT, _TEXT_PROMPT = 40, 256, 16


@torch.no_grad()
def mean_loss(model: Any, rows: Rows | list[np.ndarray], team: DistContext) -> float | None:
    """Return the loss of a trained token, on average; None if there is none or it is not finite."""
    loss, tokens = 0.0, 0
    for number in range(team.rank, len(rows), team.size):
        row = rows[number]
        loss += float(causal_lm_loss(model, *collate([row], model.device), num_items=1))
        tokens += count_trained([row])
    loss, count = team.all_reduce_sum(loss, tokens)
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

    def answer(self, model: Any, notify: Notices) -> list[str]:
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
            with torch.no_grad(), float32_compute(model):
                ids_in, mask_in = (torch.tensor(part, device=model.device) for part in (ids, mask))
                out = model.generate(ids_in, attention_mask=mask_in, generation_config=config)
        except (RuntimeError, ValueError) as error:
            # The samples are an illustration, and no reason to lose a run.
            notify(f"The report has no sample answers, since generating failed: {error}")
            return []
        return [self._decode(self._to_stop(row)) for row in out[:, width:].tolist()]

    def _to_stop(self, ids: list[int]) -> list[int]:
        return ids[: next((i + 1 for i, token in enumerate(ids) if token in self._stops), None)]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
