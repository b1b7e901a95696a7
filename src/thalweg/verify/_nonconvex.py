"""Clients whose losses are not convex, but meet the Polyak-Łojasiewicz condition.

The loss of a residual r is ``r² + 3 sin² r`` (Karimi, Nutini and Schmidt, 2016), whose curvature
runs from -4 to 8. There are fewer rows than weights, so one point fits all clients.
"""

import statistics

import numpy as np
import torch
from torch import Tensor

from thalweg.distributed import FedExProx

DECADES = (4, 8, 12)
_CLIENTS, _ROWS, _WEIGHTS, _MOST, _LOCAL_STEPS = 10, 2, 50, 3000, 12


class WavyClient:
    """A client with a few rows."""

    min_value = 0.0

    def __init__(self, rows: np.ndarray, targets: np.ndarray) -> None:
        self.rows, self.targets = rows, targets
        self.smoothness = 8 * float(np.linalg.norm(rows, 2)) ** 2

    def value(self, x: Tensor) -> float:
        """Return the loss."""
        residuals = self.rows @ x.numpy() - self.targets
        return float(np.sum(residuals**2 + 3 * np.sin(residuals) ** 2))

    def prox(self, x: Tensor, gamma: float) -> Tensor:
        """Return the proximal point, which is unique for ``gamma`` up to ``1 / smoothness``."""
        z = start = x.numpy()
        for _ in range(_LOCAL_STEPS):
            residuals = self.rows @ z - self.targets
            slope = (2 * residuals + 3 * np.sin(2 * residuals)) @ self.rows
            z = z - (gamma * slope + z - start) / (1 + gamma * self.smoothness / 4)
        return torch.from_numpy(z)


def rounds_by_decade(alpha: float | str) -> list[int | None]:
    """Return the rounds until the loss has fallen by each of ``DECADES``; None if it never did."""
    generator = np.random.default_rng(0)
    shape = (_CLIENTS, _ROWS)
    rows, targets = generator.normal(size=(*shape, _WEIGHTS)), generator.uniform(-5, 5, shape)
    clients = [WavyClient(*own) for own in zip(rows, targets, strict=True)]
    gamma = 1 / max(client.smoothness for client in clients)
    solver = FedExProx(clients, torch.zeros(_WEIGHTS).double(), gamma=gamma, alpha=alpha)
    losses: list[float] = []
    while len(losses) <= _MOST and not (losses and losses[-1] <= losses[0] / 10 ** DECADES[-1]):
        losses.append(statistics.fmean(client.value(solver.x) for client in clients))
        solver.step()
    reached = [np.flatnonzero(np.array(losses) <= losses[0] / 10**fall) for fall in DECADES]
    return [int(rounds[0]) if len(rounds) else None for rounds in reached]
