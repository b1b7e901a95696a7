"""Finding a model's layers."""

from torch import nn


def find_layers(model: nn.Module) -> nn.ModuleList | None:
    """Return the ``nn.ModuleList`` with the most parameters, or None if there is none."""

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and size(m)]
    return max(lists, key=size, default=None)


def is_conv1d(kind: type) -> bool:
    """Whether a class is ``transformers``' Conv1D, a linear layer with its weight transposed."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
