"""Evaluation before and after training: held-out loss, loss on general text, sample answers."""

import math
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._batches import count_trained
from thalweg.finetune._data._encoder import token_ids
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._prepare import Prepared, sides
from thalweg.finetune._data._store import Rows
from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._notices import Notices
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._train._chat import answer_probes, generate
from thalweg.finetune._train._preference import score_pairs
from thalweg.finetune._train._verdict import paired_interval

_GENERAL_ROW, _TRAINED_ROWS = 128, 4
_NEW_TOKENS, _LONGEST_PROMPT, _TEXT_PROMPT = 40, 256, 16


class Evaluator:
    """Computes a run's scores before its first step and after its last."""

    def __init__(
        self, info: ModelInfo, data: Prepared, config: FinetuneConfig, notify: Notices
    ) -> None:
        self._info, self._data, self._config, self._notify = info, data, config, notify
        self._samples = SampleGenerator(info, sides(data.held_out)[0], config.samples, data.summary)
        self.cases, self._stops = self._samples.cases, data.summary["stop_ids"]

    def score(self, strategy: Strategy, *, trained: bool, chats: bool) -> dict[str, Any]:
        """Return the losses and the answers. ``chats`` is whether the source is a chat model."""
        train, held_out = self._data.train, self._data.held_out
        scores: dict[str, Any]
        if isinstance(held_out, Pairs):
            scores = score_pairs(strategy if trained else None, held_out, self._config)
        else:
            rows = [held_out[number] for number in range(len(held_out))]
            losses = -strategy.score(rows)
            scores = {"eval_loss": _mean(losses, rows)}
            scores["row_losses"] = None if scores["eval_loss"] is None else losses.tolist()
        if not len(held_out) and isinstance(train, Rows):
            # With nothing held out, these still show a run that ruined the model.
            some = train.take(np.argsort(train.index["content"])[:_TRAINED_ROWS])
            scores["train_loss"] = mean_loss(strategy, some)
        scores["general_loss"] = mean_loss(strategy, general_rows(self._info))
        scores |= {"answers": [], "chat": []}
        try:
            scores["answers"] = self._samples.answer(strategy)
            if chats and self._config.samples:
                scores["chat"] = answer_probes(strategy, self._info, self._stops)
        except (RuntimeError, ValueError, LookupError, jinja2.TemplateError) as error:
            # A failure to generate samples must not end the run.
            self._notify(f"The report lacks sample answers, since generating failed: {error}")
        return scores

    def compare(self, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
        """Return the confidence interval of the loss change, and the overlap with training rows."""
        train, held_out = self._data.train.index, self._data.held_out.index
        seen = np.isin(held_out["content"], train["content"])
        asked = np.isin(held_out["document"], train["document"]) & ~seen
        text = self._data.summary["format"] == "text"
        found: dict[str, Any] = {"eval_rows_trained": int(seen.sum()), "eval_change_interval": None}
        found["eval_prompts_trained"] = 0 if text else int(asked.sum())
        if before.get("row_losses") and after.get("row_losses"):
            change = paired_interval(before["row_losses"], after["row_losses"], held_out["trained"])
            found["eval_change_interval"] = None if change is None else list(change[1:])
        return found


def mean_loss(strategy: Strategy, rows: Rows | list[np.ndarray]) -> float | None:
    """Return the mean loss per trained token; None if there is none or it is not finite."""
    listed = [rows[number] for number in range(len(rows))]
    return _mean(-strategy.score(listed), listed)


def _mean(losses: np.ndarray, rows: list[np.ndarray]) -> float | None:
    loss, count = float(losses.sum()), count_trained(rows)
    return loss / count if count and math.isfinite(loss) else None


def general_rows(info: ModelInfo) -> list[np.ndarray]:
    """Return rows of everyday English prose, whose loss measures forgetting."""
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

    def answer(self, strategy: Strategy) -> list[str]:
        """Return the model's answer to each prompt."""
        answers = generate(strategy, self._prompts, self._new_tokens, self._stops)
        return list(map(self._decode, answers))

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
