import base64
import functools
import json
import math
import random
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.compare.arms import bowl, pair, without_times
from thalweg.compare import Arm, compare
from thalweg.compare._space import trial_settings

lowest = functools.partial(compare, baseline="old", direction="min")


def scoring(function, space=None, calls=None):
    def run(settings, seed):
        if calls is not None:
            calls.append((function, dict(settings), seed))
        value = function(settings, seed)
        return value if isinstance(value, dict) else {"validation": value, "test": value}

    return Arm(run, space)


def noise(salt, seed):
    return random.Random(f"{salt} {seed}").gauss(0, 1)


STEADY = scoring(lambda settings, seed: noise("steady", seed))


def test_arms_take_turns_on_one_tuning_seed_and_then_on_fresh_ones():
    calls, functions = [], [lambda s, seed: s["x"], lambda s, seed: -s["x"], lambda s, seed: 0]
    spaces = [{"x": stats.uniform()}, {"x": stats.uniform()}, None]
    arms = [scoring(f, space, calls) for f, space in zip(functions, spaces, strict=True)]
    result = lowest(dict(zip(["old", "new", "fixed"], arms, strict=True)), trials=6, seeds=4)
    assert [functions.index(call[0]) for call in calls] == [0, 1] * 6 + [0, 1, 2] * 4
    seeds = [seed for *_, seed in calls]
    assert len(set(seeds[:12])) == 1 and len(set(seeds)) == 5
    assert seeds[12::3] == seeds[13::3] == seeds[14::3]
    tried = [settings["x"] for _, settings, _ in calls[:12]]
    assert tried[::2] == tried[1::2]
    assert [arm.settings for arm in result.values()] == [{"x": min(tried)}, {"x": max(tried)}, {}]
    assert [arm.at_edge for arm in result.values()] == [["x"], ["x"], []]


@pytest.mark.parametrize(("direction", "winner"), [("min", 1), ("max", 3)])
def test_validation_alone_chooses(direction, winner):
    arm = scoring(lambda s, seed: {"validation": s["x"], "test": -s["x"]}, {"x": [2, 3, 1]})
    result = lowest({"old": arm}, direction=direction)["old"]
    assert (result.settings, result.scores) == ({"x": winner}, [-winner] * 5)


@pytest.mark.parametrize("direction", ["min", "max"])
def test_the_intervals_are_scipys_with_bonferronis_level(direction):
    def arm(shift):
        return scoring(lambda s, seed: 100 * noise(0, seed) + shift + noise(shift + 1, seed))

    arms = {"old": arm(0), "low": arm(-9), "near": arm(0.01), "high": arm(9)}
    result = lowest(arms, direction=direction, seeds=6, level=0.9)
    for name in ("low", "near", "high"):
        test = stats.ttest_rel(result[name].scores, result["old"].scores)
        assert result[name].interval == pytest.approx(test.confidence_interval(1 - 0.1 / 3))
        assert result[name].difference == pytest.approx(np.mean(result[name].interval))
    ends = ["better", "worse"] if direction == "min" else ["worse", "better"]
    verdicts = ["baseline", ends[0], "no difference shown", ends[1]]
    assert [arm.verdict for arm in result.values()] == verdicts


def share_called_different(arms, level, shift=0.0, repeats=1500):
    def arm(number):
        # Luck on the tuning seed is there to be had, and most of all for the arm with most choices.
        def score(settings, seed):
            return noise("shared", seed) + noise((number, settings), seed) + shift * bool(number)

        return scoring(score, {"x": list(range(8 if number == 1 else 1))})

    named = {str(number): arm(number) for number in range(arms)}
    results = (lowest(named, baseline="0", level=level, seed=seed) for seed in range(repeats))
    return np.mean([any(a.verdict in ("better", "worse") for a in r.values()) for r in results])


@pytest.mark.parametrize(("arms", "level"), [(2, 0.95), (5, 0.95), (3, 0.8)])
def test_equal_arms_are_called_different_no_more_often_than_the_level_allows(arms, level):
    # With two arms the true share is exactly 1 - level, so the count has its sampling error.
    most = stats.binom.ppf(0.99, 1500, 1 - level) / 1500
    assert (1 - level) / 2 < share_called_different(arms, level) <= most


def test_a_real_difference_is_found():
    assert share_called_different(2, 0.95, shift=4, repeats=100) > 0.95


def test_the_seed_decides_everything_and_global_random_state_is_untouched():
    before = random.getstate(), np.random.get_state()[1].tolist()
    first, again, other = (without_times(lowest(pair(), seed=seed)) for seed in (3, 3, 4))
    assert first == again != other
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@given(
    st.integers(1, 20),
    st.integers(0, 2**63 - 1),
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
)
def test_trials_are_distinct_points_of_the_grid_and_more_only_add_to_them(trials, seed, sizes):
    space = {f"x{i}": list(range(size)) for i, size in enumerate(sizes)}
    points, more = (trial_settings(space, count, seed) for count in (trials, trials + 3))
    assert len({tuple(p.values()) for p in points}) == len(points) == min(trials, math.prod(sizes))
    assert all(point in more for point in points)
    assert trial_settings(dict(reversed(space.items())), trials, seed) == points


def test_sobol_points_fill_each_distribution_evenly():
    space = {"lr": stats.loguniform(1e-8, 1), "depth": stats.randint(0, 8), "on": [True, False]}
    points = trial_settings(space, 8, 0)
    assert sorted(math.floor(math.log10(p["lr"])) for p in points) == list(range(-8, 0))
    assert sorted(p["depth"] for p in points) == list(range(8))
    assert {type(p["depth"]) for p in points} == {int} and sum(p["on"] for p in points) == 4


@pytest.mark.parametrize(
    ("choices", "best", "edge"),
    [([1, 2, 3], 2, False), ([2, 1, 3], 1, True), ([1, 2], 1, False), (list("abc"), "a", False),
     ([None, 1, 2, 3], 3, True), ([None, 1, 2, 3], None, False), (np.arange(3.0), 2, True)],
)  # fmt: skip
def test_an_edge_takes_three_numbers(choices, best, edge):
    result = lowest({"old": scoring(lambda s, seed: float(s["x"] != best), {"x": choices})})
    assert result["old"].at_edge == ["x"] * edge
    assert ("edge" in str(result)) == edge


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: -math.inf, "not finite"),
        (lambda: {"validation": math.nan, "test": 0}, "validation is nan"),
        (lambda: {"validation": 0, "test": math.nan}, "test is nan"),
        (lambda: {"valid": 0, "test": 0}, "'validation' and 'test'"),
        (lambda: "0.5", "one number"),
        (lambda: {"validation": 0, "test": 0, "curve": [1, 2]}, "curve"),
        (lambda: {"validation": 0, "test": 0, "per_example": [1, 2]}, "'per_example' is 1.5"),
        (lambda: {"validation": 0, "test": 0, "per_example": [0, math.nan]}, "finite numbers"),
    ],
)
def test_a_failed_trial_is_recorded_and_loses(fault, words):
    arm = scoring(lambda s, seed: fault() if s["x"] == 1 else s["x"], {"x": [1, 2, 3]})
    result = lowest({"old": STEADY, "new": arm})
    (failure,) = result["new"].failures
    assert (failure.settings, result["new"].settings) == ({"x": 1}, {"x": 2})
    assert words in failure.error and result["new"].at_edge == []
    assert "1 of 3 tuning runs of new failed" in str(result)


def failing(stage):
    calls = []

    def score(settings, seed):
        if stage == "tune" or len(calls) in (4, 5):
            raise MemoryError(f"call {len(calls)}")
        return -100.0

    return scoring(score, {"x": [1, 2]}, calls)


@pytest.mark.parametrize(("stage", "first"), [("tune", "call 1"), ("measure", "call 4")])
def test_a_failed_arm_is_never_averaged_over_its_survivors(stage, first, tmp_path):
    result = lowest({"old": STEADY, "new": failing(stage)})
    arm = result["new"]
    assert (arm.verdict, arm.scores, arm.means) == ("failed", [], {})
    assert arm.difference is arm.interval is None
    result.to_html(tmp_path / "a.html")
    for shown in (str(result), (tmp_path / "a.html").read_text()):
        assert f"new failed: MemoryError: {first}" in shown
    with pytest.raises(RuntimeError, match=f"baseline 'old' failed.*{first}"):
        lowest({"old": failing(stage), "new": STEADY})


def test_tensors_and_other_values_come_back_as_json():
    def run(settings, seed):
        settings.clear()
        scores = {"validation": torch.tensor(1.0), "test": np.float32(2), "norm": math.inf}
        return scores | {"size": 3, "curve": np.array([[0, 1], [1, math.nan]])}

    result = lowest({"old": Arm(run, {"kind": [torch.optim.SGD], "x": [np.int64(1)]})})
    arm = json.loads(json.dumps(result.to_dict(), allow_nan=False))["arms"]["old"]
    assert result["old"].settings == {"kind": torch.optim.SGD, "x": 1}
    assert arm["settings"] == {"kind": "torch.optim.sgd.SGD", "x": 1}
    assert arm["means"] == {"validation": 1, "test": 2, "size": 3}
    assert arm["runs"][0]["curve"] == [[0, 1]]


def test_seeds_that_change_nothing_give_no_verdict(tmp_path):
    result = lowest({"old": scoring(lambda *_: 0.900001), "new": scoring(lambda *_: 0.9)})
    assert result["new"].verdict == "no difference shown" and "same amount on every seed" in str(
        result
    )
    assert result["new"].interval == (-math.inf, math.inf)
    assert result.to_dict()["arms"]["new"]["interval"] == [None, None]
    result.to_html(tmp_path / "a.html")


def by_example(scores):
    def run(settings, seed):
        each = scores(seed)
        return {"validation": 0, "test": np.mean(each), "per_example": each}

    return Arm(run)


def test_with_examples_alone_the_interval_is_their_paired_t_interval(tmp_path):
    old, new = np.random.default_rng(0).normal([[1], [0]], size=(2, 30))
    arms = {"old": by_example(lambda seed: old)}
    arms["new"] = Arm(
        lambda *_: {"validation": 0, "test": new.mean(), "per_example": torch.tensor(new)}
    )
    first, again = (lowest(arms, run_dir=tmp_path) for _ in range(2))
    assert first["new"].interval == pytest.approx(stats.ttest_rel(new, old).confidence_interval())
    assert first == again and "5 seeds and 30 test examples" in str(first)
    assert "covers only the seeds" in str(lowest(arms | {"new": STEADY}))


@pytest.mark.parametrize(("of_seeds", "of_examples"), [(0.02, 1), (1, 0), (0, 0)])
def test_the_interval_covers_the_luck_of_the_test_set_too(of_seeds, of_examples):
    def false_verdict(repeat):
        luck = of_examples * np.random.default_rng(repeat).normal(size=20)

        def scores(seed):
            rng = np.random.default_rng(seed)
            return luck + of_seeds * rng.normal() + rng.normal(0, 0.3, 20)

        arms = {"old": by_example(lambda seed: np.zeros(20)), "new": by_example(scores)}
        return lowest(arms, seed=repeat)["new"].verdict != "no difference shown"

    assert 0.01 < np.mean([false_verdict(repeat) for repeat in range(400)]) < 0.08


def test_progress_counts_down_to_nothing():
    events = []
    lowest(pair(), trials=3, seeds=2, on_run=events.append)
    assert [event["left"] for event in events] == list(range(9, -1, -1))
    assert [event["stage"] for event in events] == ["tune"] * 6 + ["measure"] * 4


def test_the_table_and_the_page_show_the_outcome_and_obey_no_text(tmp_path):
    name = "<script>\x1b[2J$^$"
    arms = pair() | {name: Arm(functools.partial(bowl, 3), {name: [1, 2]})}
    result = lowest(arms)
    result.to_html(path := tmp_path / "page.html")
    text, page = str(result), path.read_text()
    low, high = result["new"].interval
    assert all(f"{low:+.3g} to {high:+.3g}" in shown for shown in (text, page))
    assert text.splitlines()[2].split()[:2] == ["new", "better"]
    assert "Better than old: new. Worse than old: &lt;script&gt;" in page
    assert "\x1b" not in text and "<script" not in page
    images = [base64.b64decode(found) for found in re.findall(r'base64,([^"]+)', page)]
    assert len(images) == 4 and all(
        ElementTree.fromstring(svg).tag.endswith("svg") for svg in images
    )


@pytest.mark.parametrize(
    "option",
    [{"baseline": "nobody"}, {"direction": "up"}, {"trials": 0}, {"seeds": 1}, {"level": 95},
     {"level": 0}, {"seed": -1}, {"executor": 4}, {"arms": {}}, {"arms": {"old": print}}],
    ids=str,
)  # fmt: skip
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        lowest(**{"arms": pair()} | option)


@pytest.mark.parametrize(
    "entry",
    [
        [],
        "abc",
        0.1,
        {1, 2},
        stats.loguniform,
        stats.loguniform(0, 1),
        [torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)],
    ],
)
def test_a_bad_space_is_named(entry):
    with pytest.raises(ValueError, match="'lr'"):
        Arm(print, {"lr": entry})
