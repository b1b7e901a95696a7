"""Save and load checkpoints. A checkpoint is one file, so one rename replaces it atomically.

A sharded run's weights lie in a folder of their own, which that file names.
"""

import dataclasses
import pickle
import shutil
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thalweg._io import atomic_write, check_content
from thalweg._torch import Shard, local
from thalweg.errors import InputError, StorageError
from thalweg.finetune._output._files import MARKER, SHARDS
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.optim.internal import stochastic_round_

VERSION = 2
# The file is mapped afresh after at least this many bytes, so that its pages do not pile up.
_MAPPED = 16 * 2**20
_SHARD_READS = 32


@dataclass
class TrainerState:
    """A run's progress, accumulated across resumes."""

    step: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    skipped_tensors: int = 0
    train_seconds: float = 0.0
    seconds: float = 0.0
    peak_memory_bytes: int = 0
    lr_boost: float = 1.0
    notices: list[str] = field(default_factory=list)
    # The lines of eval.jsonl.
    validations: list[dict[str, Any]] = field(default_factory=list)


def save_checkpoint(
    path: Path,
    state: TrainerState,
    weights: dict[str, Tensor] | str,
    optimizer: torch.optim.Optimizer,
    bases: list[Any],
    residuals: Sequence[Tensor] = (),
) -> None:
    """Write the trained weights, the optimizer and the progress, a tensor at a time.

    ``weights`` may be what :func:`save_shards` returned. ``bases`` has each process's state of
    ``--instant``, or is empty.
    """
    content = {
        "version": VERSION,
        "progress": dataclasses.asdict(state),
        "weights": weights,
        "optimizer": optimizer.state_dict(),
        "instant": bases,
        "residuals": list(residuals),
    }
    with atomic_write(path, RuntimeError, no_wider_than=[path.with_name(MARKER)]) as file:
        torch.save(content, file)
    for earlier in path.with_name(SHARDS).glob(f"{path.stem}-*"):
        if earlier.name != weights:
            shutil.rmtree(earlier, ignore_errors=True)


def save_shards(path: Path, weights: dict[str, Tensor], dist: DistContext) -> str:
    """On every process: write sharded weights into a new folder, and return its name."""
    import torch.distributed.checkpoint as dcp

    name = dist.run_on_main(lambda: f"{path.stem}-{uuid.uuid4().hex}")
    folder = path.with_name(SHARDS) / name
    # As safetensors, since the default format is a pickle, which could run code on loading.
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        dcp.save(weights, storage_writer=writer)
    except dcp.CheckpointException as error:
        reason = next(iter(error.failures.values()))[0]
        raise StorageError(f"{folder}: cannot be written ({reason}).") from None
    return name


def load_checkpoint(
    path: Path,
    weights: dict[str, Tensor],
    optimizer: torch.optim.Optimizer,
    seed: int,
    residuals: Sequence[Tensor] = (),
) -> tuple[TrainerState, list[Any]]:
    """Load the weights and optimizer state; return the progress and INSTANT's bases."""
    content = _open(path)
    if isinstance(content["weights"], str):
        _load_shards(path.with_name(SHARDS) / Path(content["weights"]).name, weights)
    else:
        _load_whole(path, weights, seed)
    optimizer.load_state_dict(content["optimizer"])
    # Under another budget, either the checkpoint or this run may have none.
    stored = content.get("residuals") or [0] * len(residuals)
    for residual, saved in zip(residuals, stored, strict=False):
        residual[:] = saved
    state = TrainerState(**content["progress"])
    # Version 1 left this count to the optimizer.
    state.skipped_tensors = state.skipped_tensors or getattr(optimizer, "skipped_tensors", 0)
    return state, content.get("instant", [])


def _load_whole(path: Path, weights: dict[str, Tensor], seed: int) -> None:
    stored, mapped = _open(path)["weights"], 0
    shapes = {name: tensor.shape for name, tensor in stored.items()}
    if shapes != {name: tensor.shape for name, tensor in weights.items()}:
        raise InputError(f"{path}: holds the weights of another model.")
    most = max(_MAPPED, sum(weight.numel() for weight in weights.values()) // 16)
    for index, (name, weight) in enumerate(weights.items()):
        target, first = torch.atleast_1d(local(weight)), Shard.of(name, weight).start
        rows = max(1, _MAPPED * len(target) // max(1, 4 * target.numel()))
        for start in range(0, len(target), rows):
            part = target[start : start + rows]
            mapped += 4 * part.numel()
            if mapped > most:
                stored, mapped = _open(path)["weights"], 4 * part.numel()
            saved = torch.atleast_1d(stored[name])[first + start :][: len(part)]
            if saved.itemsize > part.itemsize:
                # A larger budget held these weights in float32.
                stochastic_round_(
                    part, saved.to(part.device, copy=True), (seed, index, first + start)
                )
            else:
                part.copy_(saved)


def _load_shards(folder: Path, weights: dict[str, Tensor]) -> None:
    """Read what this process holds, whether that is whole tensors or other shards."""
    import torch.distributed.checkpoint as dcp

    # The files stay mapped throughout a call, so each call reads only a part of them.
    names = list(weights)
    size = -(-len(names) // _SHARD_READS)
    try:
        for start in range(0, len(names), size):
            some = {name: weights[name] for name in names[start : start + size]}
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                dcp.load(
                    some, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True
                )
    except dcp.CheckpointException as error:
        raise _damaged(folder) from error


def read_state(path: Path) -> TrainerState:
    """Return how far the run had come when a checkpoint was written."""
    return TrainerState(**_open(path)["progress"])


def _open(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise _damaged(path) from error
    check_content(path, state, VERSION)
    return state


def _damaged(path: Path) -> InputError:
    return InputError(f"{path}: is damaged. Restore it, or delete the run to start again.")
