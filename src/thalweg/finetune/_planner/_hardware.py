"""Detect the machine's hardware, and measure memory use."""

import contextlib
import functools
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from thalweg._torch import cpu_has_bf16_products
from thalweg.finetune._config import FinetuneConfig

# The memory of Python, torch, transformers and a tokenizer. It is a constant, so that estimates are
# reproducible.
LIBRARIES = 440 * 2**20
_SHARE_OF_DEVICE, _SHARE_OF_RAM = 0.9, 0.5
_process = functools.cache(psutil.Process)


@dataclass(frozen=True)
class Hardware:
    """The resources of one process. Memory is in bytes: the accelerator's, or on a CPU RAM.

    Attributes:
        on_cpu: Whether the device is the CPU.
        bf16_products: Whether the CPU has bf16 matrix instructions.
        process: What the process takes before any weights load.
        usable: The largest peak that fits at all; None if that is not known.
        automatic: The budget of ``--memory auto``; None if that is not known.
        uncounted: What the caller had loaded beyond ``process``, which the estimate leaves out.
        host: For an accelerator, the CPU memory that offloaded weights may take.
        plain_attention: The dtypes with no fused attention kernel, for which attention materialises
            the full matrix of scores.
    """

    on_cpu: bool
    bf16_products: bool
    process: int
    usable: int | None
    automatic: int | None
    uncounted: int = 0
    host: int = 0
    plain_attention: tuple[torch.dtype, ...] = ()

    @classmethod
    def detect(cls, device: torch.device, config: FinetuneConfig) -> "Hardware":
        """Inspect this machine. A device that it lacks is assumed to be a recent model."""
        if device.type == "cpu":
            usable, available = _host_memory()
            # A stated budget is for the whole process, with all that the caller has loaded.
            process = max(LIBRARIES, resident_memory() if config.memory_bytes else 0)
            automatic, uncounted = int(_SHARE_OF_RAM * available), resident_memory() - process
            return cls(True, cpu_has_bf16_products(), process, usable, automatic, max(0, uncounted))
        free, plain = _device_memory(device), _plain_attention(device)
        # A GPU that exists only in a dry run is assumed to have the budget's size.
        free = free if is_present(device) else config.memory_bytes
        aim = None if free is None else int(_SHARE_OF_DEVICE * free)
        host = int(_SHARE_OF_RAM * _host_memory()[1])
        return cls(False, False, LIBRARIES, free, aim, host=host, plain_attention=plain)


def is_present(device: torch.device) -> bool:
    """Whether this machine has an accelerator of that kind."""
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return found is not None and found.type == device.type


def _device_memory(device: torch.device) -> int | None:
    """Return the device memory available to this process's tensors, if the device reports it."""
    if device.type == "mps" and is_present(device):
        return torch.mps.recommended_max_memory()
    if device.type == "cuda" and is_present(device):
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return None


def _plain_attention(device: torch.device) -> tuple[torch.dtype, ...]:
    if device.type != "cuda":
        return (torch.float32, torch.bfloat16, torch.float16)
    # Flash attention takes no float32, and before Ampere no fused kernel takes bf16.
    old = is_present(device) and torch.cuda.get_device_capability(device) < (8, 0)
    return (torch.float32, torch.bfloat16) if old else (torch.float32,)


def _host_memory() -> tuple[int, int]:
    """Return this process's share of the available RAM, with swap and without."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    available = processes * LIBRARIES + psutil.virtual_memory().available
    sizes = [available + psutil.swap_memory().free, available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup", name).read_text())
            sizes = [min(size, limit) for size in sizes]
    return sizes[0] // processes, sizes[1] // processes


def resident_memory() -> int:
    """Return this process's resident memory now."""
    return _process(os.getpid()).memory_info().rss


def peak_memory(device: torch.device) -> int:
    """Return the peak so far: of this process on a CPU, and of the tensors on another device."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        read = getattr(module, "max_memory_allocated", None) or module.driver_allocated_memory
        return read()
    # /proc is preferred to getrusage, which on Linux includes the parent process's peak.
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means out of memory. Only CUDA's has its own exception type."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    kinds = (torch.OutOfMemoryError, MemoryError)
    return isinstance(error, kinds) or any(word in str(error) for word in words)
