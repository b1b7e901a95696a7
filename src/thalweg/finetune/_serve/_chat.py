"""Chat with a model, with prompts that are tokenised exactly as in training."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._encoder import Encoder
from thalweg.finetune._data._marks import BadRowError, SkipRowError
from thalweg.finetune._data._messages import Message
from thalweg.finetune._model._load import choose_device, inspect_model, keep_4bit, load_model
from thalweg.finetune._notices import LOG, Notices
from thalweg.finetune._planner._hardware import Hardware
from thalweg.finetune._train._chat import greedy
from thalweg.lm import float32_compute


class _Streamer(TextStreamer):
    """Streams an answer's text a word at a time, without its prompt and its stop token."""

    def __init__(self, tokenizer: Any, stops: list[int], on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self._stops, self._on_text = stops, on_text
        self.text, self.stopped = "", False

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt and int(value.flatten()[-1]) in self._stops:
            self.stopped = True
        else:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self._on_text(text)


class Chat:
    """A loaded model, and the turns so far.

    Args:
        config: The model, and how to load it.
        system: The system message, if any.
        temperature: 0 is greedy; None samples as the model's generation config says.
        max_new_tokens: The most tokens in an answer.
    """

    def __init__(
        self,
        config: FinetuneConfig,
        *,
        system: str | None,
        temperature: float | None,
        max_new_tokens: int,
    ) -> None:
        notify, device = Notices(), choose_device(config.device, 0)
        self._info = info = inspect_model(config)
        config = keep_4bit(config, info.config)
        plain = not info.tokenizer.chat_template
        self._encoder = Encoder(info.tokenizer, info.stop_ids, Notices(quiet=True))
        self._encoder.learn_template()
        if plain:
            notify(f"{config.model} has no chat template, so it gets a plain one.")
        LOG.info("Loading %s", config.model)
        self._model = load_model(config, info, device, notify)
        # A CPU computes in float32, and would otherwise convert every matrix for every token.
        room = Hardware.detect(device, config).automatic or 0
        fits = not config.load_in_4bit and 4 * self._model.num_parameters() < room
        if device.type == "cpu" and fits:
            self._model.float()
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._temperature, self._max_new_tokens = temperature, max_new_tokens
        self.turns: list[Message] = []

    def answer(self, question: str, on_text: Callable[[str], None]) -> bool:
        """Stream an answer to ``on_text``, and return whether it ended with a stop token."""
        asked = {"role": "user", "content": question}
        ids, room = self._prompt(asked)
        stops, model = self._encoder.stop_ids, self._model
        streamer = _Streamer(self._info.tokenizer, stops, on_text)
        given = torch.tensor([ids], device=model.device)
        narrow = model.dtype != torch.float32
        try:
            with torch.no_grad(), float32_compute(model) if narrow else contextlib.nullcontext():
                model.generate(
                    given,
                    attention_mask=torch.ones_like(given),
                    generation_config=self._settings(room),
                    streamer=streamer,
                )
        finally:
            self.turns += [asked, {"role": "assistant", "content": streamer.text}]
        return streamer.stopped

    def _prompt(self, asked: Message) -> tuple[list[int], int]:
        """Return the prompt's ids and the answer's token limit, dropping old turns to fit."""
        limit = self._info.position_limit or 2**62
        while True:
            try:
                ids = self._encoder.prompt([*self._system, *self.turns, asked])
            except (BadRowError, SkipRowError) as error:
                raise InputError(f"The message cannot be used: {error}") from error
            if not self.turns or len(ids) + min(self._max_new_tokens, limit // 4) <= limit:
                break
            LOG.warning(
                "The chat is over the model's %s tokens; its oldest turn is left out.", limit
            )
            del self.turns[:2]
        if len(ids) >= limit:
            raise InputError(f"The message has {len(ids):,} tokens, and the model takes {limit:,}.")
        return ids, min(self._max_new_tokens, limit - len(ids))

    def _settings(self, room: int) -> GenerationConfig:
        stops, temperature = self._encoder.stop_ids, self._temperature
        if temperature == 0:
            return greedy(stops, room)
        sampling = {} if temperature is None else {"do_sample": True, "temperature": temperature}
        ends = {"eos_token_id": stops, "pad_token_id": stops[0], "max_new_tokens": room}
        return GenerationConfig(**ends, **sampling, num_beams=1, use_cache=True)
