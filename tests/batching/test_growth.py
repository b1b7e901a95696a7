import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thalweg.batching import Plan, ScalingLaw, growing_batch, late_switch

EASY = ScalingLaw(floor=0.0, signal=1.0, s=1.0, noise=0.5, gamma=0.5, tau=10.0)
BUDGET = {"total_samples": 32_000, "min_batch_size": 4, "max_batch_size": 2048}


def test_an_easy_task_follows_the_root_of_the_kernel_and_beats_switches_and_other_powers():
    plan = growing_batch(EASY, **BUDGET)
    root = (1 + (np.arange(len(plan))[::-1] + 0.5) / 10) ** -0.75
    assert plan.batch_sizes == pytest.approx(32_000 * root / root.sum(), abs=1, rel=0.03)
    others = [Plan(np.ceil(32_000 * root**p / (root**p).sum())) for p in (0.5, 1.5)]
    others.append(late_switch(EASY, total_samples=32_000, batch_sizes=[4, 32, 256]))
    assert EASY.predict(plan) < min(map(EASY.predict, others))


def test_a_hard_task_stays_small_until_late():
    sizes = growing_batch(dataclasses.replace(EASY, s=0.1), **BUDGET).batch_sizes
    assert sizes[sizes == 4].sum() > 16_000 and sizes[-1] > 16


@settings(max_examples=15)
@given(
    st.integers(500, 9000), st.integers(1, 8), st.integers(1, 4), st.integers(2, 30), st.booleans()
)
def test_the_budgets_and_the_grid_hold_exactly(total, unit, low, factor, tight):
    low, high = unit * low, unit * low * factor
    most = -(-total // high) + 3 if tight else None
    bounds = {"min_batch_size": low, "max_batch_size": high, "max_steps": most}
    sizes = growing_batch(EASY, total_samples=total, multiple_of=unit, **bounds).batch_sizes
    assert sizes.sum() == total and len(sizes) <= (most or total) and (np.diff(sizes) >= 0).all()
    assert low <= sizes[0] and sizes[-1] < high + unit and not (sizes[:-1] % unit).any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"multiple_of": 3}, "multiples"),
        ({"max_steps": 2}, "max_steps"),
        ({"total_samples": 3}, "Widen"),
    ],
)
def test_what_cannot_be_met_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        growing_batch(EASY, **BUDGET | options)
