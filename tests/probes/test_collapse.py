import functools
import io
import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.probes.two_passes import measures, sample
from tests.tiny import DEVICE
from thalweg.probes import CollapseProbe, ETFHeads

CLASSES = [3, 4]
X, Y, HEADS = sample(CLASSES)
pytestmark = pytest.mark.filterwarnings("error")


class WithoutChance(CollapseProbe):
    compute = functools.partialmethod(CollapseProbe.compute, chance=False)


def fed(features=X, labels=Y, classes=CLASSES, batch=64, **options):
    probe = WithoutChance(classes, **options)
    for part in zip(features.split(batch), labels.split(batch), strict=True):
        probe.update(*part)
    return probe


def saved(probe):
    torch.save(probe.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@settings(max_examples=30)
@given(
    st.lists(st.integers(2, 5), min_size=1, max_size=5),
    st.sampled_from([0, 0.3]),
    st.sampled_from([3, 12, 140]),
    st.integers(20, 300),
    st.integers(0, 300),
)
def test_any_order_batches_and_merge_equal_two_passes(classes, missing, width, batch, cut):
    x, y, heads = sample(classes, width=width, missing=missing, seed=cut)
    if width >= (y >= 0).all(1).sum():
        x, y, heads = sample(classes, width=width, seed=cut)
    order = y[:, 0].argsort()
    first, second = (fed(x[part], y[part], classes, batch) for part in order.tensor_split([cut]))
    before = saved(second)
    first.merge(second)
    wanted = pytest.approx(measures(x, y, heads), rel=1e-8, abs=1e-12)
    assert first.compute(heads) == wanted and fed(x, y, classes, batch).compute(heads) == wanted
    first.update(x, y)
    torch.testing.assert_close(second.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_far_from_the_origin_under_autocast_and_in_batches_of_one(dtype):
    x = (X + (30 if dtype == "bfloat16" else 1e3)).to(getattr(torch, dtype))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        for batch in (1, 300):
            found = fed(x[:90], Y[:90], batch=batch).compute(HEADS)
            assert found == pytest.approx(measures(x[:90], Y[:90], HEADS), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_scale_of_float32_features_does_not_matter(scale):
    assert fed((X * scale).float()).compute(HEADS) == pytest.approx(measures(X, Y, HEADS), rel=1e-5)


def test_one_task_a_sample_has_no_joint_measures_and_the_tasks_may_lie_far_apart():
    x, y = X.float(), Y.clone()
    x[::2] += 1e4
    y[::2, 0] = y[1::2, 1] = -100
    found = fed(x, y).compute(HEADS)
    assert found == pytest.approx(measures(x, y, HEADS), rel=1e-5) and "joint/within" not in found


def test_at_full_collapse_all_is_zero_and_the_nearest_mean_is_the_heads_choice():
    heads = ETFHeads(12, CLASSES).to(DEVICE)
    y = torch.cartesian_prod(*map(torch.arange, CLASSES)).repeat(5, 1).to(DEVICE)
    x = sum(weight[y[:, task]] for task, weight in enumerate(heads.weights)) + 2
    found = (probe := fed(x, y)).compute(heads.weights)
    assert found.pop("task0/classes_seen") == 3 and found.pop("task1/classes_seen") == 4
    assert all(0 <= value < 1e-5 for value in found.values()) and len(found) == 15
    assert torch.equal(probe.nearest_class(x), y)
    assert torch.equal(torch.stack([one.argmax(1) for one in heads(x - 2)], dim=1), y)
    # With correlated labels a task's nc1 stays above 0, and joint/within does not.
    probe.update(x[y[:, 0] == y[:, 1]], y[y[:, 0] == y[:, 1]])
    assert probe.compute()["task0/nc1"] > 0.01 and probe.compute()["joint/within"] < 1e-5


def test_unseen_classes_are_left_out_and_under_two_only_that_task_is_nan():
    y = Y.clone()
    y[:, 1].clamp_(min=2)[0] = 0
    probe = fed(x := X - X.mean(0), y)
    assert probe.compute(HEADS) == pytest.approx(measures(x, y, HEADS))
    means = torch.stack([x[y[:, 1] == k].mean(0) for k in (0, 2, 3)])
    nearest = y.new_tensor([0, 2, 3])[torch.cdist(x, means).argmin(1)]
    assert torch.equal(probe.nearest_class(x)[:, 1], nearest)
    for label in (2, -100):
        y[:, 1] = label
        found = (probe := fed(X, y)).compute(HEADS)
        missing = {key for key, value in found.items() if math.isnan(value)}
        assert missing == {f"task1/{k}" for k in ("nc1", "equinorm", "equiangular", "self_duality")}
        assert (probe.nearest_class(X)[:, 1] == label).all()


def test_features_that_are_all_equal_have_not_collapsed():
    for found in (fed(0 * X + 0.1).compute(HEADS), CollapseProbe(CLASSES).compute(HEADS)):
        assert math.isnan(found["task0/nc1"]) and math.isnan(found.get("joint/within", math.nan))


def test_with_fewer_samples_than_features_noise_is_nan_and_real_collapse_is_measured():
    generator, y = (
        torch.Generator().manual_seed(0),
        torch.arange(100)[:, None] % torch.tensor([10, 3]),
    )
    noise, means = torch.randn(110, 512, generator=generator).split(100)
    with pytest.warns(UserWarning, match="100 samples of 512 features.*sampling error"):
        found = fed(noise, y, [10, 3]).compute()
    assert all(math.isnan(value) for key, value in found.items() if "seen" not in key)
    # Noise of 0.5 about means of unit variance in each of 512 features.
    found = fed(means[y[:, 0]] + noise / 2, y[:, 0], [10]).compute()
    assert found["task0/nc1"] == pytest.approx(0.25 * 9 / 512, rel=0.25)


@pytest.mark.parametrize(("count", "width"), [(60, 200), (600, 40)])
def test_the_chance_levels_are_those_of_shuffled_labels_and_random_heads(count, width):
    x, y, heads = sample([12, 3], count, width)
    with warnings.catch_warnings(action="ignore"):
        found = fed(x, y, [12, 3]).compute(heads, chance=True)
    orders = [torch.randperm(count, generator=torch.Generator().manual_seed(n)) for n in range(9)]
    draws = [
        measures(x, y[order], sample([12, 3], count, width, seed=seed)[2])
        for seed, order in enumerate(orders, 1)
    ]
    for key in draws[0]:
        if not key.startswith("task1") and "seen" not in key:
            middle = sorted(draw[key] for draw in draws)[4]
            assert found[f"{key}_chance"] == pytest.approx(middle, rel=0.35), key


def test_keys_that_need_heads_or_several_tasks_are_absent_without():
    names = ["task0/nc1", "task0/equinorm", "task0/equiangular", "task0/classes_seen"]
    assert list(fed(X, Y[:, 0], [3]).compute()) == names
    assert [key for key in fed().compute() if "task" not in key] == ["joint/within"]


def test_past_4096_tuples_the_joint_measures_go_with_a_warning_and_memory_stays_bounded():
    x, y, heads = sample(classes := [2] * 14, count=6000, width=4, missing=0.005)
    with pytest.warns(UserWarning, match="max_tuples=4,096"):
        probe = fed(x, y, classes, 1000)
    wanted = {k: v for k, v in measures(x[:2000], y[:2000], heads).items() if "joint" in k}
    small = fed(x[:2000], y[:2000], classes)
    assert wanted.keys() <= small.compute(heads).keys()
    with pytest.warns(UserWarning, match="joint/"):
        small.merge(probe)
    assert "joint/within" not in small.compute()
    wanted = {k: v for k, v in measures(x, y, heads).items() if "joint" not in k}
    assert probe.compute(heads) == pytest.approx(wanted, abs=1e-12)
    assert len(probe.state_dict()["moments"]) <= 8 + 14 + 1
    with pytest.warns(UserWarning, match="joint/"):
        fed(max_tuples=11)


def test_saving_and_going_on_equals_never_stopping_whatever_the_grad_mode():
    with torch.inference_mode():
        first, second = fed(X[:100].float(), Y[:100]), fed(X + 5)
        second.load_state_dict(saved(first))
    for probe in (first, second):
        probe.update(X[100:200].clone().requires_grad_() * 1, Y[100:200])
        probe.update(X[:0], Y[:0])
        probe.update(X[200:].float().cpu().numpy(), Y[200:].tolist())
        assert probe.compute(HEADS) == pytest.approx(measures(X, Y, HEADS), rel=1e-5)
        assert not probe.state_dict()["moments"][0]["second"].requires_grad
    first.reset()
    assert first.state_dict() == CollapseProbe(CLASSES).state_dict()


def test_bad_input_is_refused_before_anything_changes():
    probe, holed = fed(), X.clone()
    before, holed[7, 3] = saved(probe), math.nan
    for words, call in {
        "finite.*row 7": lambda: probe.update(holed, Y),
        "finite": lambda: probe.nearest_class(X - math.inf),
        "task 1 must be from 0 to 3.*got 4": lambda: probe.update(X, Y + Y.new_tensor([0, 1])),
        "got -1": lambda: probe.update(X, Y - 1),
        "whole numbers": lambda: probe.update(X, Y.float()),
        r"shape \(samples, 2\)": lambda: probe.update(X, Y[:, 0]),
        "torch.stack": lambda: probe.update(X[:2], list(Y[:2].T)),
        "equally many": lambda: probe.update(X[1:], Y),
        "12 wide": lambda: probe.update(X[:, 1:], Y),
        "Pool or flatten": lambda: probe.update(X[..., None], Y),
        "weights must": lambda: probe.compute(HEADS[::-1]),
        "each head's .weight": lambda: probe.compute([torch.nn.Linear(12, k) for k in CLASSES]),
        "probe's features must be 12 wide": lambda: probe.merge(fed(X[:, 1:])),
        r"num_classes must be \[3, 4\]": lambda: probe.merge(CollapseProbe([4, 3])),
        "Upgrade": lambda: probe.load_state_dict(before | {"version": 2}),
        "not the state": lambda: probe.load_state_dict({}),
        r"such as \[10\]": lambda: CollapseProbe(10),
        r"num_classes\[1\]": lambda: CollapseProbe([2, 1]),
        "no samples": lambda: CollapseProbe(CLASSES).nearest_class(X),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
    torch.testing.assert_close(probe.state_dict(), before, rtol=0, atol=0)
