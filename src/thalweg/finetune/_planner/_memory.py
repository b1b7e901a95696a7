"""Forecasting a run's memory from the model's shapes, and measuring it."""

import contextlib
import functools
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from thalweg._torch._layers import find_layers
from thalweg.finetune._config import SIGN_OPTIMIZERS, FinetuneConfig
from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._model._lora import count_adapter_weights

# What a step may take on top of the weights and the optimizer's state.
_TARGET, _LEAST_BUDGET = 0.15, 32 * 2**20
# A layer saves about 1.25 values for each input and output of its matrices, and its backward
# pass needs about half as much again.
_SAVED, _WORKING = 1.25, 0.5
_HEAD_TILE = 1024
# On a CPU, the code of the kernels and their caches.
_RUNTIME = 32 * 2**20
# Python, torch, transformers and a tokenizer. A constant, so that a forecast can be repeated.
_LIBRARIES = 400 * 2**20
_process = functools.cache(psutil.Process)


@dataclass(frozen=True)
class Footprint:
    """A model's sizes in bytes, under one optimizer.

    ``calibrated`` has the widths of the tensors whose Gram matrices ``--instant`` sums.
    """

    weights: int
    state: int
    checkpoint: int
    transient: int
    layers: int
    layer_input: int
    layer_saved: int
    head: int
    loading: int
    on_cpu: bool
    calibrated: tuple[int, ...] = ()

    @classmethod
    def of(cls, info: ModelInfo, settings: FinetuneConfig, device: torch.device) -> "Footprint":
        """Work the sizes out from the model's skeleton."""
        model, on_cpu = info.skeleton, device.type == "cpu"
        stored = getattr(torch, info.dtype or "float32").itemsize
        computed = 4 if on_cpu else stored
        layers = list(find_layers(model) or [model])
        count = sum(p.numel() for p in model.parameters())
        matrices = [[p for p in layer.parameters() if p.ndim > 1] for layer in layers]
        widths = [sum(p.shape[-1] + p.shape[-2] for p in layer) for layer in matrices]
        largest = max((p.numel() for layer in matrices for p in layer), default=0)
        table = model.get_input_embeddings().weight
        # Sign steps keep a gradient or a block of them; Adam keeps all, and two moments of each.
        if settings.optimizer in SIGN_OPTIMIZERS:
            block = max(sum(p.numel() for p in layer.parameters()) for layer in layers)
            state, saved = 0, count * stored
            transient = (
                3 * largest * computed + (settings.optimizer == "absignsgd") * block * stored
            )
        elif settings.optimizer == "adamw":
            state, saved = count * (stored + 8), count * (stored + 8)
            transient = 2 * table.numel() * 4
        else:
            adapters = count_adapter_weights(model, settings.lora_rank)
            state, saved, transient = 16 * adapters, 12 * adapters, largest * computed
        source = getattr(info.config, "dtype", None)
        converted = isinstance(source, torch.dtype) and source.itemsize != stored
        return cls(
            weights=count * stored,
            state=state,
            checkpoint=saved,
            transient=transient,
            layers=len(layers),
            layer_input=table.shape[1] * computed,
            layer_saved=int(_SAVED * max(widths) * computed),
            head=2 * _HEAD_TILE * 4 + 3 * table.shape[1] * 4,
            loading=count * source.itemsize if converted and on_cpu else 0,  # type: ignore[union-attr]
            on_cpu=on_cpu,
            calibrated=tuple(n for layer in matrices for p in layer for n in p.shape[-2:])
            * settings.instant,
        )

    @property
    def budget(self) -> float:
        """The memory target for a step's activations and gradients."""
        return max(_TARGET * (self.weights + self.state), _LEAST_BUDGET, 2 * self.transient)

    @property
    def heap_slack(self) -> int:
        """How far the heap may grow before it is trimmed, which costs the step page faults."""
        return int(1.5 * self.budget)

    def step(self, tokens: int, keep_layers: int = 1) -> int:
        """Return what a pass over ``tokens`` takes on top of the weights and the state."""
        working = max(_WORKING * self.layer_saved, self.head)
        each = self.layers * self.layer_input + keep_layers * self.layer_saved + working
        return int(tokens * each) + self.transient

    def rows_that_fit(self, length: int) -> int:
        """Return how many rows of this length fit the target; at least 1."""
        return max(1, int((self.budget - self.transient) // (self.step(length) - self.transient)))

    def layers_to_keep(self, tokens: int) -> int:
        """Return how many layers can go without recomputation within the target."""
        spare = self.budget - self.step(tokens)
        return min(self.layers, 1 + max(0, int(spare // max(1, tokens * self.layer_saved))))

    def forecast(self, rows: int, length: int) -> int:
        """Return the peak: on a CPU the whole process's, elsewhere the device's tensors."""
        step = self.step(rows * length, self.layers_to_keep(rows * length))
        step += sum(4 * min(length, width) ** 2 for width in self.calibrated)
        if not self.on_cpu:
            return self.weights + self.state + step
        training = self.state + step + self.heap_slack + _RUNTIME
        return _LIBRARIES + self.weights + max(training, self.loading)


def resident_memory() -> int:
    """Return this process's resident memory now."""
    return _process(os.getpid()).memory_info().rss


def peak_memory(device: torch.device) -> int:
    """Return the peak so far: of this process on a CPU, and of the tensors on another device."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        read = getattr(module, "max_memory_allocated", None) or module.driver_allocated_memory
        return read()
    # Not getrusage where this exists: there, a process starts with the peak of its parent.
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def usable_memory(device: torch.device) -> int | None:
    """Return the largest forecast that fits, where that is known."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type != "cpu":
        return None
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    limits = [processes * _LIBRARIES + free]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits) // processes


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error is an allocator's refusal. Only CUDA's has a type of its own."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    kinds = (torch.OutOfMemoryError, MemoryError)
    return isinstance(error, kinds) or any(word in str(error) for word in words)
