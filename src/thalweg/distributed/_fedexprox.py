"""FedExProx (Anyszka, Gruntkowska, Tyurin and Richtárik, ICLR 2026, arXiv:2410.15368)."""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg._checks import check_integer, check_number
from thalweg.distributed._clients import LeastSquaresClient
from thalweg.distributed._extrapolation import Extrapolation, Replies, checked_alpha
from thalweg.distributed._gamma import Envelope, require, sample_size
from thalweg.distributed._state import check_state
from thalweg.errors import InputError

STATE_VERSION = 1


class FedExProx:
    """FedProx with an extrapolated server step, for clients simulated in this process.

    Each client returns ``p_i = argmin_z f_i(z) + |z - x|^2 / (2 gamma)``. With ``D_i = x - p_i``
    and ``D`` their mean, the server sets ``x -= alpha * D``. The limit minimises the mean of the
    ``f_i`` only if one point minimises them all.

    Args:
        clients: Objects with a method ``prox(x, gamma)``. They are weighted equally.
        x0: The starting point, a flat tensor of floats. It is copied.
        gamma: The proximal step, ``1 / mu`` in FedProx's terms; see :func:`plan_gamma`.
        alpha: The server's step size. A number is a constant step, and 1 is FedProx. ``"grads"`` is
            ``mean |D_i|^2 / |D|^2``, with a cap. ``"optimal"`` is the theory's constant, from each
            client's ``smoothness``. ``"stops"`` is Polyak's step, from each client's ``value(x)``
            and ``min_value``.
        clients_per_round: How many clients are sampled per round, without replacement. None means
            all.
        seed: The seed of the client sampling.
        momentum: With ``"grads"``, add to ``D`` just enough of the last step that the new step does
            not undo it. It has nothing to tune, and helps when one point fits all clients.

    Attributes:
        x: The current point. A step replaces it with a new tensor.

    Raises:
        ValueError: If an option is out of range, or a client lacks what the rule needs.

    Example:
        >>> clients = [LeastSquaresClient([row], [2.0]) for row in ([1.0, 0.0], [0.0, 1.0])]
        >>> solver = FedExProx(clients, torch.zeros(2), gamma=1000.0)
        >>> round(solver.step()["alpha"]), solver.x.round().tolist()
        (2, [2.0, 2.0])
    """

    def __init__(
        self,
        clients: Sequence[Any],
        x0: Tensor,
        *,
        gamma: float,
        alpha: float | str = "grads",
        clients_per_round: int | None = None,
        seed: int = 0,
        momentum: bool = False,
    ) -> None:
        check_number("gamma", gamma, positive=True)
        check_integer("seed", seed, least=0)
        self._clients, self._gamma, self._seed = list(clients), float(gamma), int(seed)
        self._sampled = sample_size(self._clients, clients_per_round)
        self.x, self._rounds = _start(x0, self._clients), 0
        rule = asked = checked_alpha(alpha, ("grads", "optimal", "stops"))
        for attribute in ("prox", "value", "min_value") if rule == "stops" else ("prox",):
            require(self._clients, attribute, f"alpha={rule!r}")
        if rule == "optimal":
            envelope = Envelope(self._clients, self._sampled, "alpha='optimal'")
            rule = 1 / (self._gamma * envelope.bounds(self._gamma)[0])
        self._server = Extrapolation(rule, momentum=momentum)
        self._settings: dict[str, Any] = {"gamma": self._gamma, "alpha": asked, "size": len(self.x)}
        self._settings |= {"clients": len(self._clients), "clients_per_round": self._sampled}
        self._settings["momentum"] = momentum

    def step(self) -> dict[str, Any]:
        """Run one round.

        A client that raises, or whose point is not finite, is left out with a warning.

        Returns:
            The ``alpha`` taken, the indices of the ``clients`` that were used, and the
            ``residual`` ``|D| / gamma`` before the step. If no client answered, ``x`` stays,
            ``alpha`` is 0 and the residual is NaN.
        """
        x = self.x.to(torch.promote_types(self.x.dtype, torch.float32), copy=True)
        replies, gaps = Replies(x), 0.0
        for number in self._draw():
            try:
                point, gap = self._ask(self._clients[number])
                if not (math.isfinite(gap) and replies.add(number, x - point.to(x))):
                    raise ArithmeticError("its reply is not finite")
                gaps += gap
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                warnings.warn(f"Client {number} is left out of a round. {cause}", stacklevel=2)
        self._rounds += 1
        if not replies.clients:
            return {"alpha": 0.0, "clients": [], "residual": math.nan}
        x, alpha, size = self._server.step(x, replies, self._gamma * gaps / replies.weight)
        self.x = x.to(self.x.dtype)
        return {"alpha": alpha, "clients": replies.clients, "residual": size / self._gamma}

    def run(self, rounds: int) -> list[dict[str, Any]]:
        """Run this many rounds, and return the result of each :meth:`step`."""
        check_integer("rounds", rounds, least=0)
        return [self.step() for _ in range(rounds)]

    def _draw(self) -> list[int]:
        if self._sampled == len(self._clients):
            return list(range(self._sampled))
        generator = np.random.default_rng([self._seed, self._rounds])
        return sorted(generator.choice(len(self._clients), self._sampled, replace=False).tolist())

    def _ask(self, client: Any) -> tuple[Tensor, float]:
        """Return a client's proximal point and, if the rule needs it, ``f(point) - min f``."""
        # A copy, since a client may well train in place.
        point = torch.as_tensor(client.prox(self.x.clone(), self._gamma)).detach()
        if point.shape != self.x.shape:
            raise InputError(f"prox returned shape {tuple(point.shape)}, not ({len(self.x)},)")
        if self._server.rule != "stops":
            return point, 0.0
        least = float(client.min_value)
        # Near convergence this difference is only rounding, which the rule would divide by nearly
        # 0.
        gap = float(client.value(point)) - least - 4 * torch.finfo(self.x.dtype).eps * abs(least)
        return point, 0.0 if gap < 0 else gap

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, which loads with ``weights_only=True``."""
        state = {"kind": "FedExProx", "version": STATE_VERSION, **self._settings}
        state |= {"seed": self._seed, "rounds": self._rounds, "x": self.x}
        return copy.deepcopy(state | {"previous": self._server.previous})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a :meth:`state_dict`, including its current point and its client sampling.

        Raises:
            ValueError: If it has another size, ``gamma``, step rule or number of clients.
        """
        check_state(state_dict, "FedExProx", STATE_VERSION, self._settings)
        x, previous = state_dict["x"].to(self.x, copy=True), state_dict["previous"]
        if previous is not None:
            wide = torch.promote_types(x.dtype, torch.float32)
            moved = {key: previous[key].to(x.device, wide, copy=True) for key in ("x", "mean")}
            previous = previous | moved
        self._seed, self._rounds = state_dict["seed"], state_dict["rounds"]
        self.x, self._server.previous = x, previous


def _start(x0: Tensor, clients: list[Any]) -> Tensor:
    x = torch.as_tensor(x0).detach().clone()
    if x.ndim != 1 or not x.is_floating_point() or not x.isfinite().all():
        raise InputError(
            f"x0 must be a flat tensor of finite floats, got {x.dtype} of shape {tuple(x.shape)}."
        )
    for number, client in enumerate(clients):
        if isinstance(client, LeastSquaresClient) and client.directions.shape[1] != len(x):
            raise InputError(
                f"x0 has {len(x)} entries, but client {number} has "
                f"{client.directions.shape[1]} columns."
            )
    return x
