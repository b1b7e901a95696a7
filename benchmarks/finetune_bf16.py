"""What a long run loses with its weights in bf16, beside the same run in float32.

    THALWEG_DATA=folder python benchmarks/finetune_bf16.py [PART...]      # 15 minutes a part

All start from the same weights, which bf16 holds exactly, and all multiply in float32. So they
differ only in how a step is rounded into the weights.
"""

import dataclasses
import functools
import tempfile
from unittest import mock

import torch
import transformers
from _measure import Rows, run_parts
from _tasks import write_task

from thalweg.finetune import finetune
from thalweg.finetune._planner._placement import Placement

MODEL = "EleutherAI/pythia-70m"
OPTIONS = {"max_steps": 2000, "batch_size": 1, "max_length": 48, "lr": 3e-5, "embeddings": False}


def measure(dtype: str, *, residuals: bool = False) -> Rows:
    """Return the held-out loss before and after a run whose result has this type."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("thalweg.finetune._planner._hardware.cpu_has_bf16_products", lambda: False),
        # Without bf16 products, the planner would hold the weights in float32 under either type.
        mock.patch.object(
            Placement, "widened", lambda placed: dataclasses.replace(placed, residuals=residuals)
        ),
    ):
        source = f"{folder}/source"
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        model.save_pretrained(source)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(source)
        data, others = write_task(folder, "prose", 48)
        fixed = {"dtype": dtype, "memory": "lean", "keep": "last", "samples": 0}
        record = finetune(source, data, out=f"{folder}/out", eval_data=others, **OPTIONS, **fixed)
    row = {"weights": dtype, "steps": record["steps"]}
    return [row | {"before": record["eval_loss_before"], "after": record["eval_loss_after"]}]


if __name__ == "__main__":
    parts = {dtype: functools.partial(measure, dtype) for dtype in ("float32", "bfloat16")}
    parts["residuals"] = functools.partial(measure, "bfloat16", residuals=True)
    run_parts("finetune_bf16", parts)
