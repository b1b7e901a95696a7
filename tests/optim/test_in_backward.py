"""What the optimizers that hook a model share. Run on several ranks, this file checks the mean."""

import pytest
import torch
import torch.distributed as dist

from tests import processes, tiny
from thalweg.lm import causal_lm_loss
from thalweg.optim import ABSignSGD, LayerwiseSignSGD, SpectralAdafactor


@pytest.mark.parametrize("kind", [LayerwiseSignSGD, SpectralAdafactor])
def test_a_gradient_scaler_is_refused_by_name(kind):
    model, scaler = tiny.model(layers=1), torch.amp.GradScaler(tiny.DEVICE.type)
    optimizer = kind(model)
    scaler.scale(causal_lm_loss(model, **tiny.batch())).backward()
    with pytest.raises(RuntimeError, match=r"GradScaler cannot see.*bf16"):
        scaler.step(optimizer)


def test_an_unknown_reduction_is_named():
    with pytest.raises(ValueError, match=r"reduce.*vote.*mean"):
        LayerwiseSignSGD(tiny.model(layers=1), reduce="sum")


def test_under_the_mean_two_processes_equal_one_with_all_the_rows():
    processes.succeed("-m", "tests.optim.test_in_backward", ranks=2)


def trained(kind, rows, **options):
    model = tiny.model(layers=2)
    optimizer = kind(model, lr=1e-3, **options)
    for step in range(3):
        batch = {name: value[rows] for name, value in tiny.batch(step, rows=6, length=24).items()}
        causal_lm_loss(model, **batch, num_items=1).backward()
        optimizer.step()
    return tiny.weights(model)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    alone = [dist.new_group([one]) for one in range(ranks)][rank]
    for kind, options in ((LayerwiseSignSGD, {}), (ABSignSGD, {"order": "cyclic"})):
        wanted = trained(kind, slice(None), process_group=alone, **options)
        mine = slice(rank, None, ranks)
        assert tiny.share_apart(trained(kind, mine, reduce="mean", **options), wanted) < 1e-3
        assert tiny.share_apart(trained(kind, mine, **options), wanted) > 0.1
    dist.destroy_process_group()
