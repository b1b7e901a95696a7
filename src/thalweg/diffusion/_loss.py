"""The per-sample denoising loss for a diffusers model and scheduler."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._checks import check_choice
from thalweg.diffusion._ascent import ASCENDING, LossFn
from thalweg.diffusion._items import Key, sample_of
from thalweg.diffusion._model import first_weight, without_ddp
from thalweg.errors import InputError


def denoising_loss(
    model: nn.Module,
    scheduler: Any,
    *,
    key: Key = None,
    condition: Callable[[Any], Mapping[str, Any]] | None = None,
) -> LossFn:
    """Return a function from a batch to each sample's squared error, summed over its elements.

    It draws a uniform ``t`` and then the noise from torch's global generator, and compares
    ``model(scheduler.add_noise(x, noise, t), t)`` with the noise, ``x`` or the velocity, as
    ``scheduler.config.prediction_type`` says. Its mean serves as a training loss too.

    Args:
        model: Returns a tensor, or an object with one as ``.sample``. It may be wrapped for DDP:
            training then goes through the wrapper, and an ascent does not.
        scheduler: ``DDPMScheduler``, ``DDIMScheduler`` or a similar scheduler.
        key: The batch's field with the clean samples. None is the tensor, or a tuple's first.
        condition: Maps a batch to further keyword arguments for the model, such as ``lambda batch:
            {"class_labels": batch[1]}``.

    Raises:
        ValueError: If the scheduler works on noise levels, as flow matching and EDM do. Those need
            a ``loss_fn`` of your own; docs/methods/wild-diffusion.md has one for each.
    """
    _check_scheduler(scheduler)
    prediction = _prediction(scheduler)

    def loss_fn(batch: Any) -> Tensor:
        given, weight = sample_of(batch, key), first_weight(model)
        # In bf16 or fp16, the scheduler would round the smallest noise levels to zero.
        clean = given.to(torch.promote_types(given.dtype, torch.float32))
        t = torch.randint(scheduler.config.num_train_timesteps, (len(clean),), device=clean.device)
        noise = torch.randn_like(clean)
        noisy = scheduler.add_noise(clean, noise, t).to((given if weight is None else weight).dtype)
        with without_ddp(model if ASCENDING.get() else None):
            output = model(noisy, t, **(condition(batch) if condition else {}))
        output = getattr(output, "sample", output)
        if getattr(output, "shape", None) != clean.shape:
            got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"The model's output must have the samples' shape {list(clean.shape)}, got {got}. "
                "A model that also predicts a variance needs a hand-written loss_fn."
            )
        if prediction == "v_prediction":
            target = scheduler.get_velocity(clean, noise, t)
        else:
            target = noise if prediction == "epsilon" else clean
        return (output - target).square().reshape(len(clean), -1).sum(1)

    return loss_fn


def _prediction(scheduler: Any) -> str:
    return getattr(scheduler.config, "prediction_type", "epsilon")


def _check_scheduler(scheduler: Any) -> None:
    name, config = type(scheduler).__name__, getattr(scheduler, "config", None)
    flows = getattr(config, "use_flow_sigmas", False) or not hasattr(scheduler, "add_noise")
    on_levels = hasattr(scheduler, "sigmas")
    if flows or (on_levels and not hasattr(scheduler, "alphas_cumprod")):
        raise InputError(
            f"{name} does not add noise as DDPM does. Flow matching and EDM need a hand-written "
            "loss_fn: docs/methods/wild-diffusion.md has one for each."
        )
    if not hasattr(config, "num_train_timesteps"):
        raise InputError(f"{name} has no num_train_timesteps, so it needs a hand-written loss_fn.")
    check_choice("prediction_type", _prediction(scheduler), ("epsilon", "sample", "v_prediction"))
    no_target = _prediction(scheduler) == "v_prediction" and not hasattr(scheduler, "get_velocity")
    # A solver looks t up among its sampling steps, and some leave the input unscaled.
    if on_levels or no_target:
        raise InputError(
            f"{name} is made for sampling, and does not give the training loss. Pass "
            "DDPMScheduler.from_config(scheduler.config), or a hand-written loss_fn."
        )
