"""Signum: the sign of the momentum (Bernstein et al., ICML 2018, arXiv:1802.04434)."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thalweg._checks import check_number
from thalweg._torch import foreach_add_, foreach_lerp_, foreach_mul_, foreach_sign
from thalweg.errors import InputError
from thalweg.optim._groups import add_checked_group, check_fraction
from thalweg.optim._rounding import stochastic_round_
from thalweg.optim._state import check_stamp, load_uncast, stamp, state_dtype

STATE_VERSION = 1
# A chunk of this many elements fits a CPU's cache, or needs few kernel launches on a GPU.
_CPU_CHUNK, _DEVICE_CHUNK = 2**18, 2**24
# Weights, their gradient, their momentum, and the key of their rounding.
_Piece = tuple[Tensor, Tensor, Tensor, tuple[int, ...]]


class Signum(torch.optim.Optimizer):
    """SignSGD with momentum: each weight moves by the sign of its momentum.

    ``m <- momentum * m + (1 - momentum) * g``, from ``m = 0``, and then
    ``w <- (1 - lr * weight_decay) * w - lr * sign(m)``, with ``sign(0) = 0``. There is no eps, so
    the scale of the loss does not matter. For bf16 and fp16 weights ``m`` is float32, and the step
    is rounded stochastically. A gradient that is not finite makes its weight NaN, as under SGD.

    Args:
        params: Parameters, or groups of them, which may set any of the options.
        lr: The learning rate, which is how far each weight moves. Decay it to zero.
        momentum: The momentum coefficient, at least 0 and below 1.
        weight_decay: Decoupled weight decay, as in AdamW.
        seed: The seed of stochastic rounding for bf16 and fp16 weights.

    Raises:
        ValueError: If an option is out of range. ``step`` raises it if a gradient is sparse.

    Example:
        >>> weight = torch.nn.Parameter(torch.zeros(3))
        >>> weight.grad = torch.tensor([1e-30, 0.0, -5.0])
        >>> Signum([weight], lr=0.5).step()
        >>> weight.tolist()
        [-0.5, 0.0, 0.5]

    Baek, Song and Yun (ICLR 2026, arXiv:2510.26303) show that with momentum near 1 it tends to the
    l-infinity max-margin classifier at any batch size.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        seed: int = 0,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "seed": seed}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Validate and add a parameter group."""
        add_checked_group(self, param_group, _check)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the loss of ``closure`` if there is one."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        grads = (p.grad for group in self.param_groups for p in group["params"])
        if any(grad is not None and grad.layout != torch.strided for grad in grads):
            raise InputError(
                "Signum cannot take a sparse gradient, since momentum moves every row: build the "
                "embedding with sparse=False, or give it to AdamAR."
            )
        first = 0
        for group in self.param_groups:
            for batch in _batches(self._pieces(group, first)):
                _update(batch, float(group["lr"]), group["momentum"], group["weight_decay"])
            first += len(group["params"])
        return loss

    def _pieces(self, group: dict[str, Any], first: int) -> Iterator[_Piece]:
        for index, parameter in enumerate(group["params"], first):
            if parameter.grad is None or not parameter.numel():
                continue
            if not (state := self.state[parameter]):
                momentum = torch.zeros_like(parameter, dtype=state_dtype(parameter))
                state.update(step=0, momentum_buffer=momentum)
            state["step"] += 1
            key = (group["seed"], state["step"], index)
            weights, grad, momentum = parameter.detach(), parameter.grad, state["momentum_buffer"]
            # A subclass may be sharded, and then its slices are copies.
            if weights.numel() <= _chunk(weights) or type(weights) is not Tensor:
                yield weights, grad, momentum, key
                continue
            size = max(1, _chunk(weights) // weights[0].numel())
            for start in range(0, len(weights), size):
                rows = slice(start, start + size)
                yield weights[rows], grad[rows], momentum[rows], (*key, start)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in plain types that load with ``weights_only=True``."""
        return super().state_dict() | {"thalweg": stamp(self, "Signum", STATE_VERSION)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a :meth:`state_dict`. Raises ``ValueError`` if another optimizer saved it."""
        check_stamp(state_dict, stamp(self, "Signum", STATE_VERSION))
        load_uncast(self, state_dict)


def _check(group: dict[str, Any]) -> None:
    check_fraction("momentum", group["momentum"])
    check_number("weight_decay", group["weight_decay"])


def _chunk(weights: Tensor) -> int:
    return _CPU_CHUNK if weights.is_cpu else _DEVICE_CHUNK


def _batches(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    size = 0
    for piece in pieces:
        if batch and size + piece[0].numel() > _chunk(piece[0]):
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece[0].numel()
    if batch:
        yield batch


def _update(batch: list[_Piece], lr: float, momentum: float, weight_decay: float) -> None:
    momenta = [m for _, _, m, _ in batch]
    moved = [weights.to(m.dtype) for weights, _, m, _ in batch]
    foreach_lerp_(momenta, [grad.to(m.dtype) for _, grad, m, _ in batch], 1 - momentum)
    signs = foreach_sign(momenta)
    # torch's sign of NaN is 0, which would silently freeze the weight for the rest of the run.
    foreach_add_(signs, momenta, alpha=0)
    if weight_decay:
        foreach_mul_(moved, 1 - lr * weight_decay)
    foreach_add_(moved, signs, alpha=-lr)
    for (weights, _, _, key), exact in zip(batch, moved, strict=True):
        if exact is not weights:
            stochastic_round_(weights, exact, key)
