"""A long run: 900 steps on GSM8K, for a small model that has much to learn.

    THALWEG_DATA=folder python benchmarks/finetune_long.py [spectral] [adamw]      # ten minutes

The model is pretrained into ``runs/small`` on first use. No time is measured.
"""

import functools
import tempfile
from pathlib import Path

from _measure import Rows, bracket, data_file, run_parts
from _small import pretrain

from thalweg.finetune import finetune

FIRST = {"spectral": 3e-3, "adamw": 3e-3}
OPTIONS = {"max_steps": 900, "batch_size": 4, "eval_rows": 256, "samples": 0}


def tune(optimizer: str) -> Rows:
    """Return the held-out loss at each learning rate tried."""
    model, data = pretrain(Path("runs/small")), data_file("gsm8k/train.jsonl.xz")

    def loss_at(lr: float) -> float:
        with tempfile.TemporaryDirectory() as out:
            record = finetune(model, data, out=out, optimizer=optimizer, lr=lr, **OPTIONS)
        return record["eval_loss_after"]

    return [{"lr": lr, "loss": loss} for lr, loss in bracket(loss_at, FIRST[optimizer]).items()]


if __name__ == "__main__":
    run_parts("finetune_long", {name: functools.partial(tune, name) for name in FIRST})
