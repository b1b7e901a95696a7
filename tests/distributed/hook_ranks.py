"""GradientCompression's checks on two ranks. A failed assertion fails the launch."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from thalweg.distributed import GradientCompression, RandK, ScaledSign, TopK

dist.init_process_group("gloo")
RANK = dist.get_rank()


def build(compressor, **options):
    torch.manual_seed(0)
    bare = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    model = DistributedDataParallel(copy.deepcopy(bare), **options)
    return bare, model, GradientCompression(model, compressor=compressor)


def gradient(model, step, rank, factor=1.0):
    rows = rank + torch.randn(8, 5, generator=torch.Generator().manual_seed(9 * step + rank))
    model.zero_grad()
    (factor * (model(rows) - rows[:, :3]).square().mean()).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def it_is_error_feedback_on_the_largest_entries():
    (bare, model, hook), owed = build(TopK(0.1)), torch.zeros(2, 66)
    for step in range(5):
        owed += torch.stack([gradient(bare, step, rank) for rank in (0, 1)])
        top = owed.abs() >= owed.abs().topk(7).values[:, -1:]
        owed -= (sent := (owed * top).bfloat16().float())
        torch.testing.assert_close(gradient(model, step, RANK), sent.mean(0))
    assert hook.bytes_sent == 5 * (TopK(0.1).message_bytes(66) + 1)


def over_several_buckets_nothing_is_lost_and_the_ranks_agree(compressor):
    (bare, model, hook), lacking = build(compressor, bucket_cap_mb=1e-4), torch.zeros(66)
    for step in range(5):
        dist.broadcast(first := (found := gradient(model, step, RANK)).clone(), 0)
        assert torch.equal(found, first)
        lacking += (gradient(bare, step, 0) + gradient(bare, step, 1)) / 2 - found
    dist.all_reduce(owed := torch.cat(hook.state_dict()["owed"]))
    torch.testing.assert_close(owed / 2, lacking)


def an_overflow_on_one_rank_reaches_all_and_leaves_no_trace_and_a_state_resumes():
    (_, model, hook), (_, twin, resumed) = build(TopK(0.1)), build(TopK(0.1))
    gradient(model, 0, RANK)
    resumed.load_state_dict(state := hook.state_dict())
    assert gradient(model, 1, RANK, torch.inf if RANK else 1.0).isnan().all()
    assert torch.equal(gradient(model, 2, RANK), gradient(twin, 2, RANK))
    with pytest.raises(ValueError, match="its own"):
        resumed.load_state_dict(state | {"rank": 1 - RANK})
    saved = Path(__file__).parents[1] / f"formats/v2/GradientCompression-{RANK}.pt"
    resumed.load_state_dict(torch.load(saved, weights_only=True))
    torch.testing.assert_close(resumed.state_dict()["owed"], state["owed"])


def sparse_gradients_are_averaged_whole():
    GradientCompression(model := DistributedDataParallel(nn.Embedding(300, 2, sparse=True)))
    model(torch.tensor([RANK])).sum().backward()
    assert model.module.weight.grad.to_dense()[:3, 0].tolist() == [0.5, 0.5, 0]
    with pytest.raises(ValueError, match="must be wrapped"):
        GradientCompression(model.module)


it_is_error_feedback_on_the_largest_entries()
for compressor in (TopK(0.1), RandK(0.3), ScaledSign()):
    over_several_buckets_nothing_is_lost_and_the_ranks_agree(compressor)
an_overflow_on_one_rank_reaches_all_and_leaves_no_trace_and_a_state_resumes()
sparse_gradients_are_averaged_whole()
print("ok")
dist.destroy_process_group()
