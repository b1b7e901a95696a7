"""Keep the process's memory within its estimate on a CPU, with few page faults.

glibc cannot put an aligned block into the hole that an equal one left, and autograd's small records
keep neighbouring holes from merging. Left alone, a step makes the heap three times its tensors.
It also hands each step's freed memory back, only to fault it in again during the next.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from typing import Any

from torch import nn

from thalweg._torch import find_layers
from thalweg.finetune._planner._hardware import resident_memory

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# This is the highest mmap threshold that glibc chooses by itself, and its trim threshold is then
# twice as much.
_LARGEST_BLOCK = 32 * 2**20
# If the tensors themselves are over the ceiling, trimming more often than this would not help.
_LEAST_GROWTH = 16 * 2**20


class Heap:
    """Hands free pages back when the process has outgrown ``ceiling`` bytes, and only then."""

    def __init__(self, ceiling: int, *, on_cpu: bool) -> None:
        self.ceiling, self._floor = ceiling, 0
        self._libc = ctypes.CDLL(None) if on_cpu and platform.libc_ver()[0] == "glibc" else None

    def trim(self) -> None:
        """Hand the free pages back now."""
        if self._libc is not None:
            self._libc.malloc_trim(0)
            self._floor = resident_memory()

    def check(self, *_: Any) -> None:
        """Trim if that is due."""
        if self._libc is not None:
            now = resident_memory()
            self._floor = min(self._floor, now)
            if now > max(self.ceiling, self._floor + _LEAST_GROWTH):
                self.trim()

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Check throughout the model's forward and backward passes."""
        if self._libc is None:
            yield
            return
        with contextlib.ExitStack() as stack:
            # The hooks are on submodules, since gradient checkpointing skips the layer's own hooks.
            for layer in find_layers(model) or []:
                for part in layer.children():
                    stack.enter_context(part.register_forward_pre_hook(self.check))
                for weight in (p for p in layer.parameters() if p.ndim > 1 and p.requires_grad):
                    stack.enter_context(weight.register_post_accumulate_grad_hook(self.check))
            self._libc.mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
            self._libc.mallopt(_TRIM_THRESHOLD, -1)
            stack.callback(self._libc.mallopt, _TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)
            stack.callback(self.trim)
            yield
