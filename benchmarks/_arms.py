"""``thalweg finetune`` and LoRA in TRL, on the same tokens and under the same scorer."""

import functools
import json
import lzma
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from _measure import MODEL, data_file

from thalweg.finetune import finetune, preview

DATA = ("prose", "gsm8k")
BATCH = 4
_TEST_ROWS, _VALIDATION_ROWS, _TRAIN_ROWS, _CHARACTERS = 32, 16, 1200, 440
Row = dict[str, str]


@functools.cache
def splits(data: str) -> dict[str, list[Row]]:
    """Return rows to train on, to choose learning rates by, and for the final score."""
    if data == "gsm8k":
        with lzma.open(data_file("gsm8k/train.jsonl.xz"), "rt", encoding="utf-8") as file:
            problems = map(json.loads, file)
            rows = [{"prompt": row["question"], "completion": row["answer"]} for row in problems]
        random.Random(0).shuffle(rows)
    else:
        files = sorted(data_file("fortunes-es").glob("*.fortunes"))
        found = (text for path in files for text in path.read_text("utf-8").split("\n%\n"))
        sayings = sorted({" ".join(text.split()) for text in found if 0 < len(text) < _CHARACTERS})
        random.Random(0).shuffle(sayings)
        rows = [{"text": sayings.pop()}]
        for saying in sayings:
            if len(rows[-1]["text"]) < _CHARACTERS:
                rows[-1]["text"] += "\n" + saying
            else:
                rows.append({"text": saying})
    held = _TEST_ROWS + _VALIDATION_ROWS
    parts = (rows[:_TEST_ROWS], rows[_TEST_ROWS:held], rows[held : held + _TRAIN_ROWS])
    return dict(zip(("test", "validation", "train"), parts, strict=True))


@functools.cache
def _tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(MODEL)


def encode(row: Row) -> dict[str, list[int]]:
    """Return a row's tokens, and which of them are trained."""
    words, prompt = _tokenizer(), []
    if "prompt" in row:
        asked = [{"role": "user", "content": row["prompt"]}]
        prompt = words.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    answer = [*words(row.get("completion") or row["text"])["input_ids"], words.eos_token_id]
    return {"input_ids": prompt + answer, "completion_mask": [0] * len(prompt) + [1] * len(answer)}


@torch.no_grad()
def score(model: Any, rows: list[Row]) -> float:
    """Return the mean loss of a trained token, in plain ``transformers`` and float32."""
    total, count = 0.0, 0
    for row in map(encode, rows):
        ids, trained = torch.tensor(row["input_ids"]), sum(row["completion_mask"][1:])
        logits = model(ids[None, :-1], logits_to_keep=trained, use_cache=False).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, ids[-trained:], reduction="sum"))
        count += trained
    return total / count


def load(folder: str | Path = MODEL) -> Any:
    """Load a model in float32."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def train(arm: str, rows: list[Row], **options: Any) -> tuple[Any, list[tuple[int, float]]]:
    """Return the trained model, and each step's tokens and seconds.

    An arm is an ``--optimizer``; or ``lora`` or ``trl``, and a rank.
    The options are those of ``finetune``.
    """
    with tempfile.TemporaryDirectory() as scratch:
        if arm.startswith("trl"):
            return _train_in_trl(scratch, rows, int(arm.removeprefix("trl")), **options)
        data, out, steps = Path(scratch, "rows.jsonl"), Path(scratch, "out"), []
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        wanted = sum(sum(encode(row)["completion_mask"][1:]) for row in rows)
        if (found := preview(MODEL, data)["trained_tokens"]) != wanted:
            raise SystemExit(f"The two sides would train on {found} and {wanted} tokens.")
        if arm.startswith("lora"):
            arm, options["lora_rank"] = "lora", int(arm.removeprefix("lora"))
        options |= {"eval_rows": 0, "samples": 0, "export_anyway": True}
        finetune(MODEL, data, out=out, optimizer=arm, on_step=steps.append, **options)
        return load(out), [(step["tokens"], step["seconds"]) for step in steps]


def _train_in_trl(
    folder: str,
    rows: list[Row],
    rank: int,
    *,
    batch_size: int,
    lr: float = 1e-3,
    seed: int = 0,
    minutes: float | None = None,
    max_steps: int | None = None,
) -> tuple[Any, list[tuple[int, float]]]:
    """Train at TRL's fastest: no checkpointing, like lengths batched together, a fused AdamW."""
    steps: list[tuple[int, float]] = []
    length = max_steps or -(-len(rows) // batch_size)

    def done() -> float:
        return sum(s for _, s in steps) / (60 * minutes) if minutes else len(steps) / length

    class Timed(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any) -> Any:
            self.tokens = int(inputs["attention_mask"].sum())
            return super().training_step(model, inputs, *rest)

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
            self.started = time.perf_counter()
            # The schedule of finetune: a warm-up over 3% of the run, and a line down to 0.
            step = (done() / len(steps) if steps else 1 / 64) if minutes else 1 / length
            for group in optimizer.param_groups:
                group["lr"] = lr * min(1, (done() + step) / 0.03, (1 - done()) / 0.97)

        def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
            steps.append((trainer.tokens, time.perf_counter() - self.started))
            control.should_training_stop = done() >= 1

    settings = trl.SFTConfig(
        folder, per_device_train_batch_size=batch_size, num_train_epochs=10, seed=seed,
        gradient_checkpointing=False, use_cpu=True, bf16=has_bf16(), completion_only_loss=True,
        train_sampling_strategy="group_by_length", save_strategy="no", logging_strategy="no",
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    torch.manual_seed(seed)
    trainer = Timed(
        load(),
        settings,
        train_dataset=datasets.Dataset.from_list(list(map(encode, rows))),
        peft_config=peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    merged = load()
    merged.load_state_dict(trainer.model.merge_and_unload().state_dict())
    return merged, steps


def has_bf16() -> bool:
    """Whether the processor has bf16 matrix instructions."""
    flags = torch.cpu.get_capabilities()
    return any(flags.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
