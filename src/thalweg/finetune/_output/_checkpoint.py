"""A run's state in one file, so that a single rename replaces all of it."""

import dataclasses
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from thalweg._io import check_content, replacing
from thalweg.errors import InputError
from thalweg.finetune._strategies._resident import Learner

VERSION = 1
# The file is mapped afresh after this many bytes, so that its pages do not pile up in memory.
_MAPPED = 64 * 2**20


@dataclass
class Progress:
    """How far a run has come, over all of its starts."""

    step: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    train_seconds: float = 0.0
    seconds: float = 0.0
    peak_memory_bytes: int = 0
    notices: list[str] = field(default_factory=list)


def save_checkpoint(path: Path, learner: Learner, progress: Progress, bases: list[Any]) -> None:
    """Write the trained weights, the optimizer and the progress, a tensor at a time.

    ``bases`` has each process's state of ``--instant``, or is empty.
    """
    state = {
        "version": VERSION,
        "progress": dataclasses.asdict(progress),
        "weights": learner.weights,
        "optimizer": learner.optimizer.state_dict(),
        "instant": bases,
    }
    with replacing(path, RuntimeError) as file:
        torch.save(state, file)


def load_checkpoint(path: Path, learner: Learner, rank: int) -> Progress:
    """Put a checkpoint into the learner, and return its progress."""
    state = _open(path)
    shapes = {name: tensor.shape for name, tensor in state["weights"].items()}
    if shapes != {name: tensor.shape for name, tensor in learner.weights.items()}:
        raise InputError(f"{path}: holds the weights of another model.")
    learner.optimizer.load_state_dict(state["optimizer"])
    if learner.instant is not None:
        learner.instant.load_state_dict(state["instant"][rank])
    mapped = 0
    for name, weight in learner.weights.items():
        target = torch.atleast_1d(weight)
        rows = max(1, _MAPPED * len(target) // max(1, target.nbytes))
        for start in range(0, len(target), rows):
            part = target[start : start + rows]
            mapped += part.nbytes
            if mapped > _MAPPED:
                state, mapped = _open(path), part.nbytes
            part.copy_(torch.atleast_1d(state["weights"][name])[start : start + rows])
    return Progress(**state["progress"])


def _open(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path}: is damaged. Restore it, or delete the run to start again."
        ) from error
    check_content(path, state, VERSION)
    return state
