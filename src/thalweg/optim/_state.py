"""An optimizer's saved state: checking its version and owner, and loading it without a cast."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from thalweg._checks import check_version
from thalweg.errors import InputError


def own_part(state_dict: Mapping[str, Any], newest: int) -> dict[str, Any]:
    """Return what thalweg added to a state, if anything. Raises on a version above ``newest``."""
    own = state_dict.get("thalweg", {})
    check_version(own.get("version", 0), newest)
    return own


def stamp(optimizer: Optimizer, kind: str, version: int) -> dict[str, Any]:
    """Return the metadata that identifies this optimizer's state."""
    shapes = [[list(p.shape) for p in group["params"]] for group in optimizer.param_groups]
    return {"version": version, "kind": kind, "shapes": shapes}


def check_stamp(state_dict: Mapping[str, Any], ours: dict[str, Any], hint: str = "") -> None:
    """Raise if a state is newer, is from another kind of optimizer, or has other parameters."""
    own = own_part(state_dict, ours["version"])
    if own.get("kind") != ours["kind"]:
        found = f", but of {own['kind']}" if "kind" in own else ""
        raise InputError(f"This is not the state of {ours['kind']}{found}.{hint}")
    if own["shapes"] != ours["shapes"]:
        raise InputError(
            "The state is for other parameters: build the optimizer with the same groups, and the "
            "same shapes in the same order, as when the state was saved."
        )


def state_dtype(parameter: Tensor) -> torch.dtype:
    """Return the dtype of a parameter's moments, and of the arithmetic on it."""
    return torch.promote_types(parameter.dtype, torch.float32)


def load_uncast(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load a state as torch does, but keep counters as integers and moments in float32 or wider.

    torch casts every tensor of the state to its parameter's dtype, and bfloat16 cannot count past
    256. So the tensors bypass torch's loader, after the user's pre-hooks and before their
    post-hooks.
    """
    held: dict[str, Any] = {}

    def hold_back(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        held.update(saved)
        return saved | {"state": {}}

    def put_in(_: Optimizer) -> None:
        for group, saved in zip(optimizer.param_groups, held["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                for name, value in held["state"].get(key, {}).items():
                    if isinstance(value, Tensor):
                        dtype = state_dtype(parameter) if value.is_floating_point() else value.dtype
                        value = value.to(parameter.device, dtype, copy=True)
                    optimizer.state[parameter][name] = value

    with (
        optimizer.register_load_state_dict_pre_hook(hold_back),
        optimizer.register_load_state_dict_post_hook(put_in, prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, state_dict)
