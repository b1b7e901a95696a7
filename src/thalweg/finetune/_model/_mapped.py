"""Load a model's weights into a memory-mapped file, of which only a part stays in RAM.

The weights are a shared mapping of that file, so every kernel and optimizer works on them as on
any others. Dropping a page from the process is safe at any moment: the system keeps it in its cache
while it has room, and otherwise writes it back. The file has no name, so a kill leaves nothing.
"""

import contextlib
import copy
import mmap
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from thalweg._io import storage_errors
from thalweg._torch import float32_patterns
from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._model._load import ModelInfo, auto_class, loading, ready_to_train
from thalweg.finetune._model._names import CheckpointNames
from thalweg.finetune._model._source import PIECE, StoredTensor, download_weights, stored_tensors
from thalweg.finetune._notices import Notices
from thalweg.finetune._planner._hardware import resident_memory

# Pages are dropped once the process has grown by _GROWTH. FILE_WINDOW also allows for the pages
# that it can touch between two checks.
_GROWTH, FILE_WINDOW = 64 * 2**20, 192 * 2**20
_SECONDS = 0.004


def load_into_file(
    config: FinetuneConfig,
    info: ModelInfo,
    notify: Notices,
    held: contextlib.ExitStack,
    *,
    towers: bool = False,
) -> Any:
    """Return what ``load_model`` would, with the weights in a file in the run's folder.

    Raises:
        InputError: If the checkpoint cannot be put into the model a tensor at a time.
        StorageError: If the disk has no room for the file.
    """
    with loading(config.model, "the weights"):
        download_weights(info.origins.base)
        stored = {tensor.name: tensor for tensor in stored_tensors(info.origins.base)}
    # Where the configuration names no type, transformers takes the first weight's.
    first = next(tensor.dtype for tensor in stored.values() if tensor.dtype.is_floating_point)
    dtype = getattr(torch, info.dtype) if info.dtype else first
    model = meta_model(config, info, dtype, notify, towers=towers)
    _map_weights(model, Path(config.out or tempfile.gettempdir()), held)
    names = CheckpointNames(model, list(stored))
    if missing := names.unplaced():
        raise InputError(
            f"{config.model}: the checkpoint lacks {len(missing)} of the model's weights, such as "
            f"{missing[0]}, or they cannot be found one at a time. {type(model).__name__} cannot "
            "be streamed or sharded from it."
        )
    with loading(config.model, "the weights one at a time"), torch.no_grad():
        names.load(lambda name, target: _read(stored[name], target))
    return model


def meta_model(
    config: FinetuneConfig, info: ModelInfo, dtype: torch.dtype, notify: Notices, *, towers: bool
) -> Any:
    """Return the model with real buffers, and with its weights on the ``meta`` device."""

    def hollow(_: nn.Module, name: str, weight: nn.Parameter) -> Any:
        # A weight that is already on meta is being tied to another, and must stay the same object.
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(hollow):
        model = auto_class(info.config).from_config(
            copy.deepcopy(info.config), dtype=dtype, trust_remote_code=config.trust_remote_code
        )
    wide = float32_patterns(model, dtype)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point() and any(re.search(p.replace("*", ".*"), name) for p in wide):
            tensor.data = tensor.data.float()
    with contextlib.suppress(OSError):
        found = GenerationConfig.from_pretrained(config.model, revision=config.revision)
        model.generation_config = found
    return ready_to_train(model, notify, towers=towers)


def _map_weights(model: Any, folder: Path, held: contextlib.ExitStack) -> None:
    """Give each weight its own pages of a new file, and watch those until ``held`` ends."""
    weights = list(model.parameters())
    sizes = [-(-weight.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE for weight in weights]
    with storage_errors(folder), tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(sum(sizes))
        if hasattr(os, "posix_fallocate"):
            # Without this, a disk that fills up later would kill the process with no message.
            os.posix_fallocate(file.fileno(), 0, sum(sizes))
        mapping = mmap.mmap(file.fileno(), sum(sizes))
    offset = 0
    for weight, size in zip(weights, sizes, strict=True):
        values = torch.empty_like(weight, device="cpu")
        if size:
            flat = torch.frombuffer(
                mapping, dtype=weight.dtype, count=weight.numel(), offset=offset
            )
            values = flat.view(weight.shape)
        torch.utils.swap_tensors(weight, nn.Parameter(values, weight.requires_grad))
        offset += size
    # Windows has no such call, and trims a process by itself.
    if hasattr(mapping, "madvise"):
        held.enter_context(_dropping_pages(mapping))


@contextlib.contextmanager
def _dropping_pages(mapping: mmap.mmap) -> Iterator[None]:
    """Drop pages from a thread, so that loading, saving and exporting need not handle it."""
    stop = threading.Event()

    def watch() -> None:
        floor = resident_memory()
        while not stop.wait(_SECONDS):
            now = resident_memory()
            if now > floor + _GROWTH:
                mapping.madvise(mmap.MADV_DONTNEED)
                floor = resident_memory()
            floor = min(floor, now)

    thread = threading.Thread(target=watch, name="thalweg-pages", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _read(stored: StoredTensor, target: Tensor | None) -> Tensor:
    """Read a tensor into ``target``, or into a new one."""
    target = torch.empty(stored.shape, dtype=stored.dtype) if target is None else target
    if tuple(target.shape) != stored.shape:
        raise ValueError(f"{stored.name} has the shape {stored.shape}, not {tuple(target.shape)}")
    for part, piece in zip(target.view(-1).split(PIECE), stored.pieces(), strict=False):
        part.copy_(piece)
    return target
