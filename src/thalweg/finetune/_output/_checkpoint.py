"""A run's state in one file, so that a single rename replaces all of it."""

import dataclasses
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thalweg._io import check_content, replacing
from thalweg.errors import InputError
from thalweg.finetune._output._files import MARKER
from thalweg.optim._rounding import round_into

VERSION = 2
# The file is mapped afresh after this many bytes, so that its pages do not pile up in memory.
_MAPPED = 16 * 2**20


@dataclass
class TrainerState:
    """How far a run has come, over all of its starts."""

    step: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    skipped_tensors: int = 0
    train_seconds: float = 0.0
    seconds: float = 0.0
    peak_memory_bytes: int = 0
    notices: list[str] = field(default_factory=list)


def save_checkpoint(
    path: Path,
    state: TrainerState,
    weights: dict[str, Tensor],
    optimizer: torch.optim.Optimizer,
    bases: list[Any],
) -> None:
    """Write the trained weights, the optimizer and the progress, a tensor at a time.

    ``bases`` has each process's state of ``--instant``, or is empty.
    """
    content = {
        "version": VERSION,
        "progress": dataclasses.asdict(state),
        "weights": weights,
        "optimizer": optimizer.state_dict(),
        "instant": bases,
    }
    with replacing(path, RuntimeError, no_wider_than=[path.with_name(MARKER)]) as file:
        torch.save(content, file)


def load_checkpoint(
    path: Path, weights: dict[str, Tensor], optimizer: torch.optim.Optimizer, seed: int
) -> tuple[TrainerState, list[Any]]:
    """Put a checkpoint into the weights and the optimizer; return its progress and its bases."""
    content = _open(path)
    shapes = {name: tensor.shape for name, tensor in content["weights"].items()}
    if shapes != {name: tensor.shape for name, tensor in weights.items()}:
        raise InputError(f"{path}: holds the weights of another model.")
    optimizer.load_state_dict(content["optimizer"])
    state, mapped = TrainerState(**content["progress"]), 0
    # Version 1 left this count to the optimizer.
    state.skipped_tensors = state.skipped_tensors or getattr(optimizer, "skipped_tensors", 0)
    for index, (name, weight) in enumerate(weights.items()):
        target = torch.atleast_1d(weight)
        rows = max(1, _MAPPED * len(target) // max(1, 4 * target.numel()))
        for start in range(0, len(target), rows):
            part = target[start : start + rows]
            mapped += 4 * part.numel()
            if mapped > _MAPPED:
                content, mapped = _open(path), 4 * part.numel()
            saved = torch.atleast_1d(content["weights"][name])[start : start + rows]
            if saved.itemsize > part.itemsize:
                # A larger budget held these weights in float32.
                round_into(part, saved.to(part.device, copy=True), (seed, index, start))
            else:
                part.copy_(saved)
    return state, content.get("instant", [])


def _open(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path}: is damaged. Restore it, or delete the run to start again."
        ) from error
    check_content(path, state, VERSION)
    return state
