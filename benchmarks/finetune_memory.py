"""Peak resident memory of the whole command, under a budget and under ``--memory lean``.

    THALWEG_DATA=folder python benchmarks/finetune_memory.py [budgets] [lean]      # five minutes

The command scores, trains, saves checkpoints, answers prompts and writes its result. Under lean it
is set beside a process that only runs a batch of the same shape forward in plain ``transformers``.
"""

import tempfile

from _measure import MIB, MODEL, Rows, data_file, run_finetune, run_parts, run_python

LOAD = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
"""
FORWARD = LOAD + "with torch.no_grad(): model(torch.randint(49152, (2, 256)))"
CONVERT = LOAD + (
    "model.save_pretrained(sys.argv[3])\n"
    "transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[3])"
)


def budgets() -> Rows:
    """Return the default command's peak under each budget, beside its forecast."""
    rows = []
    for budget in ("1000MiB", "3000MiB"):
        flags = (MODEL, data_file("gsm8k/test.jsonl.xz"), "--memory", budget, "--max-steps", 3)
        flags += ("--eval-rows", 4, "--save-every", 0.3)
        forecast, record = run_finetune(*flags, "--dry-run")["memory_bytes"], run_finetune(*flags)
        sizes = {"forecast MiB": forecast // MIB, "peak MiB": record["resident_bytes"] // MIB}
        how = {"weights": record["weight_dtype"], "layers recomputed": record["recomputed_layers"]}
        rows.append({"": budget} | sizes | how)
    return rows


def lean() -> Rows:
    """Return the peaks for a checkpoint in float32, and for the published one in bfloat16."""
    rows = []
    with tempfile.TemporaryDirectory() as wide:
        # Converting while loading raises both peaks alike, and so would flatter the ratio.
        run_python("-c", CONVERT, MODEL, "float32", wide)
        for source, dtype in ((wide, "float32"), (MODEL, "bfloat16")):
            plain = run_python("-c", FORWARD, source, dtype)[2]
            peak = run_finetune(
                *(source, data_file("tinyshakespeare/input.txt.gz"), "--memory", "lean"),
                *("--batch-size", 2, "--max-length", 256, "--max-steps", 4),
                *("--eval-rows", 4, "--save-every", 0.2),
            )["resident_bytes"]
            rows.append({"": dtype, "forward MiB": plain // MIB, "peak MiB": peak // MIB})
    return rows


if __name__ == "__main__":
    run_parts("finetune_memory", {"budgets": budgets, "lean": lean})
