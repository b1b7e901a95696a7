"""Seeding the random numbers inside an operator without changing the caller's random state."""

import contextlib
from typing import Any

import numpy as np
import torch


def forked_rng(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context that puts the global generators of the CPU and a device back afterwards."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def reseed(device: torch.device, *key: int) -> None:
    """Seed those generators from some whole numbers."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device.type).set_rng_state(state, device)
