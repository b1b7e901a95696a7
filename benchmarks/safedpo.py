"""SafeDPO beside TRL's DPOTrainer: a step's time, and a whole run's memory.

    python benchmarks/safedpo.py [memory] [step] [margins]

``step``: distilgpt2 in float32 on one thread, forward and backward on 2 pairs, with a live
reference. ``memory``: SmolLM2-135M-Instruct on the same kept pairs, each side with its defaults.
TRL's include bfloat16 products, which take very long on a CPU that lacks them. ``margins``: what
each margin does to that model's answers.
"""

import sys
import tempfile
from typing import Any

from _measure import MIB, MODEL, Rows, in_turn, run_finetune, run_parts, run_python
from _pairs import gsm8k_pairs, write_pairs
from _refusals import margins

QUIET: dict[str, Any] = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True}


def trainer(kind: Any, model: str, pairs: list[dict[str, Any]], folder: str, **options: Any) -> Any:
    """Return a trainer on the pairs that SafeDPO keeps."""
    from datasets import Dataset
    from trl import DPOConfig

    from thalweg.preference import safe_pairs

    data = Dataset.from_list(safe_pairs(pairs))
    return kind(model=model, args=DPOConfig(folder, **QUIET, **options), train_dataset=data)


def step(folder: str) -> Rows:
    """Time both on one batch, under the checkpointing that TRL has by default."""
    import torch
    from trl import DPOTrainer

    from thalweg.integrations.trl import SafeDPOTrainer

    torch.set_num_threads(1)
    pairs = [
        {"prompt": " ask" * 20, "chosen": " yes" * a, "rejected": " no" * b}
        | {"chosen_safe": True, "rejected_safe": True}
        for a, b in ((23, 49), (40, 31))
    ]

    def job(kind: Any) -> Any:
        made = trainer(kind, "distilbert/distilgpt2", pairs, folder, bf16=False)
        batch, model = made.data_collator(list(made.train_dataset)), made.model.train()
        model.gradient_checkpointing_enable()
        return lambda: (made.compute_loss(model, batch).backward(), model.zero_grad())

    seconds = in_turn({"ours": job(SafeDPOTrainer), "peer": job(DPOTrainer)}, 5)
    return [{"": name, "seconds": taken} for name, taken in seconds.items()]


def peer_run(folder: str) -> None:
    """Take two steps in TRL; the second has the optimizer's state."""
    from trl import DPOTrainer

    trainer(DPOTrainer, MODEL, gsm8k_pairs(60, short=True), folder, max_steps=2).train()


def memory(folder: str) -> Rows:
    """Each side's peak resident memory."""
    data = write_pairs(folder, gsm8k_pairs(60, short=True))
    flags = ("--max-steps", 2, "--samples", 0, "--memory", "lean")
    like = ("--batch-size", 8, "--dtype", "float32")
    peaks = {"peer": run_python(__file__, "--peer")[2]}
    for name, more in (("ours", ()), ("ours at their batch and type", like)):
        peaks[name] = run_finetune(MODEL, data, *flags, *more)["resident_bytes"]
    return [{"": name, "MiB": peak / MIB} for name, peak in peaks.items()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:] == ["--peer"]:
            peer_run(scratch)
        else:
            # Memory goes first, while this process has not imported torch.
            parts = {"memory": lambda: memory(scratch), "step": lambda: step(scratch)}
            run_parts("safedpo", parts | {"margins": lambda: margins(scratch)}, ("trl",))
