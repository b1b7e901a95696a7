"""Under torchrun: for each optimizer a whole run, and one that a signal to one rank breaks."""

import signal
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from thalweg._report import Bars, Lines
from thalweg.finetune import finetune
from thalweg.finetune._config import OPTIMIZERS

model, data, out = map(Path, sys.argv[1:])
dist.init_process_group("gloo")
Lines.image = Bars.image = lambda plot: ""


def stop(step):
    if step["step"] == 3:
        signal.raise_signal(signal.SIGTERM)


for optimizer in OPTIMIZERS:
    # Of 36 rows in batches of 5, the fourth step has a single one, so one rank goes without.
    options = {"optimizer": optimizer, "batch_size": 5, "micro_batch_size": 2, "samples": 0}
    options |= {"lr": 3e-4, "max_steps": 4}
    finetune(model, data, out=out / optimizer, **options)
    with pytest.raises(KeyboardInterrupt):
        finetune(model, data, out=out / f"{optimizer}-resumed", **options, on_step=stop)
    assert finetune(model, data, out=out / f"{optimizer}-resumed", **options)["resumed_from"] == 3
finetune(model, data, out=out / "auto", batch_size=4, samples=0)
with pytest.raises(ValueError, match="--seed 0, not 1"):
    finetune(model, data, out=out / optimizer, **options, seed=1)
dist.destroy_process_group()
