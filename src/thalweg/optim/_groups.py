"""Validation of parameter groups, whose options must lie in the same ranges as the defaults."""

import numbers
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from thalweg._checks import check_integer, check_number
from thalweg.errors import InputError


def check_fraction(name: str, value: object) -> None:
    """Raise unless the value is a number that is at least 0 and below 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise InputError(f"{name} must be at least 0 and below 1, got {value!r}.")


def plain(value: Any) -> Any:
    """Convert NumPy numbers to Python numbers, which load with ``weights_only=True``."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return value.tolist() if type(value).__module__ == "numpy" else value


def add_checked_group(
    optimizer: Optimizer, group: dict[str, Any], check: Callable[[dict[str, Any]], None]
) -> None:
    """Add a group if its learning rate, seed and parameters are valid and it passes ``check``."""
    Optimizer.add_param_group(optimizer, group)
    optimizer.param_groups.pop()
    group.update({name: plain(group[name]) for name in optimizer.defaults})
    check_number("lr", float(lr) if isinstance(lr := group["lr"], Tensor) else lr)
    check_integer("seed", group["seed"], least=0)
    if any(parameter.is_complex() for parameter in group["params"]):
        raise InputError("Need real parameters, got a complex one: use torch.view_as_real.")
    check(group)
    optimizer.param_groups.append(group)
