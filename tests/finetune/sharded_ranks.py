"""Under torchrun: sharded runs, of which some stop for another number of processes to resume."""

import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from thalweg.finetune import finetune
from thalweg.finetune._strategies._sharded import Sharded

# The last step has a single row, so that some processes go without.
OPTIONS = {"max_steps": 4, "batch_size": 5, "lr": 2e-3, "samples": 1, "eval_every": 2}


def stop(step):
    if step["step"] == 3:
        signal.raise_signal(signal.SIGTERM)


def holding_a_share(train_step):
    def checked(self, *arguments):
        result = train_step(self, *arguments)
        weights = list(self._module.parameters())
        held = sum(weight.to_local().numel() for weight in weights)
        assert held <= 1.1 * sum(weight.numel() for weight in weights) / dist.get_world_size()
        whole = [w.full_tensor() for w in self._module.model.layers.parameters() if w.ndim > 1]
        assert self.sample_weights().tolist() == torch.cat([w.flatten() for w in whole]).tolist()
        assert dist.get_rank() == 0 or all(weight.is_meta for weight in self.model.parameters())
        return result

    return checked


if __name__ == "__main__":
    model, data, out = map(Path, sys.argv[1:])
    dist.init_process_group("gloo")
    Sharded.train_step = holding_a_share(Sharded.train_step)
    options, size = OPTIONS | {"strategy": "sharded"}, dist.get_world_size()
    if size == 2:
        finetune(model, data, out=out / "whole", **options)
        timed = options | {"max_steps": None, "minutes": 1e-4, "samples": 0}
        assert finetune(model, data, out=out / "timed", **timed)["steps"] >= 1
        for name in ("to-three", "to-one"):
            with pytest.raises(KeyboardInterrupt):
                finetune(model, data, out=out / name, **options, on_step=stop)
        with pytest.raises(ValueError, match="--optimizer lora cannot train a sharded model"):
            finetune(model, data, out=out / "lora", optimizer="lora", **options)
    else:
        for name in ("to-three", "from-one"):
            finetune(model, data, out=out / name, **options)
    dist.destroy_process_group()
