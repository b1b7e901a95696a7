"""Context managers that change the user's model for the gradient ascent, and restore it."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def first_weight(model: object) -> Tensor | None:
    """Return a floating-point parameter, whose device and dtype the inputs should have."""
    weights = model.parameters() if isinstance(model, nn.Module) else iter(())
    return next((weight for weight in weights if weight.is_floating_point()), None)


@contextlib.contextmanager
def evaluating(model: nn.Module | None) -> Iterator[None]:
    """Switch to eval mode, and then give each submodule its own mode back."""
    modes = [(module, module.training) for module in model.modules()] if model is not None else []
    try:
        if model is not None:
            model.eval()
        yield
    finally:
        # Parents first, and through train(), which a module may override to merge its weights.
        for module, training in modes:
            if module.training != training:
                module.train(training)


@contextlib.contextmanager
def without_ddp(model: object) -> Iterator[None]:
    """Send calls of a DDP wrapper straight to the module inside.

    The wrapper would broadcast buffers, and then wait for gradients of the weights that never come.
    """
    modules = model.modules() if isinstance(model, nn.Module) else iter(())
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    before = [vars(wrapper).get("forward") for wrapper in wrappers]
    for wrapper in wrappers:
        vars(wrapper)["forward"] = wrapper.module
    try:
        yield
    finally:
        for wrapper, forward in zip(wrappers, before, strict=True):
            del vars(wrapper)["forward"]
            if forward is not None:
                vars(wrapper)["forward"] = forward
