"""FedExProx's server step, for the solver and for Flower.

Client ``i`` returns its proximal point ``p_i``. With ``D_i = x - p_i`` and ``D`` their mean, the
server sets ``x -= alpha * D``.

If the losses are convex and a point ``u`` minimises all, ``<D, x - u> >= mean |D_i|^2``. The
adaptive step goes to the nearest point of that half-space. With momentum it goes to the nearest
that also keeps the last step's gain, so no step leads away from ``u``. On a quadratic with a large
``gamma``, that is a method of conjugate gradients.
"""

import math
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from thalweg._checks import check_choice, check_number
from thalweg.errors import InputError

_APART = 1e-6
# Momentum never converges if no point fits all clients. So it is paused when their squared steps
# have not halved for _PATIENCE rounds, or alpha would exceed _REACH times the number of clients.
_PATIENCE, _REACH = 20, 10
# With sampled clients, the step shrinks once a stall outlasts the run before it by this much.
_GRACE = 10


class Replies:
    """Accumulates one round's ``D_i`` in a running sum and a scalar, for any number of clients.

    Attributes:
        clients: The clients whose reply was accepted.
        weight: The sum of their weights.
    """

    def __init__(self, x: Tensor) -> None:
        self.clients: list[int] = []
        self.weight, self._sum, self._squares = 0.0, torch.zeros_like(x), 0.0

    def add(self, client: int, difference: Tensor, weight: float = 1.0) -> bool:
        """Add a reply if it is finite, and return whether it was."""
        square = float(difference @ difference)
        if not math.isfinite(square):
            return False
        self._sum.add_(difference, alpha=weight)
        self._squares += weight * square
        self.weight += weight
        self.clients.append(client)
        return True

    def means(self) -> tuple[Tensor, float]:
        """End the round, and return the weighted means of ``D_i`` and of ``|D_i|^2``."""
        return self._sum.div_(self.weight), self._squares / self.weight


class Extrapolation:
    """The server's step rule, with the state that the adaptive rule keeps.

    Attributes:
        previous: None, or a dict about the previous round. It has that round's ``clients``, ``x``
            and ``mean``. ``mark`` is the value to which ``mean |D_i|^2`` last halved, ``earlier``
            and ``waited`` count the rounds before and since then, and ``varied`` says whether the
            set of clients has changed since then.
    """

    def __init__(self, rule: float | str, *, momentum: bool) -> None:
        if not isinstance(momentum, bool):
            raise InputError(
                f"momentum must be True or False, as its size is automatic: {momentum!r}."
            )
        if momentum and rule != "grads":
            raise InputError('momentum=True needs alpha="grads".')
        self.rule, self.momentum, self._warned = rule, momentum, False
        self.previous: dict[str, Any] | None = None

    def step(self, x: Tensor, replies: Replies, gap: float = 0.0) -> tuple[Tensor, float, float]:
        """Return the next ``x``, the ``alpha`` that led there, and ``|D|``.

        ``x`` is kept, and later overwritten. ``gap`` is for Polyak's rule: ``gamma`` times
        the mean of ``f_i(p_i) - min f_i``.
        """
        mean, spread = replies.means()
        direction, square = mean, float(mean @ mean)
        # Below this squared norm, D or a change in it may be only rounding error.
        floor = torch.finfo(x.dtype).eps ** 2 * (float(x @ x) + spread)
        if self.rule == "grads":
            direction, alpha = self._adapt(x, mean, square, spread, floor, sorted(replies.clients))
        elif self.rule == "stops":
            alpha = (gap + spread / 2) / square if square else 1.0
        else:
            alpha = float(self.rule)
        if max(square, floor) < _APART * spread and not self._warned:
            self._warned = True
            warnings.warn(
                "The clients' steps cancel, so no one point fits them all. FedExProx then ends at "
                "the minimum of the smoothed losses, not of their mean: lower gamma to get closer.",
                stacklevel=3,
            )
        return torch.sub(x, direction, alpha=alpha), alpha, math.sqrt(square)

    def _adapt(
        self,
        x: Tensor,
        mean: Tensor,
        square: float,
        spread: float,
        floor: float,
        clients: list[int],
    ) -> tuple[Tensor, float]:
        """Return the direction and the length of the adaptive step, and remember this round."""
        before, progress = self.previous, {"mark": spread, "earlier": 0, "waited": 0}
        progress["varied"] = False
        if before is not None:
            progress["earlier"], waited = before.get("earlier", 0), before["waited"] + 1
            if spread < before["mark"] / 2:
                progress["earlier"] += waited
            else:
                varied = before.get("varied", False) or before["clients"] != clients
                progress |= {"mark": before["mark"], "waited": waited, "varied": varied}
        self.previous = {"clients": clients, "x": x, "mean": mean} | progress
        if square == 0:
            return mean, 1.0
        if self.momentum and progress["waited"] <= _PATIENCE:
            direction = mean if before is None else _not_against(mean, before["x"] - x)
            length = float(direction @ direction)
            if spread < _REACH * len(clients) * length:
                return direction, spread / length
        # Where the clients disagree, D vanishes and the D_i do not. The bare ratio would then
        # throw x far away, again and again. The cap is the inverse of the curvature last seen.
        cap = float(len(clients))
        if before is not None and before["clients"] == clients:
            # This works in place, since the previous round is not needed and allocation is slow.
            moved, changed = before["x"].sub_(x), before["mean"].sub_(mean)
            below = max(float(changed @ changed), floor)
            cap = math.sqrt(float(moved @ moved) / below) if below else 1.0
        alpha = max(1.0, min(spread / square, cap))
        if progress["varied"]:
            # Once the clients' steps stop shrinking, a sample's mean is mostly sampling noise,
            # which a long step only amplifies. So the step returns to FedProx's.
            stalled = progress["waited"] / (progress["earlier"] + _GRACE)
            alpha = 1 + (alpha - 1) / max(1.0, stalled) ** 2
        return mean, alpha


def _not_against(mean: Tensor, last: Tensor) -> Tensor:
    """Return ``mean`` plus just enough of the last step to undo none of it."""
    along, length = float(mean @ last), float(last @ last)
    return torch.sub(mean, last, alpha=along / length) if along < 0 < length else mean


def checked_alpha(alpha: float | str, rules: Collection[str]) -> float | str:
    """Return ``alpha`` if it is a positive number or one of ``rules``."""
    if isinstance(alpha, str):
        check_choice("alpha, if not a number,", alpha, rules)
        return alpha
    check_number("alpha", alpha, positive=True)
    return float(alpha)
