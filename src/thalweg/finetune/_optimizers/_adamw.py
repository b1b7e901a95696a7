"""AdamW with stochastic rounding, so that bf16 and fp16 weights lose no small updates."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.adamw import adamw

from thalweg.optim.internal import Residual, exact_weights, stochastic_round_

_SLOTS = ("exp_avg", "exp_avg_sq", "step")
_FIXED: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_FIXED |= {"fused": True, "amsgrad": False, "maximize": False}


class RoundedAdamW(torch.optim.Optimizer):
    """torch's fused AdamW in float32. bf16 and fp16 weights are rounded stochastically.

    Such weights are updated one tensor at a time. The betas and epsilon are torch's defaults.
    """

    def __init__(
        self, parameters: Iterable[torch.Tensor], lr: float, *, seed: int, weight_decay: float = 0.0
    ) -> None:
        super().__init__(list(parameters), {"lr": lr, "seed": seed, "steps": 0})
        self._options: dict[str, Any] = _FIXED | {"weight_decay": weight_decay}
        self._residuals: dict[torch.Tensor, Residual] = {}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients."""
        loss = None if closure is None else closure()
        group = self.param_groups[0]
        group["steps"] += 1
        reached = [(i, p) for i, p in enumerate(group["params"]) if p.grad is not None]
        if full := [parameter for _, parameter in reached if parameter.dtype == torch.float32]:
            self._update(full)
        for index, parameter in reached:
            if parameter.dtype != torch.float32:
                (exact,) = self._update([parameter])
                residual = self._residuals.get(parameter)
                store = stochastic_round_ if residual is None else residual.store_
                store(parameter.detach(), exact, (group["seed"], group["steps"], index))
        return loss

    def _update(self, parameters: list[Any]) -> list[torch.Tensor]:
        """Step in float32, which is in place for parameters of that type; return the results."""
        exact = [exact_weights(self, p, p.detach()) for p in parameters]
        for parameter, like in zip(parameters, exact, strict=True):
            if not self.state[parameter]:
                fresh = (torch.zeros_like(like), torch.zeros_like(like), like.new_zeros(()))
                self.state[parameter].update(zip(_SLOTS, fresh, strict=True))
        means, squares, steps = ([self.state[p][slot] for p in parameters] for slot in _SLOTS)
        gradients = [parameter.grad.float() for parameter in parameters]
        lr = self.param_groups[0]["lr"]
        adamw(exact, gradients, means, squares, [], steps, lr=lr, **self._options)
        return exact

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state in float32. The base class would cast it to the weights' dtype."""
        super().load_state_dict({**state_dict, "state": {}})
        for index, state in state_dict["state"].items():
            parameter = self.param_groups[0]["params"][index]
            self.state[parameter] = {k: v.to(parameter.device, copy=True) for k, v in state.items()}
