"""A streamed run beside the resident one, and its memory as the model grows.

    THALWEG_DATA=folder python benchmarks/finetune_streamed.py [PART...]      # 15 minutes

Run nothing beside ``large``. Each peak is that of the whole command, in a process of its own.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from _measure import MODEL, Rows, data_file, run_parts, run_python
from _tasks import write_task
from safetensors import safe_open

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MIB = 2**20


def command(model: object, data: object, out: Path, *flags: object) -> dict[str, object]:
    """Run the command, and return what the tables need of it."""
    run_python("-m", "thalweg", "finetune", model, data, "--out", out, *flags)
    record = json.loads((out / "run.json").read_text())
    names = ("strategy", "recomputed_layers", "tokens_per_step", "tokens_per_second")
    names += ("eval_loss_before", "eval_loss_after")
    sizes = {
        "weights MiB": record["weight_bytes"] // MIB,
        "peak MiB": record["peak_memory_bytes"] // MIB,
    }
    return sizes | {name: record[name] for name in names}


def large() -> Rows:
    """Train the 1.7B model in 1.5 GB, and then with all the memory that helps."""
    with tempfile.TemporaryDirectory() as folder:
        data, others = write_task(folder, "prose", 2)
        flags = ("--eval-data", others, "--max-steps", 2, "--batch-size", 2, "--samples", 0)
        flags += ("--lr", 3.3e-4)
        outs = {memory: Path(folder, memory) for memory in ("1.5GB", "auto")}
        rows = [
            {"": m} | command(LARGE, data, out, *flags, "--memory", m) for m, out in outs.items()
        ]
        streamed, resident = (safe_open(out / "model.safetensors", "pt") for out in outs.values())
        pairs = ((streamed.get_tensor(n), resident.get_tensor(n)) for n in resident.keys())  # noqa: SIM118
        differing = sum(int((one != other).sum()) for one, other in pairs)
    return [row | {"differing weights": differing} for row in rows]


def learns() -> Rows:
    """Train the 1.7B model in 1.5 GB at the automatic learning rate. No time is measured."""
    with tempfile.TemporaryDirectory() as folder:
        data, others = write_task(folder, "prose", 2)
        flags = ("--eval-data", others, "--max-steps", 2, "--batch-size", 2, "--samples", 0)
        return [command(LARGE, data, Path(folder, "out"), *flags, "--memory", "1.5GB")]


def depth() -> Rows:
    """Stream a random model of 6 layers and one of 60, under one budget."""
    rows = []
    for layers in (6, 60):
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"num_hidden_layers": layers, "hidden_size": 768, "intermediate_size": 2048}
            sizes |= {"num_attention_heads": 12, "vocab_size": 49152, "tie_word_embeddings": True}
            config = transformers.LlamaConfig(**sizes)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(source := Path(folder, "source"))
            transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(source)
            flags = ("--strategy", "streamed", "--memory", "lean", "--max-steps", 2, "--samples", 0)
            flags += ("--batch-size", 1, "--max-length", 64, "--eval-rows", 2)
            data = data_file("tinyshakespeare/input.txt.gz")
            rows.append({"": layers} | command(source, data, Path(folder, "out"), *flags))
    return rows


if __name__ == "__main__":
    run_parts("finetune_streamed", {"large": large, "learns": learns, "depth": depth})
