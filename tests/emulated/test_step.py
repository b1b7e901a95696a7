"""A step on a device gives the CPU's weights, and never makes the host wait."""

import copy
import io
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import emulated, tiny
from tests.emulated import device
from tests.lm.test_batching import EXPERTS, gradients, ragged
from thalweg.lm import causal_lm_logps, causal_lm_loss
from thalweg.optim import LayerwiseSignSGD, SpectralAdafactor
from thalweg.optim._memory import device_update_bytes

DEVICES = {"like CUDA": {"kernels": True}, "like MPS": {"apple": True}}


def on_the_host(seed):
    """Six rows with a shared prefix, and of two lengths."""
    ids = torch.randint(300, (6, 32), generator=torch.Generator().manual_seed(seed))
    ids[:, :10] = ids[0, :10]
    labels = ids.where(torch.arange(32) > 11, -100)
    labels[::3, 25:] = -100
    return ids, labels


def step(model, optimizer, number, rows=slice(None), **speed):
    ids, labels = (part[rows] for part in on_the_host(number))
    causal_lm_loss(model, ids, labels, num_items=len(ids), pack=True, **speed).backward()
    optimizer.step()


def assert_moved_alike(model, twin, start, tolerance):
    for name, wanted in tiny.weights(twin).items():
        gap = model.get_parameter(name).cpu().float() - wanted.cpu().float()
        assert gap.norm() <= tolerance * (wanted.cpu() - start[name].cpu()).norm(), name


def language_models():
    experts = EXPERTS | {"experts_implementation": "batched_mm"}
    for family, options in (("gemma3_text", {"pad_token_id": 5}), ("qwen3_moe", experts)):
        model = tiny.model(family, layers=1, vocabulary=1100, **options)
        twin, start = copy.deepcopy(model).cpu(), tiny.weights(model)
        pairs = [(m, SpectralAdafactor(m, 1e-3, weight_decay=0.1)) for m in (model, twin)]
        for number in range(3):
            for pair in pairs:
                step(*pair, number, keep_logits=number == 1)
            if number == 1:
                # Each goes on from the other's state.
                torch.save([optimizer.state_dict() for _, optimizer in pairs], file := io.BytesIO())
                states = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
                for (_, optimizer), state in zip(pairs, states[::-1], strict=True):
                    optimizer.load_state_dict(state)
        assert_moved_alike(model, twin, start, 0.02)


def steps_of(gradients, place):
    weight = nn.Parameter(torch.zeros(gradients[0].shape, device=place))
    optimizer, moves = SpectralAdafactor(nn.ParameterList([weight]), lr=1.0), []
    for gradient in gradients:
        weight.detach().zero_()
        weight.backward(gradient.to(place, copy=True))
        optimizer.step()
        moves.append(weight.detach().cpu().clone())
    return moves, optimizer.skipped_tensors


def hard_gradients():
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    def spectrum(rows, columns, decay):
        values = decay ** torch.arange(min(rows, columns))
        return draw(rows, len(values)) * values @ draw(len(values), columns)

    few_columns = draw(200, 130) * (torch.arange(130) < 5)
    cases = {
        "steep": [spectrum(300, 140, 0.8) for _ in range(2)],
        "wide, tiny": [1e-8 * spectrum(70, 2100, 0.95)],
        "one token, huge": [1e8 * draw(96, 1) @ draw(1, 64)],
        "few columns": [few_columns],
        "too narrow to cut": [draw(3, 50), draw(3, 50)],
        "convolution": [draw(24, 4, 3, 3)],
        "zero first": [torch.zeros(40, 24), draw(40, 24)],
        "not finite": [
            draw(40, 24),
            torch.full((40, 24), math.nan),
            1e30 * draw(40, 24),
            draw(40, 24),
        ],
        "vector": [torch.full((9,), math.inf), draw(9), draw(9)],
        "idle expert": [draw(3, 16, 40) * torch.tensor([1, 0, 1])[:, None, None]],
    }
    for name, given in cases.items():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*non-finite")
            (ours, skipped), (theirs, wanted) = steps_of(given, "emu"), steps_of(given, "cpu")
        assert skipped == wanted, name
        for got, move in zip(ours, theirs, strict=True):
            assert (got - move).norm() <= 0.03 * move.norm(), (
                name,
                (got - move).norm() / move.norm(),
            )
    # A basis that a poor gradient has emptied fills up again.
    ruled = draw(200, 130) + draw(200, 20) @ draw(20, 130)
    last = steps_of([few_columns, ruled, ruled, ruled], "emu")[0][-1]
    assert torch.linalg.matrix_norm(last, 2) < 2.2 * math.sqrt(200)


def no_wait():
    for kind in (SpectralAdafactor, LayerwiseSignSGD):
        model = tiny.model("qwen3", layers=1, head_dim=8).bfloat16()
        optimizer = kind(model)
        step(model, optimizer, 0)
        before = tiny.weights(model)
        with device.watch() as seen:
            step(model, optimizer, 1, micro_batch_size=3, keep_layers=0)
        assert not seen.waits, seen.waits
        assert tiny.moved(before, tiny.weights(model)) >= {n for n in before if "norm" not in n}
        # A loss that is not finite moves nothing, and is counted.
        before, batch = tiny.weights(model), tiny.batch()
        (causal_lm_loss(model, **batch) * math.nan).backward()
        optimizer.step()
        with pytest.warns(UserWarning, match="non-finite"):
            assert optimizer.skipped_tensors == len(before)
        assert not tiny.moved(before, tiny.weights(model))
        optimizer.close()
    with device.watch() as scoring:
        causal_lm_logps(model, *on_the_host(0), pack=True).sum().backward()
    assert not scoring.waits, scoring.waits
    return {name for name, _ in seen.launches}


def packed_rows_in_bfloat16():
    model, (ids, labels) = tiny.model(layers=1).bfloat16(), ragged(0)
    twin = copy.deepcopy(model).cpu().float()
    wanted = gradients(twin, twin(ids.cpu(), labels=labels.cpu()).loss)[1]
    loss = causal_lm_loss(model, ids, labels, pack=True, micro_batch_size=3, keep_layers=0)
    # A second backward pass through the same graph finds nothing overwritten.
    loss.backward(retain_graph=True)
    for name, gradient in gradients(model, loss)[1].items():
        assert (gradient.cpu() - wanted[name]).norm() < 0.05 * wanted[name].norm(), name


def dropout_is_replayed():
    model, found = tiny.model("gpt2", layers=2).train(), []
    for keep in (0, 2):
        torch.manual_seed(0)
        found.append(gradients(model, causal_lm_loss(model, **tiny.batch(), keep_layers=keep))[1])
        found[-1]["next"] = torch.rand(3, device="emu")
    assert not tiny.moved(*found)


def all_checks():
    warnings.filterwarnings("error", ".*failed its check")
    for check in (language_models, hard_gradients, packed_rows_in_bfloat16, dropout_is_replayed):
        check()
    return no_wait()


@pytest.mark.parametrize("kind", DEVICES)
def test_a_step_equals_the_cpus_and_does_not_wait(kind):
    launched = emulated.call(all_checks, **DEVICES[kind])
    assert ("step" in launched) == (emulated.HAS_TRITON and kind == "like CUDA")


def peaks_of_the_update():
    model = tiny.model(layers=1, width=512, vocabulary=8192).bfloat16()
    layer, found = list(model.model.layers[0].parameters()), []
    sizes = {"layer": sum(p.numel() for p in layer), "matrix": max(p.numel() for p in layer)}
    bound = device_update_bytes(**sizes, sides=sum(sum(p.shape) for p in layer), width=512, held=2)
    weights = device.memory.live
    for kind in (LayerwiseSignSGD, SpectralAdafactor):
        optimizer = kind(model)
        with device.watch():
            causal_lm_loss(model, **tiny.batch(rows=1, length=6)).backward()
            optimizer.step()
        found.append((device.memory.peak - weights) / bound)
    return found


def test_the_updates_memory_is_within_its_forecast():
    shares = emulated.call(peaks_of_the_update)
    assert 0.5 < max(shares) <= 1, shares


def replicas():
    rank, found = dist.get_rank(), []
    alone = [dist.new_group([one]) for one in range(2)][rank]
    for kind, options in ((SpectralAdafactor, {}), (LayerwiseSignSGD, {"reduce": "mean"})):
        model, twin = tiny.model(layers=2), tiny.model(layers=2).cpu()
        start, optimizer = tiny.weights(model), kind(model, 1e-3, **options)
        reference = kind(twin, 1e-3, process_group=alone)
        for number in range(2):
            with device.watch() as seen:
                step(model, optimizer, number, slice(rank, None, 2))
            step(twin, reference, number)
        assert_moved_alike(model, twin, start, 0.05)
        found.append((seen.collectives.total(), seen.waits.total()))
    step(model, LayerwiseSignSGD(model, 1e-3), 2, slice(rank, None, 2))
    mine = torch.cat([p.detach().flatten() for p in model.parameters()])
    dist.broadcast(first := mine.clone(), 0)
    assert torch.equal(mine, first)
    return found


def test_replicas_average_a_layer_in_one_collective():
    # Two layers, the last norm and the table; the sign rule also agrees on what is finite.
    assert emulated.call(replicas, ranks=2) == [(4, 0), (8, 0)]
