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
from thalweg.finetune._train import _rate_search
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
