"""Comparing a compressed backward pass with an exact one."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._plaintext import columns
from thalweg._torch import sink_of
from thalweg.errors import InputError
from thalweg.lowrank._layer import STATE
from thalweg.lowrank._packing import metered

_PARTS = 4


@dataclass(frozen=True)
class Audit:
    """What compression does to one batch's backward pass. ``str()`` gives a summary.

    Attributes:
        cosines: For each trained layer by name, in the model's order, the cosine between its
            weight's compressed gradient and the exact one. 1 is exact, and 0 is noise.
        ranks: The ranks of the bases that were used, as in :meth:`Instant.ranks`.
        exact_bytes: The bytes that the exact pass saved for backward, excluding parameters.
        compressed_bytes: The bytes that the compressed pass saved for backward.
        exact_seconds: The time of one exact backward pass.
        compressed_seconds: The time of one compressed backward pass.
        in_sample: Whether the bases were fitted on this same batch, which makes the cosines
            optimistic.
    """

    cosines: dict[str, float]
    ranks: dict[str, tuple[int | None, int | None]]
    exact_bytes: int
    compressed_bytes: int
    exact_seconds: float
    compressed_seconds: float
    in_sample: bool

    def __str__(self) -> str:
        names, parts = list(self.cosines), min(_PARTS, len(self.cosines))
        rows = [("layers from", "median cosine", "worst")]
        for part in range(parts):
            run = names[len(names) * part // parts : len(names) * (part + 1) // parts]
            values = [self.cosines[name] for name in run]
            rows.append((run[0], f"{statistics.median(values):.2f}", f"{min(values):.2f}"))
        sizes = (f"{size / 2**20:,.1f} MiB" for size in (self.exact_bytes, self.compressed_bytes))
        costs = [("", "exact", "compressed"), ("saved for backward", *sizes)]
        costs.append(
            ("backward", f"{self.exact_seconds:.3f} s", f"{self.compressed_seconds:.3f} s")
        )
        caveat = "\nThe bases were fitted on this same batch, so training will do worse."
        return f"{columns(rows)}\n\n{columns(costs)}{caveat if self.in_sample else ''}"


@dataclass(frozen=True)
class Pass:
    """One backward pass: the layers' weight gradients, its saved bytes and its seconds."""

    gradients: dict[str, Tensor]
    saved: int
    seconds: float


def measure(exact: Pass, compressed: Pass, ranks: dict[str, Any], *, in_sample: bool) -> Audit:
    """Return how two passes differ."""
    cosines = {}
    for name, wanted in exact.gradients.items():
        if wanted.any():
            a, b = (_unit(gradient) for gradient in (wanted, compressed.gradients[name]))
            cosines[name] = float(a @ b)
    costs = exact.saved, compressed.saved, exact.seconds, compressed.seconds
    return Audit(cosines, ranks, *costs, in_sample)


def _unit(gradient: Tensor) -> Tensor:
    flat = gradient.flatten().to(torch.promote_types(gradient.dtype, torch.float32))
    # Dividing by the largest entry first keeps the squares of a tiny gradient from underflowing.
    flat = flat / flat.abs().max().clamp(min=torch.finfo(flat.dtype).tiny)
    return flat / flat.square().sum().sqrt().clamp(min=1)


@contextlib.contextmanager
def isolated_passes(model: nn.Module) -> Iterator[Callable[..., Pass]]:
    """Yield a function that runs a pass, always from the same buffers and random state."""
    layers = {name: module for name, module in model.named_modules() if _is_layer(module)}
    weights = {name: module.get_parameter("weight") for name, module in layers.items()}
    # causal_lm_loss would pass these gradients to their optimizer, which would then apply them.
    wanted = set(weights.values())
    deferred = [p for p in model.parameters() if p.requires_grad and sink_of(p) and p not in wanted]
    buffers, device = {b: b.clone() for b in model.buffers()}, next(model.parameters()).device

    def run(closure: Callable[[], Tensor], *, exact: bool = False) -> Pass:
        devices = [] if device.type == "cpu" else [device]
        try:
            with torch.random.fork_rng(devices, device_type=device.type), torch.enable_grad():
                with metered(model, packs=not exact) as saved:
                    loss = closure()
                size, started = sum(saved.values()), _now(device)
                found = _gradients(loss, [p for p in model.parameters() if p.requires_grad])
                seconds = _now(device) - started
        finally:
            for buffer, value in buffers.items():
                buffer.detach().copy_(value)
        return Pass(
            {n: found[w] for n, w in weights.items() if found.get(w) is not None}, size, seconds
        )

    try:
        for parameter in deferred:
            parameter.requires_grad_(False)
        yield run
    finally:
        for parameter in deferred:
            parameter.requires_grad_(True)


def _is_layer(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or weight.ndim < 2 or isinstance(module, nn.Embedding):
        return False
    return sink_of(weight) is None or STATE in vars(module)


def _gradients(loss: Tensor, parameters: list[Any]) -> dict[Tensor, Any]:
    """Return the gradients, bypassing ``.grad`` and its hooks where possible."""
    if not _is_reentrant(loss):
        found = torch.autograd.grad(loss, parameters, allow_unused=True)
        return dict(zip(parameters, found, strict=True))
    if any(map(sink_of, parameters)):
        raise InputError(
            "Under a sign optimizer, audit needs checkpointing with use_reentrant=False."
        )
    earlier = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        loss.backward()
        return {parameter: parameter.grad for parameter in parameters}
    finally:
        for parameter, gradient in zip(parameters, earlier, strict=True):
            parameter.grad = gradient


def _is_reentrant(loss: Tensor) -> bool:
    """Whether the graph has the kind of checkpoint that only ``backward()`` can go through."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
    return False


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
