"""EControl beside DDP and its PowerSGD hook, on two ranks, to the same gap.

    python benchmarks/econtrol.py [PART ...]

    bytes      tunes each rate, then counts steps and bytes
    loopback   times those runs with no limit on the link
    step       times a step and its top-k at 4.2M weights
    link       times the runs at 10 Mbit/s (as root)
    feedback   a small network under each feedback and compressor (needs mlxtend)
    hook       that network under Adam and DDP, beside PowerSGD (needs mlxtend)

The task of the first four is softmax with an l1 penalty on Fashion-MNIST (Debian's
dataset-fashion-mnist), sorted by label. It needs Linux, which counts the bytes.
"""

import gzip
import json
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from _compressed_network import feedbacks, hooks
from _links import bytes_written, on_two_ranks, slow_link
from _measure import Rows, in_turn, run_parts, scaled
from figures import load
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from thalweg.distributed import L1, EControl, RandK, ScaledSign, TopK
from thalweg.distributed._compressors import largest
from thalweg.verify import _softmax, _vision
from thalweg.verify._softmax import SparseSoftmax

GAP, PENALTY, BATCH, EVERY, MOST = 0.03, 1e-3, 128, 20, 4000
RATES, SEEDS = (1.0, 0.5, 2.0, 0.25, 4.0), range(1, 6)
DDP, POWER, AVERAGING = "DDP all-reduce", "PowerSGD hook, rank 1", "DDP, with dual averaging"
PEERS = {DDP: 0, POWER: 1, "PowerSGD hook, rank 2": 2, AVERAGING: 0}
OURS = {
    "EControl, TopK(0.02)": (TopK(0.02), "econtrol"),
    "EControl, ScaledSign": (ScaledSign(), "econtrol"),
    "classic, TopK(0.02)": (TopK(0.02), "classic"),
    "classic, ScaledSign": (ScaledSign(), "classic"),
}
TIMED = [DDP, POWER, *list(OURS)[:3]]


def fashion(steps: int) -> SparseSoftmax:
    """Return the problem on the first 4,000 test images."""
    pixels, labels = (
        np.frombuffer(gzip.decompress((_vision._DEBIAN / name).read_bytes()), np.uint8)
        for name in ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz")
    )
    rows = torch.tensor(pixels[16:].reshape(-1, 784)[:4000] / 255)
    return SparseSoftmax(rows, torch.tensor(labels[8:4008]).long(), PENALTY, steps=steps)


def build(name: str, lr: float, model: torch.nn.Linear) -> tuple[Callable, Callable]:
    """Return the forward pass and the step of a method."""
    if name in OURS:
        compressor, feedback = OURS[name]
        options = {"compressor": compressor, "feedback": feedback, "prox": L1(PENALTY)}
        return model, EControl(model.parameters(), lr=lr, **options).step
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    if rank := PEERS[name]:
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    method = _softmax.dual_averaging if name == AVERAGING else _softmax.proximal_sgd
    step = method(model.weight.detach(), lr, PENALTY, 1)
    return wrapped, lambda: step(model.weight.grad[None])


def train(problem: SparseSoftmax, name: str, lr: float, seed: int, steps: int, watch: bool) -> dict:
    """Train for ``steps``, or with ``watch`` until the gap is reached. Set-up counts too."""
    model = torch.nn.Linear(784, 10, bias=False)
    torch.nn.init.zeros_(model.weight)
    batches = problem.batches(2, BATCH, seed, sorted_=True)
    dist.barrier()
    written, started = bytes_written(), time.perf_counter()
    forward, step = build(name, lr, model)
    for done in range(1, steps + 1):
        rows, model.weight.grad = next(batches)[dist.get_rank()], None
        logits = forward(problem.rows[rows])
        torch.nn.functional.cross_entropy(logits, problem.labels[rows]).backward()
        step()
        if watch and done % EVERY == 0:
            gap = problem.value(model.weight.detach()) - problem.best
            if not gap > GAP:
                break
    found = {"seconds": time.perf_counter() - started, "bytes": bytes_written() - written}
    found["gap"] = problem.value(model.weight.detach()) - problem.best
    return found | {"steps": done, "density": _softmax.density(model.weight)}


def _progress(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, file=sys.stderr)


def count() -> Rows:
    """On a rank: tune every method on one seed, and run it on five others."""
    problem, results = fashion(3000), []
    optimum = {"optimum": problem.best, "optimum's density": problem.best_density}
    for name in [*PEERS, *OURS]:
        fewest, best = MOST, RATES[0]
        for lr in RATES:
            trial = train(problem, name, lr, 0, fewest, watch=True)
            if trial["gap"] <= GAP:
                fewest, best = trial["steps"], lr
        runs = [train(problem, name, best, seed, MOST, watch=True) for seed in SEEDS]
        found = {key: [run[key] for run in runs] for key in ("steps", "bytes", "gap", "density")}
        results.append({"": name, "lr": best} | found | optimum)
        _progress(f"{name}: lr {best}")
    return results


def clock() -> Rows:
    """On a rank: repeat the counted runs in turn, without looking at the gap on the way."""
    saved, problem = load("econtrol", "bytes").named(), fashion(0)
    problem.best, seconds = saved[DDP]["optimum"], {name: [] for name in TIMED}
    for name in TIMED:
        train(problem, name, 0.1, 0, 5, watch=False)
    for turn, seed in enumerate(SEEDS):
        for name in TIMED[:: (-1) ** turn]:
            lr, steps = saved[name]["lr"], saved[name]["steps"][turn]
            run = train(problem, name, lr, seed, steps, watch=False)
            if run["gap"] > GAP:
                sys.exit(f"{name} did not reach the gap. Run the bytes part on this machine first.")
            seconds[name].append(run["seconds"])
            _progress(f"{name}: {run['seconds']:.2f} s")
    return [{"": name, "seconds": taken} for name, taken in seconds.items()]


def link() -> Rows:
    """The seconds to the gap, on a slow link."""
    with slow_link("10mbit") as ends:
        return on_two_ranks(__file__, "clock", ends)


def step_time() -> Rows:
    """The time of one process's step, and of its selection, on one thread."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    size, row = 4_200_000, torch.randn(1, 4_200_000)
    jobs = {"top 1%, ours": lambda: largest(row, size // 100)}
    jobs["top 1%, torch.topk"] = lambda: row.abs().topk(size // 100, sorted=False)
    for compressor in (TopK(0.01), RandK(0.01), ScaledSign()):
        weights = torch.zeros(size)
        weights.grad = row[0]
        options = {"compressor": compressor, "feedback": "econtrol", "prox": L1(PENALTY)}
        optimizer = EControl([weights], lr=0.1, **options)
        jobs[f"step, {compressor}"] = optimizer.step
    return [{"": name, "ms": scaled(taken, 1000)} for name, taken in in_turn(jobs, 15).items()]


if __name__ == "__main__":
    if len(sys.argv) == 4 and sys.argv[1] in ("count", "clock", "hooks"):
        job, rank, folder = sys.argv[1:]
        dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
        outcome = {"count": count, "clock": clock, "hooks": hooks}[job]()
        if rank == "0":
            print(json.dumps(outcome))
        dist.barrier()
        dist.destroy_process_group()
    else:
        parts = {"bytes": lambda: on_two_ranks(__file__, "count")}
        parts["loopback"] = lambda: on_two_ranks(__file__, "clock")
        parts |= {"feedback": feedbacks, "hook": lambda: on_two_ranks(__file__, "hooks")}
        run_parts("econtrol", parts | {"step": step_time, "link": link})
