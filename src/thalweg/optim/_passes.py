"""Keeping SAM's extra passes from affecting running statistics, random state and DDP."""

import contextlib
import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class RunningStatistics:
    """A snapshot of every layer's running statistics, including its batch count."""

    def __init__(self, model: nn.Module | None) -> None:
        layers = [m for m in _modules(model) if m.training and vars(m).get("track_running_stats")]
        buffers = [buffer for layer in layers for buffer in layer.buffers(recurse=False)]
        # Going through .data lets a graph that the caller has kept still run backward.
        self._buffers = [buffer.data for buffer in buffers if not nn.parameter.is_lazy(buffer)]
        self._copies = [buffer.clone() for buffer in self._buffers]

    def restore(self) -> None:
        """Put the copies back."""
        for buffer, saved in zip(self._buffers, self._copies, strict=True):
            buffer.copy_(saved)


class RandomState:
    """The state of Python's, NumPy's and torch's global generators, on the tensors' devices too."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        self._devices = {d: torch.get_device_module(d).get_rng_state(d) for d in devices}

    def restore(self) -> None:
        """Reset the generators to the saved state, so that they repeat the same numbers."""
        random.setstate(self._cpu[0])
        np.random.set_state(self._cpu[1])
        torch.set_rng_state(self._cpu[2])
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def unsynchronised(model: nn.Module | None) -> Iterator[None]:
    """Turn off DDP's gradient all-reduce, except with ``static_graph``, which needs every pass."""
    with contextlib.ExitStack() as stack:
        for wrapper in _wrappers(model):
            if not wrapper.static_graph:
                stack.enter_context(wrapper.no_sync())
        yield


def fill_for_ddp(model: nn.Module | None, parameters: list[Tensor]) -> None:
    """Give zero gradients to parameters that the last pass will not reach, but another did.

    DDP remembers that they were used, and fails if it then finds no gradient.
    """
    if parameters and any(wrapper.find_unused_parameters for wrapper in _wrappers(model)):
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)


def propagate_overflow(parameters: list[Tensor], norm: Tensor) -> None:
    """Initialise one of the next gradients to NaN if ``norm`` is not finite, and else to 0.

    A ``GradScaler`` checks only the last pass. It would settle on a scale at which the smaller
    batch, whose samples weigh more, always overflows. A NaN in a gradient also reaches all ranks.
    """
    if parameters:
        least = min(parameters, key=torch.numel)
        least.grad = torch.zeros_like(least).add_((0 * norm).to(least.device))


def _wrappers(model: nn.Module | None) -> list[DistributedDataParallel]:
    return [module for module in _modules(model) if isinstance(module, DistributedDataParallel)]


def _modules(model: nn.Module | None) -> Iterable[nn.Module]:
    return () if model is None else model.modules()
