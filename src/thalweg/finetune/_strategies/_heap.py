"""Keeping the process's memory close to its tensors' on a CPU.

glibc cannot put an aligned block into the hole that an equal one left, and autograd's small records
keep neighbouring holes from merging. Left alone, a step makes the heap three times its tensors.
"""

import ctypes
import platform
from typing import Any

from torch import nn

from thalweg._torch._layers import find_layers
from thalweg.finetune._planner._memory import resident_memory


def trim_heap_in_passes(model: nn.Module, slack: float) -> None:
    """Hook the layers to hand free pages back whenever the process has grown by ``slack`` bytes."""
    if platform.libc_ver()[0] != "glibc" or not next(model.parameters()).is_cpu:
        return
    trim, floor = ctypes.CDLL(None).malloc_trim, resident_memory()

    def check(*_: Any) -> None:
        nonlocal floor
        if resident_memory() > floor + slack:
            trim(0)
            floor = resident_memory()

    # On the layers' parts, since recomputation does not run the hooks of the layer itself.
    for layer in find_layers(model) or []:
        for part in layer.children():
            part.register_forward_pre_hook(check)
