"""The planner's answers for Llama-shaped models on cards of three sizes. Nothing is trained.

python benchmarks/finetune_fit.py      # half a minute
"""

import json
import logging
import os
import tempfile
from pathlib import Path
from unittest import mock

import transformers
from _measure import MODEL, Rows, run_parts

from thalweg.finetune import preview

# The width, the MLP's width and the layers of Llama 3's models, and of Qwen2.5-32B.
SHAPES = {"1B": (2048, 8192, 16), "3B": (3072, 8192, 28), "8B": (4096, 14336, 32)}
SHAPES |= {"32B": (5120, 27648, 64), "70B": (8192, 28672, 80)}
CARDS, LENGTH = (8, 24, 80), 512


def plan(model: str, data: Path, gib: int, processes: int) -> dict[str, object]:
    """Return a dry run's placement, or none where the run is refused."""
    try:
        with mock.patch.dict(os.environ, WORLD_SIZE=str(processes)):
            found = preview(model, data, device="cuda", memory=f"{gib}GiB", max_length=LENGTH)
    except ValueError as error:
        if "needs at least" not in str(error):
            raise
        return {"strategy": None}
    names = ("strategy", "recomputed_layers", "memory_bytes", "weight_bytes", "disk_bytes")
    return {name: found[name] for name in names}


def cards() -> Rows:
    """Return a row for each model, card and number of cards."""
    rows, tokenizer = [], transformers.AutoTokenizer.from_pretrained(MODEL)
    for name, (width, mlp, layers) in SHAPES.items():
        sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers}
        sizes |= {"num_attention_heads": width // 128, "num_key_value_heads": 8}
        sizes |= {"vocab_size": 128256, "tie_word_embeddings": width < 4096}
        with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as folder:
            transformers.LlamaConfig(**sizes, dtype="bfloat16").save_pretrained(model)
            tokenizer.save_pretrained(model)
            data = Path(folder, "rows.jsonl")
            texts = (f"{number:03}" + " word" * (LENGTH - 5) for number in range(300))
            data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            for gib, processes in [*((gib, 1) for gib in CARDS), (CARDS[-1], 8)]:
                row = {"model": name, "GiB": gib, "processes": processes}
                rows.append(row | plan(model, data, gib, processes))
    return rows


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    run_parts("finetune_fit", {"cards": cards})
