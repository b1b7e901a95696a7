"""HARMONIC as a DeepXDE model's training step."""

from typing import Any
from unittest import mock

import deepxde
import torch
from torch import Tensor

from thalweg._checks import check_integer
from thalweg.errors import InputError
from thalweg.multiloss import backward


def use_harmonic(model: Any, *, max_rays: int = 2000) -> Any:
    """Make a compiled model train by :func:`thalweg.multiloss.backward`, and return it.

    The loss weights, external variables, weight decay and learning rate decay apply as before. The
    next ``model.compile()`` restores the plain sum of losses, which a later L-BFGS phase needs.

    Args:
        model: A ``deepxde.Model``, after ``compile()``.
        max_rays: As in :class:`thalweg.multiloss.Harmonic`.

    Raises:
        ValueError: If the backend is not PyTorch, the model is not compiled, or it uses L-BFGS,
            NNCG or an L1 regularizer.
    """
    check_integer("max_rays", max_rays, least=1)
    _check(model)

    def train_step(inputs: Any, targets: Any, auxiliary_vars: Any) -> None:
        def closure() -> Tensor:
            device = torch.get_default_device().type
            with torch.autocast(device, torch.float16, enabled=bool(deepxde.config.mixed)):
                losses, stacked = _losses(model, inputs, targets, auxiliary_vars)
            model.opt.zero_grad()
            params = [p for group in model.opt.param_groups for p in group["params"]]
            backward(losses, params, max_rays=max_rays)
            return stacked.detach().sum()

        model.opt.step(closure)
        if model.lr_scheduler is not None:
            model.lr_scheduler.step()

    model.train_step = train_step
    return model


def _losses(model: Any, *batch: Any) -> tuple[list[Tensor], Tensor]:
    """Return the weighted losses as they are before DeepXDE stacks them, and its stack."""
    compute, caught = model.data.losses_train, list[Tensor]()

    def catching(*args: Any, **kwargs: Any) -> Any:
        found = compute(*args, **kwargs)
        caught.extend(found if isinstance(found, list) else [found])
        return found

    # The patch lasts only for this call, since other models may share the data.
    with mock.patch.object(model.data, "losses_train", catching):
        stacked = model.outputs_losses_train(*batch)[1]
    if model.loss_weights is None:
        return caught, stacked
    weights = torch.as_tensor(model.loss_weights).expand(len(caught))
    return [loss * weight for loss, weight in zip(caught, weights, strict=True)], stacked


def _check(model: Any) -> None:
    if (backend := deepxde.backend.backend_name) != "pytorch":
        raise InputError(f"DeepXDE's backend is {backend}. Set DDE_BACKEND=pytorch.")
    if not isinstance(model, deepxde.Model) or model.opt_name is None:
        raise InputError("use_harmonic takes a deepxde.Model, after model.compile().")
    if isinstance(model.opt, torch.optim.LBFGS) or model.opt_name == "NNCG":
        raise InputError(
            "L-BFGS and NNCG need the gradient of one fixed loss, which HARMONIC's update is not. "
            "Use it for the Adam phase only."
        )
    if model.net.regularizer is not None and model.net.regularizer[0] == "l1":
        raise InputError(
            "Under HARMONIC an L1 regularizer would be one more loss that may never rise, whatever "
            "its factor. Use L2, which is the optimizer's weight decay."
        )
