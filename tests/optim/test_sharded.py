"""The optimizers and the lean loss under FSDP2. Each rank runs this file."""

import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from tests import processes, tiny
from thalweg.lm import causal_lm_loss
from thalweg.optim import ABSignSGD, LayerwiseSignSGD, SpectralAdafactor

EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "tied": ("llama", {}),
    "untied": ("qwen3_moe", EXPERTS),
}


def test_shards_equal_one_process_and_resume_on_another_number(tmp_path):
    for ranks in (2, 3):
        processes.succeed("-m", "tests.optim.test_sharded", tmp_path, ranks=ranks)


def build(kind, dtype=torch.float32):
    family, options = MODELS[kind]
    return tiny.model(family, layers=2, vocabulary=301, **options).to(dtype)


def shard(model, tables=False, root=True, **options):
    options["mesh"] = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    ends = [model.model.embed_tokens, model.lm_head]
    tied = ends[0].weight is ends[1].weight
    for part in [*model.model.layers, *([ends] if tied else ends) * tables, *[model] * root]:
        fully_shard(part, **options)
    return model


def train(model, optimizer, steps, rows=slice(None), **speed):
    for step in steps:
        batch = {name: value[rows] for name, value in tiny.batch(step, rows=6, length=24).items()}
        # The shards' gradients are averaged, so each rank's share of the loss is scaled up.
        causal_lm_loss(model, **batch, num_items=len(batch["labels"]), **speed).backward()
        assert all(p.grad is None for p in model.parameters())
        optimizer.step()
    named = model.named_parameters()
    return {n: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach() for n, p in named}


def alone(kind, optimizer, steps, dtype=torch.float32, **options):
    model = build(kind, dtype)
    return train(model, optimizer(model, lr=1e-3, process_group=ALONE, **options), range(steps))


def equal_one_process():
    for kind in MODELS:
        wanted = alone(kind, SpectralAdafactor, 2, weight_decay=0.1)
        for tables, speed in ((False, {}), (True, {"pack": True, "micro_batch_size": 1})):
            model = shard(build(kind), tables)
            # This leaves the root's parameters gathered.
            with torch.no_grad():
                causal_lm_loss(model, **tiny.batch())
            optimizer = SpectralAdafactor(model, lr=1e-3, weight_decay=0.1)
            got = train(model, optimizer, range(2), MINE, keep_layers=0, **speed)
            torch.testing.assert_close(got, wanted, atol=2e-5, rtol=0)
    model = shard(build("tied"))
    got = train(model, LayerwiseSignSGD(model, lr=1e-3, reduce="mean"), range(2), MINE)
    assert tiny.share_apart(got, alone("tied", LayerwiseSignSGD, 2)) < 1e-3


def bfloat16_moves_alike():
    model, start = shard(build("tied", torch.bfloat16)), tiny.weights(build("tied", torch.bfloat16))
    got = train(model, SpectralAdafactor(model, lr=1e-3), range(1), MINE)
    wanted = alone("tied", SpectralAdafactor, 1, torch.bfloat16)
    moves = (
        torch.cat([(w[n] - start[n]).flatten() for n in w if "norm" not in n])
        for w in (got, wanted)
    )
    assert torch.cosine_similarity(*(move.float() for move in moves), 0) > 0.85


def one_rank_with_nan_stops_all():
    model = shard(build("untied"))
    optimizer = SpectralAdafactor(model)
    loss = causal_lm_loss(model, **tiny.batch(RANK)) * (torch.nan if RANK == 1 else 1)
    with pytest.warns(UserWarning, match="skipped"):
        loss.backward()
    assert not tiny.moved(train(model, optimizer, []), tiny.weights(build("untied")))
    assert optimizer.skipped_tensors == len(list(model.parameters()))


def what_cannot_work_raises():
    for kind in (SpectralAdafactor, LayerwiseSignSGD, ABSignSGD):
        optimizer = kind(model := build("tied"))
        shard(model)
        for call in (lambda m=model: causal_lm_loss(m, **tiny.batch()), optimizer.step):
            with pytest.raises(RuntimeError, match="after the last call to fully_shard"):
                call()
    with pytest.raises(ValueError, match='reduce="mean"'):
        LayerwiseSignSGD(shard(build("tied")))
    with pytest.raises(TypeError, match="fully_shard"):
        ABSignSGD(shard(build("tied")))
    with pytest.raises(ValueError, match="on the whole model too"):
        SpectralAdafactor(shard(build("tied"), root=False))
    with pytest.raises(ValueError, match="first axis"):
        by_columns = {"shard_placement_fn": lambda p: Shard(1)}
        linear = torch.nn.Linear(6, 6, bias=False)
        SpectralAdafactor(
            fully_shard(linear, mesh=dist.init_device_mesh("cpu", (SIZE,)), **by_columns)
        )


def resumes_on_another_number(folder):
    model = shard(build("untied"))
    optimizer = SpectralAdafactor(model, lr=1e-3)
    # Any step gives the state its shapes, which torch.distributed.checkpoint loads into.
    train(model, optimizer, range(2) if SIZE == 2 else [9], MINE)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if SIZE == 2:
        dcp.save(state, checkpoint_id=folder)
        return
    dcp.load(state, checkpoint_id=folder)
    optimizer.load_state_dict(state["optimizer"])
    got, wanted = train(model, optimizer, [2], MINE), alone("untied", SpectralAdafactor, 3)
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=0)


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*(falls back|cannot be split)")
    dist.init_process_group("gloo")
    RANK, SIZE = dist.get_rank(), dist.get_world_size()
    MINE, ALONE = slice(RANK, None, SIZE), [dist.new_group([n]) for n in range(SIZE)][RANK]
    equal_one_process()
    resumes_on_another_number(sys.argv[1])
    if SIZE == 2:
        bfloat16_moves_alike()
        one_rank_with_nan_stops_all()
        what_cannot_work_raises()
    dist.barrier()
    dist.destroy_process_group()
