"""A network of equivariant layers (Pacini et al., ICLR 2026, arXiv:2510.15814)."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from thalweg._checks import check_integer
from thalweg.equivariant._action import Action, check_actions
from thalweg.equivariant._linear import EquivariantLinear, check_shape
from thalweg.equivariant._tuples import entry_mask
from thalweg.errors import InputError


class EquivariantMLP(nn.Module):
    """An MLP of ``depth`` equivariant layers between a lift and a readout, with activations.

    The lift and the readout are ``nn.Linear`` on each entry's channels. With a readout, a wide
    enough network approximates any continuous equivariant function, unless that function must
    distinguish inputs that the network cannot; :func:`separation` finds those inputs. It maps (...,
    source.size, in_channels) to (..., target.size, out_channels).

    Args:
        source: How the group permutes the input's entries.
        target: How it permutes the output's; ``source ** 0`` for an invariant network.
        in_channels: The number of channels of each input entry.
        out_channels: The number of channels of each output entry.
        hidden: The action between the equivariant layers; ``source`` by default.
        width: The number of hidden channels.
        depth: The number of equivariant layers.
        lift: Whether to begin with an ``nn.Linear`` on the channels.
        readout: Whether to end with an ``nn.Linear`` on the channels.
        activation: A class or function that returns an elementwise activation module.
        seed: Seeds the initial weights, and leaves the global random state alone. With None they
            are drawn from that state, as in ``torch.nn``.

    Example:
        >>> nodes = Action.symmetric(7)
        >>> net = EquivariantMLP(nodes**2, nodes**0, 1, 1, depth=3, seed=0)
        >>> net(torch.ones(5, 49, 1)).shape
        torch.Size([5, 1, 1])
    """

    def __init__(
        self,
        source: Action,
        target: Action,
        in_channels: int,
        out_channels: int,
        *,
        hidden: Action | None = None,
        width: int = 64,
        depth: int = 2,
        lift: bool = True,
        readout: bool = True,
        activation: Callable[[], nn.Module] = nn.GELU,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        hidden = source if hidden is None else hidden
        check_actions(source=source, target=target, hidden=hidden)
        sizes = {"in_channels": in_channels, "out_channels": out_channels, "width": width}
        for name, value in (sizes | {"depth": depth}).items():
            check_integer(name, value, least=1)
        if isinstance(activation, nn.Module) or not callable(activation):
            raise InputError(
                "activation must be a class or function that makes a module, such as nn.ReLU and "
                f"not nn.ReLU(), got {activation!r}."
            )
        self.source, self.target, self.hidden = source, target, hidden
        self.in_channels, self.out_channels, self.width = in_channels, out_channels, width
        self.depth, self.lift, self.readout = depth, bool(lift), bool(readout)
        if seed is None:
            self.layers = self._build(activation)
            return
        check_integer("seed", seed, least=0)
        # Drawn on the CPU, so that a seed gives the same weights on every device.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(int(seed))
            self.layers = self._build(activation)
        self.to(torch.get_default_device())

    def _build(self, activation: Callable[[], nn.Module]) -> nn.Sequential:
        actions = [self.source, *[self.hidden] * (self.depth - 1), self.target]
        steps = [*[None] * self.lift, *itertools.pairwise(actions), *[None] * self.readout]
        widths = [self.in_channels, *[self.width] * (len(steps) - 1), self.out_channels]
        layers: list[nn.Module] = []
        for step, channels in zip(steps, itertools.pairwise(widths), strict=True):
            if layers:
                layers.append(activation())
            layers.append(EquivariantLinear(*step, *channels) if step else nn.Linear(*channels))
        return nn.Sequential(*layers)

    def forward(self, x: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """Apply the network.

        Args:
            x: (..., source.size, in_channels); with a mask, (..., n or n², in_channels).
            mask: Booleans of shape (..., n) that are True for an input's real nodes, for a network
                on sets or graphs. n may be any size. Each input gives what it would give alone,
                whatever its padding holds, and the output's padding is 0.
        """
        if mask is None:
            check_shape(x, self.source, self.in_channels)
            return self.layers(x)
        equivariant = [layer for layer in self.layers if isinstance(layer, EquivariantLinear)]
        reads = equivariant[0].check_mask(x, mask, self.in_channels).reads
        # Zero the padding before the lift, since a NaN in it would reach the lift's gradient.
        x = torch.where(entry_mask(mask, reads), x, 0)
        for layer in self.layers:
            x = layer(x, mask=mask) if isinstance(layer, EquivariantLinear) else layer(x)
        return torch.where(entry_mask(mask, equivariant[-1].closed_form().writes), x, 0)
