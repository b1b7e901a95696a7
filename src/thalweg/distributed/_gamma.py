"""The curvature of FedExProx's server problem, and the gamma that minimises training time."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from thalweg._checks import check_integer, check_number
from thalweg.distributed._clients import LeastSquaresClient
from thalweg.errors import InputError

_CANDIDATES = 64
# Below this cost ratio, the model predicts a small gain that whole local steps do not deliver.
_LEAST_RATIO = 2


@dataclass(frozen=True)
class GammaPlan:
    """The result of :func:`plan_gamma`. A value that cannot be computed is None.

    Attributes:
        gamma: The proximal step, ``1 / mu`` in FedProx's terms. 0 means: use gradient descent.
        alpha: The constant server step that goes with it.
        condition: The condition number of the server's problem. The number of rounds grows in
            proportion.
        speedup: The predicted time of gradient descent divided by that of this plan.
    """

    gamma: float
    alpha: float | None
    condition: float | None
    speedup: float | None


class Envelope:
    """The mean of the clients' Moreau envelopes, whose Hessian is ``mean H (I + gamma H)^-1``.

    Attributes:
        steepest: The largest smoothness of any client.
        exact: Whether all are least squares, so that the eigenvalues are known and not bounded.
    """

    def __init__(self, clients: Sequence[Any], sampled: int, purpose: str) -> None:
        require(clients, "smoothness", purpose)
        for number, client in enumerate(clients):
            check_number(f"The smoothness of client {number}", client.smoothness)
        self._each, self._sampled = [float(c.smoothness) for c in clients], sampled
        self.steepest = max(self._each)
        if self.steepest == 0:
            raise InputError(f"{purpose} needs a client whose smoothness is above 0.")
        self.exact = all(isinstance(client, LeastSquaresClient) for client in clients)
        if self.exact:
            self._reduce(clients)

    def _reduce(self, clients: Sequence[LeastSquaresClient]) -> None:
        """Keep the clients' directions in a basis of their span, where no eigenvalue is zero."""
        if len(widths := {client.directions.shape[1] for client in clients}) > 1:
            raise InputError(f"The clients differ in their number of columns: {sorted(widths)}.")
        stacked = torch.cat([client.directions.cpu().double() for client in clients])
        self._curvatures = torch.cat([client.curvatures.cpu().double() for client in clients])
        scaled = stacked * self._curvatures.sqrt()[:, None]
        _, values, basis = torch.linalg.svd(scaled, full_matrices=False)
        rounding = max(torch.finfo(client.directions.dtype).eps for client in clients)
        # The second bound is what an eigenvalue in float64 can still tell from zero.
        least = values[0] * max(4 * rounding, 1e-7)
        self._rows = stacked @ basis[values > least].T

    def bounds(self, gamma: float) -> tuple[float, float]:
        """Return ``L_gamma,S``, and the least eigenvalue that is not zero (0 if unknown)."""
        count, sampled = len(self._each), self._sampled
        if self.exact:
            weights = self._curvatures / (1 + gamma * self._curvatures) / count
            values = torch.linalg.eigvalsh(self._rows.T * weights @ self._rows)
            whole, least = float(values[-1]), float(values[0])
        else:
            whole, least = statistics.fmean(one / (1 + gamma * one) for one in self._each), 0.0
        if sampled == count:
            return whole, least
        alone = (count - sampled) / (sampled * (count - 1))
        return alone * self.steepest / (1 + gamma * self.steepest) + (1 - alone) * whole, least


def plan_gamma(
    clients: Sequence[Any],
    *,
    comm_time: float,
    step_time: float,
    clients_per_round: int | None = None,
) -> GammaPlan:
    """Return the ``gamma`` that minimises training time, given communication and compute costs.

    A prox takes about ``1 + gamma * L_max`` local gradient steps, so the time is in proportion to
    ``(comm_time + step_time * (1 + gamma * L_max)) * condition(gamma)``. That is minimised for
    least-squares clients. For others, which need a ``smoothness``, the two costs are balanced.
    Where a round trip costs less than two local steps, the plan is gradient descent.

    Args:
        clients: As for :class:`FedExProx`.
        comm_time: The cost of a round trip.
        step_time: The cost of a local gradient step, in the same unit.
        clients_per_round: How many take part in a round. None means all.

    Raises:
        ValueError: If an option is out of range, or a client has no ``smoothness``.

    Example:
        >>> clients = [LeastSquaresClient([row], [1.0]) for row in ([10.0, 0.0], [0.0, 1.0])]
        >>> plan = plan_gamma(clients, comm_time=0.1, step_time=0.001)
        >>> round(plan.gamma), round(plan.speedup)
        (1, 25)
    """
    check_number("comm_time", comm_time)
    check_number("step_time", step_time, positive=True)
    clients, ratio = list(clients), float(comm_time / step_time)
    envelope = Envelope(clients, sample_size(clients, clients_per_round), "plan_gamma")
    if not envelope.exact:
        gamma = (ratio - 1) / envelope.steepest if ratio >= _LEAST_RATIO else 0.0
        return GammaPlan(gamma, None, None, None)
    extra_steps = [0.0]
    if ratio >= _LEAST_RATIO:
        extra_steps += np.geomspace(0.01, 10 * (1 + ratio), _CANDIDATES).tolist()
    options = []
    for extra in extra_steps:
        most, least = envelope.bounds(gamma := extra / envelope.steepest)
        options.append(((ratio + 1 + extra) * most / least, gamma, most, least))
    time, gamma, most, least = min(options)
    alpha = 1 / (gamma * most) if gamma else None
    return GammaPlan(gamma, alpha, most / least, options[0][0] / time)


def sample_size(clients: Sequence[Any], wanted: int | None) -> int:
    """Return how many clients take part in a round."""
    if not clients:
        raise InputError("clients is empty.")
    if wanted is None:
        return len(clients)
    check_integer("clients_per_round", wanted, least=1)
    if wanted > len(clients):
        raise InputError(f"clients_per_round is {wanted}, but there are {len(clients)} clients.")
    return int(wanted)


def require(clients: Sequence[Any], attribute: str, purpose: str) -> None:
    """Raise if any client lacks the attribute."""
    for number, client in enumerate(clients):
        if getattr(client, attribute, None) is None:
            raise InputError(
                f"{purpose} needs each client's {attribute}; client {number} has none."
            )
