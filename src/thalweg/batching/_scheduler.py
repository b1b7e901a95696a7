"""A torch learning rate scheduler that follows a plan."""

from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from thalweg._checks import check_version
from thalweg.errors import InputError

VERSION = 1


class PlanScheduler(LRScheduler):
    """Multiplies each group's initial learning rate by the step's factor, or by the last one."""

    def __init__(self, optimizer: torch.optim.Optimizer, factors: np.ndarray, digest: str) -> None:
        self._factors, self._digest = factors, digest
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        """Return the learning rates for the step that follows ``last_epoch`` finished steps."""
        for added in self.optimizer.param_groups[len(self.base_lrs) :]:
            self.base_lrs.append(added.setdefault("initial_lr", float(added["lr"])))
        factor = float(self._factors[min(self.last_epoch, len(self._factors) - 1)])
        return [base * factor for base in self.base_lrs]

    def seek(self, finished: int) -> None:
        """Set the learning rates for the step that follows this many finished steps."""
        self.last_epoch = finished
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """Return the step, the initial learning rates and a hash of the plan, in plain types."""
        rates = [float(base) for base in self.base_lrs]
        return {
            "version": VERSION,
            "plan": self._digest,
            "last_epoch": self.last_epoch,
            "base_lrs": rates,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state that was saved under the same plan, and set the learning rates."""
        check_same_plan(state_dict, self._digest, VERSION)
        if len(state_dict["base_lrs"]) != len(self.optimizer.param_groups):
            raise InputError(
                f"The state has learning rates for {len(state_dict['base_lrs'])} parameter groups, "
                f"and the optimizer has {len(self.optimizer.param_groups)}."
            )
        self.base_lrs = list(state_dict["base_lrs"])
        self.seek(state_dict["last_epoch"])


def check_same_plan(state: dict[str, Any], plan_digest: str, newest: int) -> None:
    """Raise if a state was saved under another plan, under none, or by a later release."""
    if "plan" in state:
        check_version(state.get("version"), newest)
    if state.get("plan") != plan_digest:
        raise InputError(
            f"This state was saved {'under another' if 'plan' in state else 'without a'} plan, so "
            "its step means other data and another learning rate here. Resume with the plan that "
            "it began with, or load the weights alone and start afresh."
        )
