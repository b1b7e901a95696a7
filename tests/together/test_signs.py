"""The sign optimizers with SafeDPO and with plans."""

import copy
import json

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from tests import processes, tiny
from tests.finetune.test_preference import PAIRS
from tests.integrations import preferring
from tests.integrations.test_trl import leads
from tests.optim import nets
from tests.optim.reference import reference_step
from thalweg.cli._app import app
from thalweg.finetune._optimizers._rates import vocabulary_shares
from thalweg.optim import ABSignSGD, LayerwiseSignSGD

pytestmark = pytest.mark.filterwarnings("ignore:.*only unsafe answers")
# Rounding may turn one sign, and that turns others later. A wrong rule moves a tenth or more.
APART = 0.02


def safe_dpo_losses(net):
    unsafe = torch.tensor([0, 1, 1, 0], device=tiny.DEVICE)
    return -torch.nn.functional.logsigmoid(leads(net, preferring.model(1)) - 2.0 * unsafe)


def blocks_in_turn(model, **options):
    """The names that ABSignSGD trains at each step."""
    optimizer = ABSignSGD(model, **options)
    while True:
        yield optimizer.blocks[optimizer.active]
        optimizer.step()


def in_trl(folder, kind, **options):
    model = preferring.model()
    own = {"model": model, "margin": 2.0, "optimizers": (kind(model, lr=0.01), None)}
    made = preferring.trainer(folder, own=own, max_steps=4, max_grad_norm=1.0, **options)
    made._get_train_sampler = lambda *_: range(4)
    made.train()
    return model


@pytest.mark.parametrize(("kind", "pieces"), [(ABSignSGD, 2), (LayerwiseSignSGD, 1)])
def test_safe_dpo_in_trls_trainer(tmp_path, kind, pieces):
    sizes = {"per_device_train_batch_size": 4 // pieces, "gradient_accumulation_steps": pieces}
    model, twin = in_trl(tmp_path, kind, **sizes), preferring.model()
    turns = blocks_in_turn(preferring.model())
    for _ in range(4):
        names = next(turns) if kind is ABSignSGD else list(tiny.weights(twin))
        reference_step(twin, [safe_dpo_losses(twin).mean()], names, 0.01)
    assert tiny.share_apart(tiny.weights(model), tiny.weights(twin)) < APART
    assert len(tiny.moved(tiny.weights(model), tiny.weights(preferring.model()))) == 11


def follow(twin, folder, ballots):
    """Take a run's steps by hand, at its rates. ``ballots(step)`` has a loss for each voter."""
    order = json.loads((folder / "run.json").read_text())["settings"]["order"]
    turns, shares = blocks_in_turn(copy.deepcopy(twin), order=order), vocabulary_shares(twin)
    for step, line in enumerate(processes.metrics(folder)):
        before, names, losses = tiny.weights(twin), next(turns), ballots(step)
        assert line["loss"] == pytest.approx(sum(losses).item(), abs=0.01)
        reference_step(twin, losses, names, line["lr"])
        for name in names:
            twin.get_parameter(name).data.lerp_(before[name], 1 - shares.get(name, 1))
    assert tiny.share_apart(tiny.weights(twin), tiny.saved_weights(folder)) < APART


def answer_loss(net, prompt, answer):
    """The summed loss of an answer's tokens, and their number."""
    words, start = (
        tiny.tokenizer(),
        f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n",
    )
    start, answer = (words(text)["input_ids"] for text in (start, answer + "<|im_end|>"))
    ids, labels = torch.tensor([start + answer]), torch.tensor([[-100] * len(start) + answer])
    return len(answer) * net(ids, labels=labels).loss, len(answer)


def test_safe_dpo_in_the_command(llama, tmp_path, blank_plots):
    data, out = tiny.write_rows(tmp_path / "a.jsonl", PAIRS[:5]), tmp_path / "out"
    flags = "--optimizer absignsgd --lr 0.002 --beta 0.4 --margin 2 --eval-rows 0 --samples 0"
    flags += " --batch-size 4 --micro-batch-size 3 --max-steps 5"
    done = CliRunner().invoke(
        app, ["finetune", *map(str, (llama, data, "--out", out)), *flags.split()]
    )
    assert done.exit_code == 0, done.output
    twin, reference = (AutoModelForCausalLM.from_pretrained(llama) for _ in range(2))

    def gain(row, side):
        before, now = (answer_loss(net, row["prompt"], row[side])[0] for net in (reference, twin))
        return before - now

    def ballots(_):
        lead = torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in PAIRS[:4]])
        z = 0.4 * lead * torch.tensor([1, 1, -1, 1]) - torch.tensor([0, 2, 2, 0])
        return [-torch.nn.functional.logsigmoid(z).mean()]

    follow(twin, out, ballots)


def test_layerwise_refuses_a_plans_micro_batches():
    optimizer = LayerwiseSignSGD(model := nets.classifier())
    with pytest.raises(RuntimeError, match="cannot accumulate"):
        for loss in nets.losses(0):
            loss(model).backward()
    optimizer.close()


def test_on_two_processes(llama, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(20))
    done = processes.succeed("-m", "tests.together.ranks", llama, tmp_path, ranks=2)
    assert done.stdout.count("checked") == 2
