import dataclasses
import itertools
import math
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.batching.reference import law_loss
from thalweg.batching import Curve, Plan, ScalingLaw, late_switch, seesaw
from thalweg.batching._shapes import Shape

pytestmark = pytest.mark.filterwarnings("error")

TRUE = ScalingLaw(1.5, 3.0, 0.4, 2.0, 0.55, tau=20.0, coupling=4.0, rho=0.75, t0=5.0)
COSINE = [Shape("cosine", 0.05, 0.2, 0.0)(step / 6000) for step in range(6000)]
PLANS = [
    Plan([8] * 6000, COSINE),
    Plan([4] * 5000 + [64] * 300),
    Plan([4, 32] * 2000, [1.0] * 3000 + [0.0] * 10 + [0.3] * 990),
    seesaw(COSINE, batch_size=64, total_samples=64 * 6000),
]
laws = st.builds(
    ScalingLaw,
    floor=st.just(1.0),
    signal=st.floats(0, 3),
    s=st.floats(0.1, 1.2),
    noise=st.floats(0.1, 10),
    gamma=st.floats(0.1, 0.9),
    tau=st.sampled_from([1.0, 30.0, 1000.0]),
    coupling=st.sampled_from([0.0, 5.0]),
    rho=st.floats(0.5, 1.5),
    t0=st.sampled_from([0.0, 10.0]),
)


def pilot(plan, points=40, noise=0.0):
    steps = np.linspace(1, len(plan), points).round()
    errors = noise * np.random.default_rng(0).standard_normal(points)
    return Curve(steps, TRUE.predict(plan, steps) + errors, plan)


PILOTS = [Plan([4] * 2000), Plan([32] * 250), Plan([4] * 1000 + [32] * 125)]


@given(law=laws, which=st.integers(0, len(PLANS) - 1), share=st.floats(0.02, 1))
def test_bins_are_within_half_a_percent_of_the_plain_sum(law, which, share):
    plan = PLANS[which]
    steps = [len(plan), round(share * len(plan))]
    wanted = np.array([law_loss(law, plan, step) for step in steps])
    assert law.predict(plan, steps) - 1 == pytest.approx(wanted - 1, rel=0.005)
    assert law.predict(plan) == pytest.approx(law.predict(plan, steps)[0], rel=0.005)


def test_a_fit_recovers_a_law_and_predicts_a_longer_run():
    law, longer = ScalingLaw.fit(map(pilot, PILOTS)), Plan([4] * 6000 + [32] * 250)
    assert (law.batch_range, law.joint, law.hard) == ((4, 32), False, True)
    assert (law.s, law.beta) == pytest.approx((0.4, 1 / 0.45), rel=0.1)
    assert law.predict(longer) == pytest.approx(TRUE.predict(longer), abs=0.003)


def test_long_noisy_logs_are_averaged_and_warm_up_is_left_out():
    warm = Plan([4] * 2000, np.minimum(np.arange(2000) / 400, 1))
    curves = [pilot(plan, len(plan), 0.02) for plan in PILOTS[1:]]
    steps = np.arange(2, 2001)
    curves.append(Curve(steps, TRUE.predict(warm, steps) + 9 * (steps < 400), warm))
    found = ScalingLaw.fit(curves)
    for plan in (warm, *PILOTS):
        assert found.predict(plan) == pytest.approx(TRUE.predict(plan), abs=0.01)


def test_what_the_pilots_did_not_cover_is_warned_of_or_refused():
    with pytest.warns(UserWarning, match="No pilot switches"):
        # The lone short steps, and what follows the last loss, are no second batch size.
        odd = Plan([2] + [4] * 500 + [1] + [4] * 498 + [32] * 9)
        single = ScalingLaw.fit([Curve(range(1, 1001), TRUE.predict(odd, range(1, 1001)), odd)])
    with pytest.raises(ValueError, match="All pilots had a batch of 4"):
        late_switch(single, total_samples=1000, batch_sizes=[4, 32])
    law = dataclasses.replace(TRUE, batch_range=(4, 32), joint=False)
    with pytest.warns(UserWarning, match="64 is outside the pilots' range of 4 to 32"):
        law.predict(PLANS[1])
    with pytest.warns(UserWarning, match="learning rate and the batch size together"):
        law.predict(seesaw(COSINE, batch_size=8, total_samples=48_000))
    assert law.predict(PLANS[0]) > law.floor


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ScalingLaw.fit([pilot(PILOTS[0], 12)]), "needs 12 losses.*has 11"),
        (lambda: ScalingLaw.fit([]), "one or more"),
        (lambda: ScalingLaw.fit([Curve([9], [-1], PILOTS[0])]), "above 0"),
        (lambda: ScalingLaw.fit([Curve([9], [1], PLANS[0])]), "after its warm-up"),
        (lambda: ScalingLaw.fit([pilot(PILOTS[0])], skip=5), "below 1"),
        (lambda: TRUE.predict(PILOTS[1], [251]), "beyond the plan's 250"),
        (lambda: dataclasses.replace(TRUE, gamma=1.0), "gamma"),
        (lambda: dataclasses.replace(TRUE, s=math.nan), "s must"),
        (lambda: late_switch(TRUE, total_samples=99, batch_sizes=[]), "one or more"),
        (lambda: late_switch(TRUE, total_samples=99, batch_sizes=[8], max_steps=9), "at least 13"),
        (lambda: late_switch(TRUE, total_samples=9, batch_sizes=[8], lr_shape=math.log), "least 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@settings(max_examples=40)
@given(law=laws, data=st.data(), total=st.integers(1, 50_000))
def test_both_budgets_hold_exactly_and_sizes_rise(law, data, total):
    sizes = data.draw(st.lists(st.sampled_from([3, 4, 6, 8, 32, 100]), min_size=1, max_size=4))
    most = -(-total // max(sizes)) + data.draw(st.sampled_from([0, 1, 7, 300, 10**6]))
    plan = late_switch(law, total_samples=total, batch_sizes=sizes, max_steps=most)
    steps, unit = plan.batch_sizes.copy(), math.gcd(*sizes)
    steps[-1] -= total % unit
    assert plan.total_samples == total and len(plan) <= most
    assert set(steps[1:]) <= set(sizes) and steps[0] % unit == 0 and (np.diff(steps) >= 0).all()


@pytest.mark.parametrize("most", [None, 700])
@pytest.mark.parametrize("shape", [None, Shape("linear", 0.05, 0.2, 0.5)], ids=str)
def test_no_plan_of_three_sizes_on_a_grid_is_better(most, shape):
    def loss(sizes):
        middles = (np.cumsum(sizes) - np.divide(sizes, 2)) / 6400
        plan = Plan(sizes, shape and list(map(shape, middles)))
        return law_loss(TRUE, plan, len(plan)) if len(plan) <= (most or math.inf) else math.inf

    cuts = itertools.combinations_with_replacement(range(0, 6401, 320), 2)
    best = min(
        loss([4] * (a // 4) + [16] * ((b - a) // 16) + [64] * ((6400 - b) // 64)) for a, b in cuts
    )
    with warnings.catch_warnings(action="ignore"):
        options = {"batch_sizes": [64, 4, 16], "max_steps": most, "lr_shape": shape}
        plan = late_switch(TRUE, total_samples=6400, **options)
    assert law_loss(TRUE, plan, len(plan)) == pytest.approx(loss(plan.batch_sizes))
    assert loss(plan.batch_sizes) - 1.5 <= 1.002 * (best - 1.5)
