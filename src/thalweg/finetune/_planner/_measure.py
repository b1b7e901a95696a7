"""Correct the memory estimate by measuring the loaded model, before any weight is updated."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor

from thalweg._torch import find_layers
from thalweg.finetune._planner._placement import Placement
from thalweg.lm import batching_of, causal_lm_loss

# Enough to meet each kind of layer in a hybrid model.
_LAYERS_MEASURED = 6


class _EnoughError(Exception):
    """Raised to end the forward pass once enough layers have been measured."""


def measured(model: Any, placement: Placement) -> Placement:
    """Return the placement, corrected by the model's batching limits and saved activations."""
    # When layers are streamed to the device, their weights cannot be told from activations.
    saved = None if placement.moves_layers else _layer_saved(model, placement)
    workload = dataclasses.replace(
        placement.workload, batching=batching_of(model), layer_saved=saved
    )
    return dataclasses.replace(placement, workload=workload).widened()


def _layer_saved(model: Any, placement: Placement) -> int | None:
    """Return the most bytes that a layer saves for a token of the longest row.

    The longest row is used because some activations grow with the square of the sequence length.
    """
    ids, labels = (part[:1].to(model.device) for part in placement.workload.largest)
    layers = list(find_layers(model) or [])
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    saved: dict[int, Any] = {}
    sizes: list[int] = []

    def note(tensor: Tensor) -> None:
        if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in weights:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    def count(*_: Any) -> None:
        # The model's first use in thalweg.lm probes it, without gradients.
        if torch.is_grad_enabled():
            sizes.append(sum(storage.nbytes() for storage in saved.values()))
            saved.clear()
            if len(sizes) == min(_LAYERS_MEASURED, len(layers)):
                raise _EnoughError

    with contextlib.ExitStack() as stack, contextlib.suppress(_EnoughError), torch.enable_grad():
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(count))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(note, lambda _: ids))
        options: dict[str, Any] = {"pack": True, "bf16_products": placement.bf16_products}
        causal_lm_loss(model, ids, labels, keep_layers=len(layers), **options)
    return max(sizes) // ids.numel() if sizes else None
