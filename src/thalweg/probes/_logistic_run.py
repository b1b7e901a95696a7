"""The run behind the implicit-bias probe: any torch optimizer on the logistic loss, from 0."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from scipy import special

from thalweg.errors import InputError, TrainingError

# The square of a gradient at this margin, exp(-500), is still far above float64's least number.
_FAR, _NO_EPS = 250.0, 1e-300


def train(
    rows: np.ndarray,
    build: Callable[[list[Any]], Any],
    *,
    size: int,
    steps: int,
    order: str,
    decay: float,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the last weights, those halfway there, and the number of steps."""
    weight = torch.nn.Parameter(torch.zeros(rows.shape[1], dtype=torch.float64, device="cpu"))
    optimizer, batch = _optimizer(build, weight), rows

    def closure() -> float:
        # Read anew each time, since an optimizer such as SAM may point the weight elsewhere.
        products = batch @ weight.detach().numpy()
        weight.grad = torch.from_numpy(special.expit(-products) @ batch / -len(batch))
        return -float(special.log_expit(products).sum()) / len(batch)

    rates = [float(group["lr"]) for group in optimizer.param_groups]
    # The end is not known beforehand, so weights are kept at steps that lie 2% apart.
    kept, due, epoch = {0: np.zeros(rows.shape[1])}, 1.0, max(1, len(rows) // size)
    batches = _batches(rows, size, order, seed)
    for step in range(1, steps + 1):
        batch = next(batches)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * step**-decay
        optimizer.step(closure)
        if step >= due or step == steps // 2:
            kept[step], due = weight.detach().numpy().copy(), 1.02 * step
        if step % epoch == 0 and not (rows @ weight.detach().numpy()).min() <= _FAR:
            break
    if not weight.isfinite().all():
        raise TrainingError(
            f"The weights are not finite after {step} steps: lower the learning rate."
        )
    return weight.detach().numpy(), kept[min(kept, key=lambda at: abs(at - step // 2))], step


def _optimizer(build: Callable[[list[Any]], Any], weight: torch.Tensor) -> torch.optim.Optimizer:
    optimizer: Any = build([weight]) if callable(build) else None
    groups = getattr(optimizer, "param_groups", [])
    if not any(parameter is weight for group in groups for parameter in group["params"]):
        raise InputError(
            "optimizer must build a torch optimizer from the parameters that it is given, as "
            "lambda params: torch.optim.Adam(params, 0.1) does."
        )
    for group in groups:
        if isinstance(eps := group.get("eps"), float):
            group["eps"] = _NO_EPS
        elif isinstance(eps, tuple):
            # Adafactor's second eps is a lower bound on the step, and not part of the denominator.
            group["eps"] = (_NO_EPS**0.5, *eps[1:])
    return optimizer


def _batches(rows: np.ndarray, size: int, order: str, seed: int) -> Iterator[np.ndarray]:
    if size >= (count := len(rows)):
        yield from itertools.repeat(rows)
    if order == "cyclic":
        ring = np.vstack([rows, rows[:size]])
        yield from (ring[start % count :][:size] for start in itertools.count(0, size))
    generator = np.random.default_rng(seed)
    while True:
        shuffled = rows[generator.permutation(count)]
        yield from (shuffled[start : start + size] for start in range(0, count - size + 1, size))
