"""Stopping the backward pass early under Hugging Face's gradient checkpointing.

Gradient checkpointing there makes the embedding's output require a gradient, so the backward pass
would cross every layer to compute a gradient that is never used.
"""

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from thalweg._torch import find_layers


def truncate_backward(model: nn.Module) -> list[RemovableHandle]:
    """Hook a ``transformers`` model so that backward stops at the lowest trained layer."""
    layers = find_layers(model)
    if layers is None or not hasattr(model, "enable_input_require_grads"):
        return []
    handles = [layers[0].register_forward_pre_hook(_drop_idle_gradient)]
    return handles + [layer.register_forward_pre_hook(_feed_reentrant) for layer in layers]


def _drop_idle_gradient(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if args and isinstance(args[0], Tensor) and args[0].requires_grad and not _is_trained(args[0]):
        return (args[0].detach(), *args[1:])
    return None


def _is_trained(tensor: Tensor) -> bool:
    """Whether a tensor depends on a trained parameter, going by the graph and not by names."""
    nodes: list[Any] = [tensor.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if isinstance(getattr(node, "variable", None), nn.Parameter):
                return True
            nodes += [earlier for earlier, _ in node.next_functions]
    return isinstance(tensor, nn.Parameter)


def _feed_reentrant(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    # Reentrant checkpointing gives a layer's weights no gradient unless its input wants one.
    starved = bool(args) and isinstance(args[0], Tensor) and not args[0].requires_grad
    checkpointed = getattr(layer, "gradient_checkpointing", False)
    if starved and checkpointed and any(p.requires_grad for p in layer.parameters()):
        return (args[0].detach().requires_grad_(), *args[1:])
    return None
