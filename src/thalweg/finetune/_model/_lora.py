"""LoRA adapters through peft, merged into the weights at the end."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from thalweg._checks import import_extra
from thalweg.errors import InputError
from thalweg.optim._rounding import round_into


def import_peft() -> Any:
    """Return peft, or say how to install it."""
    return import_extra("peft", extra="lora", purpose="--optimizer lora")


def add_adapters(model: Any, rank: int, seed: int) -> Any:
    """Put float32 adapters on every linear layer but the head, in place; return peft's wrapper."""
    peft, head = import_peft(), model.get_output_embeddings()
    # By name: peft's "all-linear" also takes fused expert tensors, and fails on 16-bit ones.
    modules = [(name, module) for name, module in model.named_modules() if module is not head]
    linear = {name: m for name, m in modules if isinstance(m, torch.nn.Linear | Conv1D)}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(linear),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return peft.get_peft_model(model, config).eval()
        except ValueError as error:
            raise InputError(
                f"peft cannot put adapters on this model ({error}). Use another --optimizer."
            ) from error


@torch.no_grad()
def merge_adapters(wrapper: Any, seed: int) -> None:
    """Add the adapters to the weights, and take them out of the model."""
    for index, module in enumerate(wrapper.modules()):
        if isinstance(module, import_peft().tuners.lora.Linear) and module.weight.itemsize < 4:
            # peft would round to nearest, which erases most of a small update.
            exact = module.weight.float() + module.get_delta_weight("default")
            round_into(module.weight, exact, (seed, index))
            module.lora_B["default"].weight.zero_()
    wrapper.merge_and_unload()
