import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from thalweg.optim import ABSignSGD, LayerwiseSignSGD
from thalweg.optim._rounding import stochastic_round_

HALVES = [torch.bfloat16, torch.float16]


def rounded(exact, dtype, key=(0,)):
    stochastic_round_(target := torch.empty_like(exact, dtype=dtype), exact.clone(), key)
    return target


@given(st.floats(-6e4, 6e4, width=32, allow_subnormal=False), st.sampled_from(HALVES))
def test_a_value_goes_to_a_neighbour_and_is_right_on_average(value, dtype):
    outcomes = rounded(torch.full((40_000,), value), dtype).double()
    low, high = outcomes.min(), outcomes.max()
    assert low == high or torch.nextafter(low.to(dtype), high.to(dtype)) == high
    nearest = torch.tensor(abs(value), dtype=dtype)
    spacing = float(torch.nextafter(nearest, nearest + torch.inf).double() - nearest.double())
    assert abs(outcomes.mean() - value) <= 0.015 * spacing


@pytest.mark.parametrize("dtype", HALVES)
def test_every_value_of_the_type_stays_as_it_is(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[~values.isnan()]
    assert torch.equal(rounded(values.float(), dtype), values)


def test_one_element_is_rounded_independently_from_step_to_step():
    exact = torch.tensor([1 + 2**-9])
    ups = torch.tensor([float(rounded(exact, torch.bfloat16, (0, i))) > 1 for i in range(4000)])
    assert ups.float().mean() == pytest.approx(1 / 4, abs=0.025)
    assert (ups[1:] & ups[:-1]).float().mean() == pytest.approx(1 / 16, abs=0.015)


@pytest.mark.parametrize("kind", [ABSignSGD, LayerwiseSignSGD])
@pytest.mark.parametrize("dtype", HALVES)
def test_steps_and_decay_far_below_the_spacing_add_up(kind, dtype):
    model = nn.Linear(300, 300, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    optimizer = kind(model, lr=1e-5, weight_decay=1.0)
    for _ in range(50):
        model.weight.sum().backward()
        optimizer.step()
    assert 1 - model.weight.double().mean().item() == pytest.approx(1e-3, rel=0.03)
