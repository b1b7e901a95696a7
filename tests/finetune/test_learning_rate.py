"""The learning rate: how it is found, and its course over a run."""

import math
import signal

import numpy as np
import pytest
import torch
import transformers

from tests import processes, tiny
from tests.finetune.test_resume import interrupted
from thalweg.finetune import finetune
from thalweg.finetune._config import OPTIMIZERS
from thalweg.finetune._optimizers._rates import rate_factor
from thalweg.finetune._train import _rate_boost, _rate_search
from thalweg.finetune._train._rate_boost import alignment
from thalweg.finetune._train._rate_search import best_rate, next_rate

pytestmark = pytest.mark.whole
STEPS = {"max_steps": 12, "samples": 0}


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_the_low_point_in_five_trials(seed):
    wanted = 1e-4 * 4 ** np.random.RandomState(seed).uniform(-2.4, 3.4)
    search = {"first": 1e-4, "trials": []}
    while (lr := next_rate(search)) is not None:
        loss = math.log(lr / wanted) ** 2
        search["trials"].append({"lr": lr, "loss": None if lr > 8 * wanted else loss})
    assert len(search["trials"]) <= 5
    assert 1 / 1.6 < best_rate(search) / wanted < 1.6


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_trials_leave_no_trace_in_the_run(llama, rows_file, tmp_path, optimizer, blank_plots):
    found = finetune(llama, rows_file, out=tmp_path / "auto", optimizer=optimizer, **STEPS)
    assert len(found["lr_search"]["trials"]) >= 3
    assert "trial runs" in (tmp_path / "auto/report.html").read_text()
    options = STEPS | {"optimizer": optimizer, "lr": found["settings"]["lr"]}
    assert finetune(llama, rows_file, out=tmp_path / "given", **options)["lr_search"] is None
    assert not tiny.moved(*(tiny.saved_weights(tmp_path / name) for name in ("auto", "given")))


def test_a_model_with_much_to_learn_gets_a_far_higher_rate(llama, rows_file, tmp_path):
    found = finetune(llama, rows_file, out=tmp_path / "auto", **STEPS)
    assert "Plot: Loss after a trial run" in (tmp_path / "auto/report.html").read_text()
    guess = found["lr_search"]["first"]
    guessed = finetune(llama, rows_file, out=tmp_path / "guess", lr=guess, **STEPS)
    assert found["settings"]["lr"] > 10 * guess
    assert found["eval_loss_after"] < guessed["eval_loss_after"] - 1


def test_a_stopped_search_does_not_repeat_its_trials(
    llama, rows_file, tmp_path, monkeypatch, blank_plots
):
    whole, real, calls = (
        finetune(llama, rows_file, out=tmp_path / "a", **STEPS),
        _rate_search.loss_of,
        [],
    )

    def stopping(*arguments):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(_rate_search, "loss_of", stopping)
    with pytest.raises(KeyboardInterrupt):
        finetune(llama, rows_file, out=tmp_path / "b", **STEPS)
    assert (
        finetune(llama, rows_file, out=tmp_path / "b", **STEPS)["lr_search"] == whole["lr_search"]
    )
    assert len(calls) == len(whole["lr_search"]["trials"]) + 1
    assert not tiny.moved(*(tiny.saved_weights(tmp_path / name) for name in "ab"))


@pytest.mark.parametrize("seed", range(5))
def test_the_alignment_is_zero_for_a_random_walk_and_grows_with_a_drift(seed):
    generator, lr = np.random.default_rng(seed), 0.01
    noise, drift = generator.standard_normal((11, 2**17)), generator.standard_normal(2**17)
    for share in (0.0, 0.02):
        steps = lr * (math.sqrt(1 - share) * noise + math.sqrt(share) * drift)
        assert alignment(steps[10], steps[:10].sum(0), lr) == pytest.approx(20 * share, abs=0.07)
    rounded = steps + lr * generator.standard_normal(steps.shape)
    assert alignment(rounded[10], rounded[:10].sum(0), lr) == pytest.approx(0.4, abs=0.15)
    assert alignment(0 * drift, drift, lr) == 0


@pytest.fixture
def no_trials(monkeypatch, quick_runs):
    monkeypatch.setattr(_rate_search, "_CHEAP_STEPS", 0)


BOOSTED = {"max_steps": 30, "batch_size": 2, "samples": 0}


def test_a_first_guess_that_is_too_low_is_raised(llama, rows_file, tmp_path, no_trials):
    found = finetune(llama, rows_file, out=tmp_path / "auto", **BOOSTED)
    first, boost = found["settings"]["lr"], found["lr_boost"]
    fixed = finetune(llama, rows_file, out=tmp_path / "fixed", lr=first, **BOOSTED)
    assert boost > 8 and fixed["lr_boost"] == 1
    assert found["eval_loss_after"] < fixed["eval_loss_after"] - 0.5
    raised, plain = ([s["lr"] for s in processes.metrics(tmp_path / n)] for n in ("auto", "fixed"))
    assert np.divide(raised, plain)[9:] == pytest.approx(boost)
    assert f"raised to {first * boost:.2g}" in (tmp_path / "auto/report.html").read_text()


def test_a_task_that_is_nearly_learned_is_not_boosted(
    llama, rows_file, tmp_path, no_trials, monkeypatch
):
    monkeypatch.setattr(_rate_boost, "_LEAST_LOSS", 100)
    assert finetune(llama, rows_file, out=tmp_path / "out", **BOOSTED)["lr_boost"] == 1


@pytest.mark.parametrize("strategy", ["resident", "streamed"])
def test_a_boost_resumes_exactly(llama, rows_file, tmp_path, no_trials, monkeypatch, strategy):
    # Without this, every step would rise by the most that is allowed, whatever it measured.
    monkeypatch.setattr(_rate_boost, "_GAIN", 10)
    whole = finetune(llama, rows_file, out=tmp_path / "a", **BOOSTED)
    out = interrupted(llama, rows_file, tmp_path / "b", **BOOSTED)
    resumed = finetune(llama, rows_file, out=out, strategy=strategy, **BOOSTED)
    assert 0 < resumed["resumed_from"] < 9
    assert 1.05 < resumed["lr_boost"] == whole["lr_boost"] < 4
    assert not tiny.moved(*(tiny.saved_weights(tmp_path / name) for name in "ab"))


@pytest.mark.parametrize("scheduler", ["linear", "cosine", "constant"])
def test_a_scheduler_is_that_of_transformers_one_step_ahead_in_the_warm_up(scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    name = scheduler.replace("constant", "constant_with_warmup")
    theirs = transformers.get_scheduler(name, optimizer, 10, 50).lr_lambdas[0]
    for warmup in (10, 0.2):
        ours = [rate_factor(step / 50, 1 / 50, scheduler, warmup) for step in range(50)]
        assert ours == pytest.approx([theirs(step + (step < 10)) for step in range(50)])


def test_a_run_follows_its_scheduler_and_resumes_on_it(llama, rows_file, tmp_path, blank_plots):
    options = {"lr": 1e-3, "lr_scheduler": "wsd", "warmup": 2, "max_steps": 20, "samples": 0}
    finetune(
        llama, rows_file, out=interrupted(llama, rows_file, tmp_path / "o", **options), **options
    )
    shares = [line["lr"] / 1e-3 for line in processes.metrics(tmp_path / "o")]
    assert shares == pytest.approx([0.5, *[1] * 16, 0.75, 0.5, 0.25])
    with pytest.raises(ValueError, match=r"finished run.*give that as MODEL: thalweg finetune"):
        finetune(llama, rows_file, out=tmp_path / "o", **options | {"max_steps": 30})


@pytest.mark.parametrize("optimizer", ["spectral", "adamw"])
def test_weight_decay_shrinks_the_weights(llama, rows_file, tmp_path, optimizer, blank_plots):
    options = {"optimizer": optimizer, "lr": 1e-6, "max_steps": 1, "warmup": 0, "samples": 0}
    finetune(llama, rows_file, out=tmp_path / "o", weight_decay=1e4, **options)
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (tiny.saved_weights(folder)[name] for folder in (llama, tmp_path / "o"))
    torch.testing.assert_close(after, 0.99 * before, rtol=0, atol=2e-5)
