"""The dry run."""

import tempfile
from pathlib import Path
from typing import Any

from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._model._load import choose_device, inspect_model
from thalweg.finetune._notices import Notices
from thalweg.finetune._planner._inputs import Inputs, Outline, tokenise
from thalweg.finetune._planner._recipe import memory_shortfall, settle_order, warn_of_lone_pairs
from thalweg.finetune._strategies._distributed import local_rank, world_size


def dry_run(settings: FinetuneConfig) -> dict[str, Any]:
    """Return what a run would train on and what it would take. No weights are loaded."""
    notify, device = Notices(), choose_device(settings.device, local_rank())
    with tempfile.TemporaryDirectory(prefix="thalweg-") as scratch:
        inputs = Inputs.find(settings, Path(scratch), notify)
        info = inspect_model(settings)
        data = tokenise(inputs, settings, info, Path(scratch), notify)
    outline = Outline.of(data, settings, info, device)
    if outline.steps is not None:
        settle_order(outline.settings, info.skeleton, outline.steps, notify)
    if "pairs" in data.summary:
        warn_of_lone_pairs(outline.settings, world_size(), notify)
    if shortfall := memory_shortfall(outline.memory_bytes, device):
        notify(shortfall)
    described = {key: value for key, value in data.summary.items() if key != "stop_ids"}
    examples = described.pop("examples")
    return described | {
        "steps": outline.steps,
        "batch_size": outline.settings.batch_size,
        "largest_batch": outline.largest_batch,
        "micro_batch_size": outline.settings.micro_batch_size,
        "weight_bytes": outline.footprint.weights,
        "memory_bytes": outline.memory_bytes,
        "examples": examples,
    }
