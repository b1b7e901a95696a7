"""ABSignSGD on two voters: with Seesaw in a loop, in Trainer and in the command; and SafeDPO."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, Trainer

from tests import processes, tiny
from tests.integrations import preferring, trainers
from tests.optim.reference import reference_step
from tests.together import test_harmonic as harmonic
from tests.together.test_signs import (
    APART,
    answer_loss,
    blocks_in_turn,
    follow,
    in_trl,
    safe_dpo_losses,
)
from thalweg import _report
from thalweg.batching import PlanSampler, seesaw
from thalweg.cli._app import app
from thalweg.finetune._strategies._resident import Resident
from thalweg.integrations.transformers import LeanLossMixin, PlanMixin
from thalweg.lm import causal_lm_loss
from thalweg.optim import ABSignSGD, LayerwiseSignSGD

dist.init_process_group("gloo")
llama, folder = sys.argv[1], Path(sys.argv[2])
ROWS = [tiny.batch(seed, rows=1, length=8) for seed in range(13)]
PLAN = seesaw([1, 1, 0.5, 0.5, 0.3, 0.3], batch_size=2, total_samples=12, multiple_of=2)
assert PLAN.batch_sizes.tolist() == [2, 2, 4, 4]


class Ramped(PlanMixin, LeanLossMixin, Trainer):
    pass


def small():
    return tiny.model(layers=1)


def assert_near(model, twin):
    assert tiny.share_apart(tiny.weights(model), tiny.weights(twin)) < APART


def seesaw_in_a_loop_and_in_trainer():
    twin, turns = small(), blocks_in_turn(small(), order="cyclic")
    for rows, factor in zip(torch.arange(12).split([2, 2, 4, 4]), PLAN.lr_factors, strict=True):
        ballots = [sum(twin(**ROWS[row]).loss for row in rows[voter::2]) for voter in range(2)]
        reference_step(twin, ballots, next(turns), 0.01 * factor)
    rows = [{name: values[0].cpu() for name, values in row.items()} for row in ROWS]

    optimizer = ABSignSGD(model := small(), lr=0.01, order="cyclic")
    sampler = PlanSampler(PLAN, 13, micro_batch_size=1, shuffle=False)
    scheduler = PLAN.lr_scheduler(optimizer)
    for parts in sampler.steps(DataLoader(rows, batch_sampler=sampler)):
        for batch, weight in parts:
            batch = {name: values.to(tiny.DEVICE) for name, values in batch.items()}
            (weight * causal_lm_loss(model, **batch)).backward()
        optimizer.step()
        scheduler.step()
    assert_near(model, twin)

    optimizer = ABSignSGD(model := small(), lr=0.01, order="cyclic")
    kind = lambda **parts: Ramped(**parts | {"train_dataset": rows}, plan=PLAN)  # noqa: E731
    options = {"ddp_backend": "gloo", "train_sampling_strategy": "sequential"}
    trainers.trainer(kind, model, optimizer, folder, **options).train()
    assert_near(model, twin)


def seesaw_in_the_command():
    data, out = folder / "rows.jsonl", folder / "out"
    dealt, step = [], Resident.train_step
    Resident.train_step = lambda self, n, rows, lr: dealt.append(rows) or step(self, n, rows, lr)
    _report.Lines.image = _report.Bars.image = lambda plot: ""
    flags = "--seesaw --optimizer absignsgd --lr 0.01 --batch-size 2 --micro-batch-size 1"
    flags += " --epochs 1 --eval-rows 0 --samples 0"
    flags += " --reduce vote"
    app(["finetune", llama, str(data), "--out", str(out), *flags.split()], standalone_mode=False)
    dist.barrier()
    sizes = [line["batch_size"] for line in processes.metrics(out)]
    assert sizes == list(map(len, dealt)) and sum(sizes) == 20 and max(sizes) > 3
    twin, words = AutoModelForCausalLM.from_pretrained(llama), tiny.tokenizer()
    by_prompt = {row["prompt"]: row for row in tiny.sums(20)}

    def ballots(number):
        texts = [
            words.decode([max(token, ~token) for token in row.tolist()]) for row in dealt[number]
        ]
        rows = [by_prompt[text.split("\n")[1].removesuffix("<|im_end|>")] for text in texts]
        losses, counts = zip(*(answer_loss(twin, *row.values()) for row in rows), strict=True)
        return [sum(losses[voter::2]) / sum(counts) for voter in range(2)]

    follow(twin, out, ballots)


def safe_dpo_in_trl():
    model = in_trl(folder, ABSignSGD, per_device_train_batch_size=2, ddp_backend="gloo")
    twin, turns = preferring.model(), blocks_in_turn(preferring.model())
    for _ in range(4):
        ballots = [safe_dpo_losses(twin)[2 * voter :][:2].mean() for voter in range(2)]
        reference_step(twin, ballots, next(turns), 0.01)
    assert_near(model, twin)


def a_stock_trainer_is_refused():
    for kind in (ABSignSGD, LayerwiseSignSGD):
        made = trainers.trainer(Trainer, model := small(), kind(model), folder, ddp_backend="gloo")
        with pytest.raises(TypeError, match="cannot run under DistributedDataParallel"):
            made.train()


def harmonic_under_a_plan():
    ours, whole = harmonic.under_the_plan(harmonic.summing_jacobians), harmonic.in_whole_batches()
    torch.testing.assert_close(tiny.weights(ours), tiny.weights(whole))


seesaw_in_a_loop_and_in_trainer()
seesaw_in_the_command()
harmonic_under_a_plan()
safe_dpo_in_trl()
a_stock_trainer_is_refused()
dist.barrier()
print("checked", flush=True)
dist.destroy_process_group()
