"""Settling what the user left to us: the batch, the run's length, the order and the rate."""

import dataclasses
import math
import time
from typing import Any

import torch

from thalweg.errors import InputError
from thalweg.finetune._config import SIGN_OPTIMIZERS, FinetuneConfig
from thalweg.finetune._data._batches import collate
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._prepare import sides
from thalweg.finetune._data._store import Rows
from thalweg.finetune._notices import Notices
from thalweg.finetune._planner._memory import Footprint, usable_memory
from thalweg.lm import causal_lm_loss
from thalweg.optim._blocks import Schedule, split_blocks

_BATCH = 8
# A sign ignores the size of a pair's loss, so beta and the margin act only between a step's pairs.
_LEAST_PAIRS = 4
_DEPTH_BIAS = 10.0
# About how many forward passes a step costs.
_STEP_COST = {"layerwise": 3.6, "absignsgd": 1.7, "adamw": 3.8, "lora": 2.8}


def check_batches(settings: FinetuneConfig, processes: int) -> None:
    """Refuse sizes that cannot work together."""
    if settings.batch_size is not None and settings.batch_size < processes:
        raise InputError(
            f"--batch-size {settings.batch_size} counts the rows of all {processes} processes, so "
            f"some would have none. Give at least {processes}."
        )
    check_accumulation(settings, settings.batch_size or 0, processes)


def check_accumulation(settings: FinetuneConfig, batch: int, processes: int) -> None:
    """Refuse a micro-batch that would make layerwise accumulate over this batch."""
    share = -(-batch // processes)
    if settings.optimizer == "layerwise" and (settings.micro_batch_size or share) < share:
        raise InputError(
            f"--micro-batch-size {settings.micro_batch_size} is below the batch ({share} rows a "
            "process), and layerwise cannot accumulate. Use --optimizer absignsgd, which can."
        )


def settle_batch(
    settings: FinetuneConfig, footprint: Footprint, rows: Rows | Pairs, processes: int
) -> FinetuneConfig:
    """Fill in the batch."""
    usual = -(-_BATCH // processes)
    if settings.optimizer == "layerwise":
        fit = footprint.rows_that_fit(int(rows.index["end"].max()))
        least = _LEAST_PAIRS if isinstance(rows, Pairs) else 1
        usual = min(usual, settings.micro_batch_size or max(fit, least))
    return dataclasses.replace(settings, batch_size=settings.batch_size or usual * processes)


def settle_micro_batch(
    settings: FinetuneConfig, footprint: Footprint, longest: int, largest: int, processes: int
) -> FinetuneConfig:
    """Fill in the micro-batch, for steps of up to ``largest`` rows."""
    check_accumulation(settings, largest, processes)
    micro = -(-largest // processes)
    if settings.optimizer != "layerwise":
        micro = min(micro, settings.micro_batch_size or footprint.rows_that_fit(longest))
    return dataclasses.replace(settings, micro_batch_size=micro)


def count_steps(settings: FinetuneConfig, rows: int) -> int | None:
    """Return the number of steps, or None if the run goes by the clock."""
    if settings.epochs is None:
        return settings.max_steps
    # Rounded first, or 0.1 * 30 would be 4 steps.
    return max(1, math.ceil(round(settings.epochs * -(-rows // (settings.batch_size or 1)), 9)))


@torch.no_grad()
def guess_steps(model: Any, rows: Rows | Pairs, settings: FinetuneConfig, processes: int) -> int:
    """Guess from a few forward passes how many steps fit into ``--minutes``."""
    size, share = settings.micro_batch_size or 1, (settings.batch_size or 1) / processes
    middle = rows.index["end"].argsort()[len(rows) // 2]
    batch, seconds = collate([side[middle] for side in sides(rows)] * size, model.device), []
    for _ in range(3):
        started = time.monotonic()
        float(causal_lm_loss(model, *batch))
        seconds.append(time.monotonic() - started)
    step = min(seconds) * max(1.0, share / size) * _STEP_COST[settings.optimizer]
    return max(1, round(60 * (settings.minutes or 0) / step))


def settle_order(
    settings: FinetuneConfig, model: Any, steps: int, notify: Notices
) -> FinetuneConfig:
    """Take the cyclic order if the run is too short for the depth order to reach every block."""
    if settings.optimizer != "absignsgd":
        return settings
    blocks = len(split_blocks(model, embeddings=settings.embeddings))
    schedule, needed = Schedule(blocks, "depth", _DEPTH_BIAS, settings.seed), 1
    while schedule.advance() != 0:
        needed += 1
    if settings.order == "depth" and steps < needed:
        notify(f"Using --order cyclic: depth needs {needed} steps to reach all {blocks} blocks.")
        settings = dataclasses.replace(settings, order="cyclic")
    if steps < blocks:
        notify(f"A step trains one of {blocks} blocks, so {steps} steps leave some untrained.")
    return settings


def warn_of_ties(settings: FinetuneConfig, processes: int, notify: Notices) -> None:
    """Tell the user what two voters mean."""
    if processes == 2 and settings.optimizer in SIGN_OPTIMIZERS:
        notify(
            "Two voters tie whenever their signs differ, and a tie moves nothing: nearly half of "
            "the weights stay put in each step. An odd number of processes avoids that."
        )


def warn_of_lone_pairs(settings: FinetuneConfig, processes: int, notify: Notices) -> None:
    """Tell the user when a sign step would ignore the options of preference data."""
    if settings.optimizer in SIGN_OPTIMIZERS and (settings.batch_size or 1) <= processes:
        notify(
            "With one pair in a process's step, a sign step is the same whatever --beta and "
            "--margin are. Raise --batch-size, or use --optimizer adamw or lora."
        )


def memory_shortfall(forecast: int, device: torch.device) -> str | None:
    """Return why the forecast does not fit, if it does not."""
    usable = usable_memory(device)
    if usable is None or forecast <= usable:
        return None
    return (
        f"The run needs about {forecast / 2**20:,.0f} MiB of memory, and {usable / 2**20:,.0f} MiB "
        f"is available on {device}. Lower --max-length or the batch, or use --dtype bfloat16 or "
        "--optimizer absignsgd."
    )
