import ast
import math

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from tests.policy import toys
from thalweg.policy import Task, _evaluate, _tune, evaluate, template, tune
from thalweg.policy._source import Constants
from thalweg.policy._template import template_scales

MIXED = """\
# é 1.5 stays
def act(obs, memory):
    label = "é 2.5"; a = 0.5 ** 2 - 1e-3 * -2.0  # and 3.5
    match a:
        case -4.5: a = f"{5.5}"
    return-6.0, (7.0).real, 8 * .25, [9., 3], -1.5 ** 2, a
"""


def bowl(programs, seeds):
    """Scores for :class:`Tuner` that need no environment, and depend on the seeds."""
    values = [np.array(Constants(program).values) for program in programs]
    return [
        None if v[0] < 0 else -float(((v - 1) ** 2).sum() + np.mean(seeds) * v[0] / 50)
        for v in values
    ]


def tuned(code, scorer, episodes, seed=0):
    tuner = _tune.Tuner(_tune.Standing(code, -99.0, 6), toys.line_task(), scorer, seed)
    list(tuner.rounds(episodes, None))
    return tuner


@given(st.lists(st.floats(-1e3, 1e3), min_size=8, max_size=8))
def test_new_constants_mean_what_they_would_in_the_tree(values):
    constants = Constants(MIXED)
    assert constants.values == [0.5, 1e-3, -2.0, -6.0, 7.0, 0.25, 9.0, 1.5]
    v, text, program = [float(f"{value:.4g}") for value in values], constants.write(values), {}
    exec(text, program)
    a = v[0] ** 2 - v[1] * v[2]
    wanted = (v[3], v[4], 8 * v[5], [v[6], 3], -(v[7] ** 2), "5.5" if a == -4.5 else a)
    assert program["act"](0, {}) == wanted and len(Constants(text).values) == 8
    assert all(kept in text for kept in ("# é 1.5 stays", '"é 2.5"', "# and 3.5", "case -4.5"))


def test_the_rounds_are_plain_cma_es_on_scaled_constants():
    import cma

    asked, centre = [], np.array([2.0, 0.0, -0.5])
    tuner = tuned("a = [2.0, 0.0, -0.5, 7]", lambda *job: asked.append(job) or bowl(*job), 400, 3)

    def written(z):
        return f"a = {[*(float(f'{x:.4g}') for x in centre + z * [2, 1, 0.5]), 7]}"

    random, wanted, best = np.random.default_rng(3), [], (-99, "")
    options = {"randn": lambda *shape: random.standard_normal(shape), "seed": math.nan}
    strategy = cma.CMAEvolutionStrategy(np.zeros(3), 0.3, options | {"verbose": -10})
    for number in range(1, 14):
        points = strategy.ask()
        wanted.append((list(map(written, points)), random.choice(6, 4, replace=False).tolist()))
        strategy.tell(points, [1e9 if score is None else -score for score in bowl(*wanted[-1])])
        if number in (5, 10, 13):
            wanted.append(([written(strategy.mean)], tuple(range(6))))
            best = max(best, (bowl(*wanted[-1])[0], wanted[-1][0][0]))
    assert asked == wanted and len(asked[0][0]) == 4 + int(3 * math.log(3))
    assert (tuner.best.score, tuner.best.code) == best
    assert tuner.used == 6 + sum(len(programs) * len(seeds) for programs, seeds in asked) <= 400


@pytest.mark.parametrize("count", [1, 320])
def test_a_seed_decides_all_and_nothing_global_is_touched(count, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    state = np.random.get_state()[1].tolist(), np.random.get_state()[2]

    def scorer(programs, seeds):
        return [-abs(ast.literal_eval(program)[0] - 1) for program in programs]

    one, again, other = (tuned(str([3.0] * count), scorer, 300, seed).best for seed in (0, 0, 1))
    assert one == again != other
    assert state == (np.random.get_state()[1].tolist(), np.random.get_state()[2])
    assert not list(tmp_path.iterdir()) and capsys.readouterr().out == ""


def test_a_stalled_attempt_starts_afresh(monkeypatch):
    starts, begin = [], _tune.Tuner._strategy
    monkeypatch.setattr(_tune, "PATIENCE", 1)
    monkeypatch.setattr(_tune.Tuner, "_strategy", lambda own: starts.append(own.used) or begin(own))
    tuned("a = 1.0", lambda programs, seeds: list(map(float, range(len(programs)))), 400)
    assert starts == [6, 6 + 2 * (5 * 16 + 6), 6 + 4 * (5 * 16 + 6)]


def test_a_plateau_is_left_by_fresh_and_wider_samples():
    def ledge(programs, seeds):
        return [float(ast.literal_eval(program)[0] > 4) for program in programs]

    assert [tuned("[1.0]", ledge, 400, seed).best.score for seed in range(5)] == [1] * 5


def test_only_the_templates_weights_of_very_small_or_large_inputs_are_scaled():
    sizes = np.array([2**-10, 0.5, 2**8, 0])
    box = spaces.Box(sizes * 0.99, sizes, dtype=float)
    task = toys.echo_task(spaces.Dict(a=spaces.Discrete(2), b=box))
    row = [1, 1, 2**10, 1, 2**-8, 1]
    assert template_scales(template(task), task).tolist() == [*row, *row, 1, 1]
    assert template_scales(toys.walker(1, 1), task) is None


def test_mountain_car_reaches_its_goal_from_zeros():
    task = Task("MountainCar-v0", train_seeds=range(2), test_seeds=range(10, 15))
    code = tune(template(task), task, episodes=200, target=-130, limits=toys.PROCESS)
    assert all(one.terminated for one in toys.reference(code, task, seeds=task.test_seeds).episodes)


def test_tuning_gains_in_one_process_on_training_seeds_alone(monkeypatch):
    seeds, workers, reset, worker = set(), [], toys.Line.reset, _evaluate.Worker
    monkeypatch.setattr(
        toys.Line, "reset", lambda e, seed, **_: seeds.add(seed) or reset(e, seed=seed)
    )
    monkeypatch.setattr(_evaluate, "Worker", lambda limits: workers.append(1) or worker(limits))
    task, start = toys.line_task(), toys.walker(0.5, 1.8)
    better = tune(start, task, episodes=300, limits=toys.PROCESS)
    assert seeds == set(task.train_seeds) and len(workers) == 1
    assert toys.reference(better, task).score > toys.reference(start, task).score + 5
    assert tune(toys.walker(1, 1), task, episodes=60, limits=toys.PROCESS) == toys.walker(1, 1)


def test_what_cannot_be_tuned_says_so():
    task, fixed = toys.line_task(), "def act(obs, memory): return 1"
    with pytest.warns(UserWarning, match="no float literals"):
        assert tune(fixed, task, limits=toys.PROCESS) == fixed
    assert "at least 36" in _tune.obstacle(toys.walker(1, 1), task, 35)
    with pytest.raises(ValueError, match=r"fails \(invalid_action\)"):
        tune("def act(obs, memory): return 0.5", task, limits=toys.PROCESS)


def test_a_template_plays_in_each_kind_of_space():
    box = spaces.Box(-1, 1, (2, 2))
    mixed = spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Tuple([box, spaces.MultiBinary(2)]))
    actions = [spaces.Discrete(2, start=5), box, spaces.Box(0, 3, (2,), int), spaces.MultiBinary(2)]
    for space in [*actions, spaces.MultiDiscrete([2, 3], start=[1, 0])]:
        task, program = toys.echo_task(mixed, space), {}
        constants = Constants(template(task))
        assert set(constants.values) == {0} and len(constants.values) % 10 == 0
        exec(constants.write(np.linspace(-1, 1, len(constants.values))), program)
        action = np.asarray(program["act"](mixed.sample(), {})).tolist()
        assert space.contains(_evaluate.action_reader(space)(action))
    assert evaluate(template(task), task, limits=toys.PROCESS).status == "ok"
    for task in (Task("CarRacing-v3"), toys.echo_task(spaces.Text(4))):
        with pytest.raises(ValueError, match="--start FILE"):
            template(task)
