"""Keeping DDP away from the optimizers that combine gradients across ranks by themselves."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from thalweg._torch._protocols import sink_of

NO_DDP = (
    "This optimizer combines the ranks' gradients by itself and cannot run under "
    "DistributedDataParallel, which fixes its parameters when it wraps. Pass the bare model, and "
    "process_group=; in a Trainer, add LeanLossMixin."
)


def bare_if_voting(model: nn.Module) -> nn.Module:
    """Return the module inside a DDP wrapper, if its optimizer combines gradients by itself."""
    return model.get_submodule("module") if _wraps_a_voter(model) else model


def refuse_voting_under(wrapper: nn.Module | None) -> None:
    """Raise if a DDP wrapper holds weights that such an optimizer trains."""
    if _wraps_a_voter(wrapper):
        raise TypeError(NO_DDP)


def _wraps_a_voter(model: nn.Module | None) -> bool:
    return isinstance(model, DistributedDataParallel) and any(
        sink_of(parameter) is not None for parameter in model.parameters()
    )
