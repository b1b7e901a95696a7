"""A federated least-squares problem that one point solves, and the baselines of FedExProx.

Every method here moves the error ``e = x - x*`` by ``M e``, the mean of its clients' steps, for a
symmetric matrix ``M``. So the rounds of a constant step follow from the eigenvalues of ``M``.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from thalweg.distributed import FedExProx, LeastSquaresClient

CLIENTS, ACCURACY = 10, 1e-3
ADAM_RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
MOMENTUM_SETTINGS = tuple(
    itertools.product((1, 2, 3, 4, 6, 8, 11, 16), (0.5, 0.7, 0.8, 0.85, 0.9, 0.95))
)
# From the mean of the clients' steps and the round, counted from 1, to the server's step.
Server = Callable[[np.ndarray, int], np.ndarray]


class KernelDigits:
    """Odd or even, on a square root of the kernel ``(1 + X X^T / 4)^2`` of a few digits.

    Attributes:
        clients: Ten of them, with the rows sorted by digit.
        solution: The point that fits every row.
        steepest: The largest smoothness of a client.
    """

    def __init__(self, count: int = 200, *, first: int = 0) -> None:
        from sklearn.datasets import load_digits

        pixels, digits = (part[first : first + count] for part in load_digits(return_X_y=True))
        order = np.argsort(digits, kind="stable")
        pixels, targets = (pixels - pixels.mean(0))[order] / 16, 1.0 - digits[order] % 2 * 2
        values, vectors = np.linalg.eigh((1 + pixels @ pixels.T / 4) ** 2)
        # This root makes the mean Hessian diagonal, which is the best case for FedAdam.
        rows = vectors * np.sqrt(values)
        self.solution = np.linalg.solve(rows, targets)
        shards = zip(np.split(rows, CLIENTS), np.split(targets, CLIENTS), strict=True)
        self.clients = [LeastSquaresClient(*shard) for shard in shards]
        self.steepest = max(client.smoothness for client in self.clients)
        self._curvatures = np.concatenate([client.curvatures for client in self.clients])
        self._directions = np.concatenate([client.directions for client in self.clients])

    def error(self, x: np.ndarray) -> float:
        """Return the distance to the solution, as a share of that from zero."""
        return float(np.linalg.norm(x - self.solution) / np.linalg.norm(self.solution))

    def operator(self, gamma: float, local_steps: float = math.inf) -> np.ndarray:
        """Return ``M`` for gradient steps on the prox. An infinite ``gamma`` is FedAvg."""
        curvatures = self._curvatures + 1 / gamma
        left = (1 - curvatures / (self.steepest + 1 / gamma)) ** local_steps
        shares = self._curvatures / curvatures * (1 - left)
        return self._directions.T * shares @ self._directions / CLIENTS

    def constant_rounds(self, operator: np.ndarray, alpha: float | None = None) -> int:
        """Return the rounds that a constant server step needs; by default the fastest such step."""
        values, vectors = np.linalg.eigh(operator)
        factors = np.abs(1 - values * (alpha or 2 / (values[0] + values[-1])))
        start = self.solution @ vectors / np.linalg.norm(self.solution)
        return bisect.bisect_left(
            range(10**9), -ACCURACY, key=lambda t: -float(np.linalg.norm(factors**t * start))
        )

    def server_rounds(self, operator: np.ndarray, server: Server, most: int) -> int | None:
        """Return the rounds of a server with state, or None if ``most`` are too few."""
        x = np.zeros_like(self.solution)
        for done in range(1, most + 1):
            x -= server(operator @ (x - self.solution), done)
            if not ACCURACY < (error := self.error(x)) < 1e9:
                return done if error <= ACCURACY else None
        return None

    def tuned_rounds(self, operator: np.ndarray, servers: Iterable[Server], most: int) -> int:
        """Return the fewest rounds of any of the servers; ``most + 1`` if none converges."""
        fewest = most + 1
        for server in servers:
            fewest = self.server_rounds(operator, server, fewest - 1) or fewest
        return fewest

    def solver_rounds(self, most: int, **options: Any) -> int | None:
        """Return the rounds of the shipped solver, or None if ``most`` are too few."""
        start = torch.zeros(len(self.solution), dtype=torch.float64)
        solver = FedExProx(self.clients, start, **options)
        for done in range(1, most + 1):
            solver.step()
            if self.error(solver.x.numpy()) <= ACCURACY:
                return done
        return None


def server_momentum(rate: float, momentum: float) -> Server:
    """Return FedAvgM's server."""
    velocity = np.zeros(())

    def server(mean: np.ndarray, done: int) -> np.ndarray:
        nonlocal velocity
        velocity = momentum * velocity + mean
        return rate * velocity

    return server


def server_adam(rate: float) -> Server:
    """Return FedAdam's server, with Flower's defaults and its count of the rounds."""
    first = second = np.zeros(())

    def server(mean: np.ndarray, done: int) -> np.ndarray:
        nonlocal first, second
        first, second = 0.9 * first + 0.1 * mean, 0.99 * second + 0.01 * mean**2
        unbiased = rate * math.sqrt(1 - 0.99 ** (done + 1)) / (1 - 0.9 ** (done + 1))
        return unbiased * first / (np.sqrt(second) + 1e-3)

    return server
