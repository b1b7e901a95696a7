"""LoRA adapters, which are merged at the end: peft's on linear layers, ours on MoE experts."""

import copy
import importlib.util
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from thalweg._checks import import_extra
from thalweg.errors import InputError
from thalweg.finetune._model._changes import changes_of
from thalweg.finetune._model._quantised import import_bitsandbytes, is_packed
from thalweg.optim.internal import stochastic_round_

# LoRA's alpha over its rank, unless --lora-alpha is given.
_SCALE = 2
# Their fused kernels read the weight of out_proj and never call it, so peft refuses it.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_EXPERT_ADAPTERS = "lora_experts"


def import_peft() -> Any:
    """Return peft, or say how to install it."""
    # peft imports it if it is there.
    if importlib.util.find_spec("bitsandbytes"):
        import_bitsandbytes()
    return import_extra("peft", extra="lora", purpose="LoRA")


class _ExpertAdapters(nn.Module):
    """An adapter for each expert of a module that stacks its experts' matrices in 3D tensors.

    While the module runs, each stack is shadowed by its sum with the adapters. That suits any way
    of computing the experts, at the cost of a copy of them for each layer that keeps activations.
    """

    def __init__(self, experts: nn.Module, rank: int, scale: float) -> None:
        super().__init__()
        self._scale = scale
        self.left, self.right = nn.ParameterDict(), nn.ParameterDict()
        for name, stack in _stacks(experts).items():
            (count, rows, columns), bound = stack.shape, 1 / math.sqrt(stack.shape[2])
            start = torch.empty(count, rank, columns).uniform_(-bound, bound)
            self.left[name] = torch.zeros(count, rows, rank, device=stack.device)
            self.right[name] = start.to(stack.device)
        self._hooks = [
            experts.register_forward_pre_hook(self._shadow),
            experts.register_forward_hook(self._unshadow, always_call=True),
        ]

    def _shadow(self, experts: nn.Module, _: Any) -> None:
        for name, stack in _stacks(experts).items():
            factors = (self.left[name].to(stack.dtype), self.right[name].to(stack.dtype))
            vars(experts)[name] = torch.baddbmm(stack, *factors, alpha=self._scale).to(stack.dtype)

    def _unshadow(self, experts: nn.Module, *_: Any) -> None:
        for name in self.left:
            vars(experts).pop(name, None)

    def as_peft(self, experts: nn.Module) -> dict[str, Tensor]:
        """Return the factors in the layout of peft's ``target_parameters``: a wrapper per stack."""
        tensors = {}
        for depth, name in enumerate(reversed(_stacks(experts))):
            outer, inner = self.left[name].detach(), self.right[name].detach()
            if getattr(experts, "is_transposed", False):
                outer, inner = inner.mT, outer.mT
            place = "base_layer." * depth
            tensors[f"{place}lora_A.weight"] = inner.flatten(0, 1)
            tensors[f"{place}lora_B.weight"] = outer.permute(1, 2, 0).flatten(1)
        return tensors

    def merge(self, experts: nn.Module, key: tuple[int, ...]) -> None:
        """Merge the adapters into the stacks, one expert at a time, and detach from the module."""
        for number, (name, stack) in enumerate(_stacks(experts).items()):
            for index, matrix in enumerate(stack):
                left, right = self.left[name][index].float(), self.right[name][index].float()
                _add(matrix, self._scale * left @ right, (*key, number, index))
        for hook in self._hooks:
            hook.remove()
        delattr(experts, _EXPERT_ADAPTERS)


def _stacks(module: nn.Module) -> dict[str, Tensor]:
    if "Expert" not in type(module).__name__:
        return {}
    return {name: p for name, p in module.named_parameters(recurse=False) if p.ndim == 3}


def _linear_layers(model: Any) -> dict[str, Any]:
    """Return the layers that can take one of peft's adapters, by name."""
    head, mamba = model.get_output_embeddings(), model.config.model_type in _MAMBAS
    return {
        name: module
        for name, module in model.named_modules()
        if module is not head and _is_linear(module) and not (mamba and name.endswith("out_proj"))
    }


def _is_linear(module: nn.Module) -> bool:
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return isinstance(module, nn.Linear | Conv1D)
    if is_packed(module.weight):
        return True
    # A router may be a subclass that returns its choices.
    try:
        with torch.no_grad():
            out = module(module.weight.new_zeros(2, module.in_features))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    return isinstance(out, Tensor) and out.shape == (2, module.out_features)


def count_adapter_weights(model: Any, rank: int) -> int:
    """Return how many numbers :func:`add_adapters` would add. The model may be a skeleton."""
    widths = [sum(layer.weight.shape) for layer in _linear_layers(model).values()]
    stacks = (stack for module in model.modules() for stack in _stacks(module).values())
    return rank * sum(widths + [len(stack) * sum(stack.shape[1:]) for stack in stacks])


def add_adapters(
    model: Any, rank: int, seed: int, *, alpha: float | None = None, experts: bool = True
) -> Any:
    """Put float32 adapters on the linear layers and experts, in place; return peft's wrapper.

    A model that was loaded with an adapter keeps that one.
    """
    if (changes := changes_of(model)).wrapper is not None:
        return changes.wrapper
    peft, linear, alpha = import_peft(), _linear_layers(model), alpha or _SCALE * rank
    # By name: peft's "all-linear" also takes fused expert tensors, and fails on 16-bit ones.
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=list(linear),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            wrapper = peft.get_peft_model(model, config)
        except ValueError as error:
            raise InputError(
                f"peft cannot put adapters on this model ({error}). Use another --optimizer."
            ) from error
        for module in list(model.modules()):
            if experts and _stacks(module):
                module.add_module(_EXPERT_ADAPTERS, _ExpertAdapters(module, rank, alpha / rank))
    # peft shortens the list to endings, which a vision tower's layers would have too.
    wrapper.peft_config["default"].target_modules = list(linear)
    changes.wrapper = wrapper.eval()
    return wrapper


@torch.no_grad()
def merge_adapters(wrapper: Any, seed: int) -> None:
    """Keep a copy of the adapters for the result, and add them to the weights.

    Those of 4-bit weights stay attached, and are added as the result is written.
    """
    model, layers = wrapper.get_base_model(), import_peft().tuners.lora.layer
    changes, packed = changes_of(model), any(map(is_packed, model.parameters()))
    changes.adapter = _snapshot(wrapper)
    for index, module in enumerate(list(wrapper.modules())):
        if isinstance(module, layers.Linear | layers.ParamWrapper):
            weight = module.weight if isinstance(module, layers.Linear) else module.get_param()
            plain = not (module.lora_variant or module.lora_bias["default"])
            if plain and (weight.itemsize < 4 or packed):
                _add(weight, module.get_delta_weight("default"), (seed, index))
                module.lora_B["default"].weight.zero_()
        elif adapters := dict(module.named_children()).get(_EXPERT_ADAPTERS):
            adapters.merge(module, (seed, index))
    if not packed:
        wrapper.merge_and_unload()
        changes.wrapper = None


def _snapshot(wrapper: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return the adapters as peft stores them: its configuration, and a copy of the tensors."""
    config = copy.deepcopy(wrapper.peft_config["default"])
    tensors = {
        name.replace(".default.", "."): parameter.detach()
        for name, parameter in wrapper.named_parameters()
        if ".lora_A." in name or ".lora_B." in name
    }
    stacks = []
    for name, module in wrapper.get_base_model().named_modules():
        if adapters := dict(module.named_children()).get(_EXPERT_ADAPTERS):
            own = adapters.as_peft(module).items()
            tensors |= {f"base_model.model.{name}.{key}": tensor for key, tensor in own}
            stacks += [f"{name}.{stack}" for stack in _stacks(module)]
    if stacks:
        config.target_parameters = stacks
    return config, {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def _add(weight: Tensor, change: Tensor, key: tuple[int, ...]) -> None:
    if weight.itemsize < 4:  # Rounding to nearest, as peft does, erases most of a small update.
        stochastic_round_(weight, weight.float() + change, key)
    else:
        weight += change
