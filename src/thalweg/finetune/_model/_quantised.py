"""Quantised weights: holding them in 4 bits for QLoRA, and dequantising a checkpoint's."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from thalweg._checks import import_extra
from thalweg._torch import forget_conversions
from thalweg.errors import InputError

# NF4, with a scale of 8 bits for every 64 weights and one of 32 bits for every 256 of those.
PACKED_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)
# The methods that transformers dequantises while it loads, with their options' classes.
_ON_LOADING = {
    "fp8": "FineGrainedFP8Config",
    "mxfp4": "Mxfp4Config",
    "compressed-tensors": "CompressedTensorsConfig",
}
BNB_4BIT, _BNB_8BIT = "bitsandbytes 4-bit", "bitsandbytes 8-bit"


def import_bitsandbytes() -> Any:
    """Return bitsandbytes, or say how to install it."""
    with contextlib.nullcontext() if "bitsandbytes" in sys.modules else _without_hub_kernels():
        return import_extra("bitsandbytes", extra="qlora", purpose="A model in 4 or 8 bits")


@contextlib.contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Keep bitsandbytes from downloading and running a CPU kernel as it is imported.

    That is code from the hub which the user did not ask for, and we never use it.
    """
    modules: dict[str, Any] = sys.modules
    before, log = modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    modules["kernels"], log.disabled = None, True
    try:
        yield
    finally:
        del modules["kernels"]
        modules.update({"kernels": before} if before else {})
        log.disabled = False


def quantisation_of(config: Any) -> str | None:
    """Return the method by which a checkpoint is quantised, if it is."""
    found = (getattr(c, "quantization_config", None) for c in (config, config.get_text_config()))
    if not (settings := next(filter(None, found), None)):
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return BNB_4BIT if settings.get("load_in_4bit") else _BNB_8BIT
    return str(settings.get("quant_method"))


def check_quantisation(name: str, method: str | None, *, in_4bit: bool) -> None:
    """Refuse a checkpoint that cannot be loaded in the way that was asked for."""
    if method not in (None, BNB_4BIT, _BNB_8BIT, *_ON_LOADING):
        raise InputError(
            f"{name}: is quantised with {method}, which transformers cannot dequantise. Use the "
            "unquantised original, with --optimizer lora --load-in-4bit if memory is short."
        )
    if in_4bit and method not in (None, BNB_4BIT):
        raise InputError(
            f"{name}: is quantised with {method} already. Drop --load-in-4bit, or use the "
            "unquantised original."
        )
    if in_4bit or method in (BNB_4BIT, _BNB_8BIT):
        import_bitsandbytes()


def loading_options(method: str | None, device: torch.device, *, in_4bit: bool) -> dict[str, Any]:
    """Return what ``from_pretrained`` needs for a quantised checkpoint, or to quantise one."""
    if method is None and not in_4bit:
        return {}
    options: dict[str, Any] = {"device_map": {"": device}}
    if method is None:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    elif method in _ON_LOADING:
        options["quantization_config"] = getattr(transformers, _ON_LOADING[method])(dequantize=True)
    return options


def finish_loading(model: Any, method: str | None, *, in_4bit: bool) -> None:
    """Dequantise what loading left packed, or make packed layers fit for training."""
    if method is None and not in_4bit:
        return
    if method in (BNB_4BIT, _BNB_8BIT) and not in_4bit:
        model.dequantize()
        model.requires_grad_(True)
        model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
    # These include the quantiser's own conversions, which the result must not go back through.
    forget_conversions(model)
    if method is None:
        # While any weight points into the source's file, all that was read of it stays in memory.
        for weight in (p for p in model.parameters() if p.is_cpu and not is_packed(p)):
            weight.data = weight.data.clone()
    for layer in model.modules():
        if is_packed(getattr(layer, "weight", None)):
            # Outside train mode, bitsandbytes would repack the weight for a CPU kernel that has
            # no backward pass.
            layer.support_avx512bf16_for_cpu = False
            # The layer computes in its input's dtype, like every other layer.
            layer.compute_dtype, layer.compute_type_is_set = None, True


def is_packed(weight: Any) -> bool:
    """Whether bitsandbytes holds this weight in 4 bits."""
    return getattr(weight, "quant_state", None) is not None


def dense(weight: Any) -> Tensor:
    """Return a weight's values, whether or not it is packed."""
    if not is_packed(weight):
        return weight.detach()
    values = import_bitsandbytes().functional.dequantize_4bit(weight.data, weight.quant_state)
    return values.reshape(weight.quant_state.shape)
