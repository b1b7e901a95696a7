"""The emulated device refuses and counts what a real one would."""

import pytest
import torch

from tests import emulated
from tests.emulated import device


def refusals_and_counts():
    x = torch.arange(6.0).to("emu")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(6)
    with pytest.raises(RuntimeError, match="generator"):
        x.normal_(generator=torch.Generator())
    before = torch.get_rng_state()
    assert not torch.equal(torch.rand_like(x), torch.rand_like(x))
    assert torch.equal(before, torch.get_rng_state())
    with device.watch() as seen:
        live, doubled = device.memory.live, x * 2
        assert device.memory.peak - live == 24 and not seen.waits
        large = doubled[doubled > 5]
        large.sum().item()
    return large, sorted(name for name, _ in seen.waits)


def test_it_computes_refuses_and_counts():
    large, waits = emulated.call(refusals_and_counts)
    assert (large.tolist(), waits) == ([6, 8, 10], ["_local_scalar_dense", "index", "nonzero"])


def test_apples_limits_and_errors_come_back():
    with pytest.raises(TypeError, match="no float64"):
        emulated.call(torch.ones, 2, dtype=torch.float64, device="emu", apple=True)
