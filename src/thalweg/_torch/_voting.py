"""Keeping the optimizers that vote or average by themselves apart from DDP."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from thalweg._torch._protocols import sink_of

NO_DDP = (
    "This optimizer combines the ranks' gradients by itself and cannot run under "
    "DistributedDataParallel, which fixes its parameters when it wraps. Pass the bare model, and "
    "process_group=; in a Trainer, add LeanLossMixin."
)


def bare_if_voting(model: nn.Module) -> nn.Module:
    """Return the module inside a DDP wrapper, if an optimizer keeps the ranks in step."""
    return model.get_submodule("module") if _wraps_a_voter(model) else model


def refuse_voting_under(wrapper: nn.Module | None) -> None:
    """Refuse a DDP wrapper around weights that such an optimizer trains."""
    if _wraps_a_voter(wrapper):
        raise TypeError(NO_DDP)


def _wraps_a_voter(model: nn.Module | None) -> bool:
    return isinstance(model, DistributedDataParallel) and any(
        sink_of(parameter) is not None for parameter in model.parameters()
    )
