"""Whether thalweg is right on this GPU, how fast it trains there, and how well it forecasts memory.

    python benchmarks/gpu.py [--device cuda:1] [--out FILE]      # under eight minutes
    python benchmarks/gpu.py --small                             # tiny shapes, on any device

Nothing is downloaded: the models have Llama's 1B and 8B shapes, and random weights. thalweg's step
is that of ``thalweg finetune``, placed by its planner. The baselines are plain ``transformers``
with its own loss: LoRA of rank 8 on every linear layer, and torch's fused AdamW, both in bf16.
"""

import argparse
import contextlib
import functools
import gc
import importlib.metadata
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from _shapes import hollow, random_model
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

from thalweg.errors import ThalwegError
from thalweg.finetune._build import build_strategy
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._model._load import choose_device
from thalweg.finetune._notices import Notices
from thalweg.finetune._planner._hardware import Hardware, is_out_of_memory
from thalweg.finetune._planner._placement import Placement, Workload
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._planner._shapes import ModelShapes
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.lm import Batching, causal_lm_loss
from thalweg.lm._kernels._gpu import liger_for
from thalweg.lm._kernels._varlen import takes_varlen
from thalweg.optim import SpectralAdafactor
from thalweg.optim._kernels._chooser import passes_for

GIB, BF16, LR = 2**30, torch.bfloat16, 1e-5
# The shapes and budgets in GiB, with the most telling first; a step's rows and their length; the
# side of the product that gives the matmul rate; and the shape that is checked against the CPU.
FULL = (
    [("8B", 80), ("1B", 80), ("8B", 24), ("1B", 24), ("1B", 8), ("8B", 8)],
    4,
    1024,
    8192,
    "small",
)
SMALL = [("tiny", 8)], 2, 32, 128, "tiny"
WARM_UP, REPEATS = 2, 5
# No run starts after this many seconds.
DEADLINE = 390
# The least cosine between a step on the device and on the CPU. bf16 rounds with other noise.
LEAST_COSINE = {"float32": 0.995, "bfloat16": 0.9}
Result = dict[str, Any]


def check(shape: str, device: torch.device) -> Result:
    """Take two steps on packed rows, on the device and on the CPU, and compare the weights."""
    ids = torch.randint(500, (4, 96), generator=torch.Generator().manual_seed(0))
    ids[:, :32] = ids[0, :32]
    labels, found = ids.where(torch.arange(96) > 40, -100), {}

    def moved(dtype: torch.dtype, place: torch.device) -> Tensor:
        model = random_model(shape, dtype, place)
        start, optimizer = (
            nn.utils.parameters_to_vector(model.parameters()),
            SpectralAdafactor(model, 1e-3),
        )
        for step in range(2):
            causal_lm_loss(model, ids, labels, pack=True, keep_logits=bool(step)).backward()
            optimizer.step()
        return (nn.utils.parameters_to_vector(model.parameters()) - start).detach().cpu().double()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for name in LEAST_COSINE:
            steps = (moved(getattr(torch, name), place) for place in (device, torch.device("cpu")))
            found[name] = float(torch.cosine_similarity(*steps, dim=0))
        heads = torch.ones(1, 8, 2, 64, dtype=BF16, device=device)
        fast = {
            "fused update": passes_for(heads).__name__.endswith("_fused"),
            "Liger": bool(liger_for(heads)),
            "variable-length attention": takes_varlen(heads, heads[:, :2], heads[:, :2]),
        }
    agrees = all(found[name] >= least for name, least in LEAST_COSINE.items())
    said = sorted({str(warning.message) for warning in caught})
    return {"agrees": agrees, "cosine": found, "fast_paths": fast, "warnings": said}


def timed(step: Callable[[], object], device: torch.device) -> list[float]:
    """Return the seconds of each step after the first few."""
    seconds = []
    for _ in range(WARM_UP + REPEATS):
        started = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds[WARM_UP:]


def matmul_rate(side: int, device: torch.device) -> float:
    """Return the FLOPs a second of large bf16 products."""
    left, right = torch.randn(2, side, side, device=device).to(BF16)
    seconds = timed(lambda: [(left @ right.T).shape for _ in range(20)], device)
    return 20 * 2 * side**3 / statistics.median(seconds)


def flops_a_token(shape: str, length: int) -> int:
    """Return the FLOPs of a forward and a backward pass over all weights, with none recomputed."""
    model = hollow(shape, BF16)
    weights = sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Linear))
    return 6 * (weights + len(model.model.layers) * model.config.hidden_size * length)


def ours(shape: str, budget: int, ids: Tensor, device: torch.device) -> Result:
    """Time the strategy that the planner picks for this budget."""
    options = {"memory": budget, "batch_size": len(ids), "optimizer": "spectral", "lr": LR}
    config, skeleton = (
        FinetuneConfig.from_arguments(model=shape, demo=True, **options),
        hollow(shape, BF16),
    )
    work = Workload(ModelShapes.of(skeleton), BF16, 2, (ids, ids), 1, Batching.expected(skeleton))
    placement = Placement.choose(config, Hardware.detect(device, config), work)
    placement.check_fits()
    if placement.moves_layers and 3 * skeleton.num_parameters() > psutil.virtual_memory().available:
        return {"not_run": "the host's memory is too small"}
    model = random_model(shape, BF16, torch.device("cpu") if placement.moves_layers else device)
    with contextlib.ExitStack() as held:
        strategy = build_strategy(model, device, placement, DistContext(), Notices(), held)
        strategy.start(Recipe(config, None, WARM_UP + REPEATS, None), fresh=True)
        steps, rows = [], list(ids.numpy())
        seconds = timed(lambda: steps.append(strategy.train_step(len(steps), rows, LR)), device)
    if any(step.skipped_tensors or not np.isfinite(step.loss) for step in steps):
        return {"not_run": "a gradient was not finite"}
    plan = strategy.placement.describe()
    how = {name: plan[name] for name in ("strategy", "micro_batch_size", "recomputed_layers")}
    return {"seconds": seconds, "forecast_bytes": plan["memory_bytes"]} | how


def _add_lora(model: nn.Module) -> list[Tensor]:
    """Give each linear layer an adapter in bf16, which is faster than peft's in float32."""
    adapters = []
    for layer in model.requires_grad_(False).model.layers.modules():
        if isinstance(layer, nn.Linear):
            down = layer.weight.new_empty(8, layer.in_features).normal_(std=0.02).requires_grad_()
            up = layer.weight.new_zeros(layer.out_features, 8).requires_grad_()
            layer.register_forward_hook(lambda _, x, out, a=down, b=up: out + x[0] @ a.T @ b.T)
            adapters += [down, up]
    return adapters


def baseline(lora: bool, shape: str, budget: int, ids: Tensor, device: torch.device) -> Result:
    """Time the fastest of a few usual settings that fits."""
    # The weights; and for AdamW their gradients and two moments, all in bf16.
    if (2 if lora else 8) * hollow(shape, BF16).num_parameters() > budget:
        return {"not_run": "does not fit"}
    model, ids, found = random_model(shape, BF16, device).train(), ids.to(device), []
    trained = _add_lora(model) if lora else list(model.parameters())
    optimizer = torch.optim.AdamW(trained, LR, fused=True)

    def step(size: int) -> None:
        for rows in ids.split(size):
            (model(rows, labels=rows, use_cache=False).loss * size / len(ids)).backward()
        optimizer.step()
        optimizer.zero_grad()

    for checkpointing in (False, True):
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for size in dict.fromkeys((len(ids), max(1, len(ids) // 2), 1)):
            optimizer.zero_grad()
            _start_afresh(device)
            with _suppress_out_of_memory():
                how = {"micro_batch_size": size, "gradient_checkpointing": checkpointing}
                found = timed(functools.partial(step, size), device)
            if found:
                return {"seconds": found} | how
    return {"not_run": "does not fit"}


@contextlib.contextmanager
def _suppress_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise


def _start_afresh(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def measure(
    job: Callable[..., Result], shape: str, budget: int, ids: Tensor, device: torch.device
) -> Result:
    """Run one job with the allocator held to the budget. A failure is a result too."""
    _start_afresh(device)
    if device.type == "cuda":
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, budget / total))
    try:
        result = job(shape, budget, ids, device)
    except (RuntimeError, ThalwegError) as error:
        return {"not_run": f"{type(error).__name__}: {str(error)[:300]}"}
    if "seconds" in result:
        result["tokens_per_second"] = ids.numel() / statistics.median(result["seconds"])
        result["peak_bytes"] = torch.cuda.max_memory_allocated() if device.type == "cuda" else None
    return result


def _line(run: Result) -> str:
    text = f"{run['model']:>4} in {run['budget_gib']:2} GiB  {run['method']:8}"
    if "not_run" in run:
        return f"{text} {run['not_run']}"
    text += f" {run['tokens_per_second']:8,.0f} tokens/s"
    if run["peak_bytes"]:
        text += f", peak {run['peak_bytes'] / GIB:.1f} GiB"
    if "forecast_bytes" in run:
        text += f", forecast {run['forecast_bytes'] / GIB:.1f} GiB, {run['strategy']}"
        text += f", {run['share_of_matmul_rate']:.0%} of the matmul rate"
    return text


def _versions() -> dict[str, str]:
    found = {}
    for name in ("thalweg", "torch", "transformers", "triton", "liger-kernel"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def main(arguments: list[str] | None = None) -> int:
    """Check, measure and save. Return 1 if the device and the CPU disagree."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", help="such as cuda:1; by default the first accelerator")
    parser.add_argument("--small", action="store_true", help="tiny shapes, on any device")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="default: gpu.json")
    parser.add_argument("--force", action="store_true", help="replace that file")
    given, began = parser.parse_args(arguments), time.monotonic()
    try:
        device = choose_device(given.device, 0)
    except ThalwegError as error:
        parser.error(str(error))
    if device.type != "cuda" and not given.small:
        parser.error("the full run needs a CUDA GPU; --small runs on any device")
    if given.out.exists() and not given.force:
        parser.error(f"{given.out} exists; give another --out, or --force")
    cases, rows, length, side, checked = SMALL if given.small else FULL
    name, card = device.type, float("inf")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        name, card = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1]

    results = {"version": 1, "device": name, "versions": _versions(), "small": given.small}
    results |= {"rows": rows, "length": length, "check": check(checked, device), "runs": []}
    results["matmul_flops_per_second"] = rate = matmul_rate(side, device)
    print(f"{name}: {rate / 1e12:.3g} TFLOP/s in bf16\n{json.dumps(results['check'], indent=1)}")
    ids = torch.randint(500, (rows, length), generator=torch.Generator().manual_seed(0))
    jobs = {
        "thalweg": ours,
        "LoRA": functools.partial(baseline, True),
        "AdamW": functools.partial(baseline, False),
    }
    for shape, gib in cases:
        for method, job in jobs.items():
            run: Result = {"model": shape, "budget_gib": gib, "method": method}
            # A card that is sold as 24 GB or 80 GB has a little less.
            if 0.9 * gib * GIB > card:
                run["not_run"] = "the card is smaller"
            elif time.monotonic() - began > DEADLINE:
                run["not_run"] = "out of time"
            else:
                run |= measure(job, shape, gib * GIB, ids, device)
            if method != "LoRA" and "seconds" in run:
                flops = run["tokens_per_second"] * flops_a_token(shape, length)
                run["share_of_matmul_rate"] = flops / rate
            results["runs"].append(run)
            results["seconds"] = time.monotonic() - began
            print(_line(run), flush=True)
            given.out.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    print(f"Saved {given.out}.")
    return int(not results["check"]["agrees"])


if __name__ == "__main__":
    sys.exit(main())
