"""Physics-informed networks on three PDEs in two variables."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.verify._paper import find_data

_WIDTH, _RADIUS, _REYNOLDS = 32, 0.1, 40
_CENTRES = 0.3 * torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
_DECAY = _REYNOLDS / 2 - math.sqrt(_REYNOLDS**2 / 4 + 4 * math.pi**2)


class Net(nn.Module):
    """Three tanh layers with Glorot initialisation, and forward-mode derivatives."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        sizes = [(2, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, outputs)]
        self.layers = [nn.Linear(*size) for size in sizes]
        self.all = nn.ModuleList(self.layers)
        for layer in self.layers:
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, points: Tensor) -> Tensor:
        """Return (points, outputs)."""
        for layer in self.layers[:-1]:
            points = layer(points).tanh()
        return self.layers[-1](points)

    def jet(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values, and their first and second derivatives along each of the two axes.

        This takes half the time of differentiating twice by autograd.
        """
        value, first = self.layers[0](points), self.layers[0].weight.T[:, None]
        second: Tensor | None = None
        for layer in self.layers[1:]:
            value = value.tanh()
            slope = 1 - value * value
            outer = slope * first
            bend = outer * first * (-2 * value)
            second = (bend if second is None else bend.addcmul(slope, second)) @ layer.weight.T
            value, first = layer(value), outer @ layer.weight.T
        return value, first, second  # type: ignore[return-value]


@dataclass(frozen=True)
class Problem:
    """A PDE's losses, of which the first ``equations`` are residuals; and its true solution."""

    outputs: int
    equations: int
    losses: Callable[[Net], list[Tensor]]
    points: Tensor
    solution: Tensor

    def errors(self, net: Net) -> dict[str, float]:
        """Return the relative L2 error on each half of the solution's points."""
        with torch.no_grad():
            misses = net(self.points) - self.solution
        # At random, since every other point of a Sobol sequence lies in one half of the square.
        order = torch.randperm(len(misses), generator=torch.Generator().manual_seed(0))
        halves = dict(zip(("validation", "test"), order.chunk(2), strict=True))
        return {k: float(misses[at].norm() / self.solution[at].norm()) for k, at in halves.items()}


def _sobol(count: int, seed: int) -> Tensor:
    return torch.quasirandom.SobolEngine(2, scramble=True, seed=seed).draw(count)


def _edge(count: int) -> Tensor:
    """Return points spread evenly around the unit square."""
    along = (torch.arange(count // 4) + 0.5) / (count // 4)
    sides = [torch.stack([along, torch.full_like(along, end)], 1) for end in (0.0, 1.0)]
    return torch.cat([*sides, *(side.flip(1) for side in sides)])


def standing_wave(at: Tensor) -> Tensor:
    """Return the wave equation's solution."""
    return (math.pi * at[:, :1]).sin() * (2 * math.pi * at[:, 1:]).cos()


def wave(seed: int) -> Problem:
    """``u_tt = 4 u_xx`` on the unit square, solved by ``sin(pi x) cos(2 pi t)``."""
    inside, (start, _, *walls) = _sobol(256, seed), _edge(128).chunk(4)
    ends, points = torch.cat(walls), _sobol(2048, 0)

    def losses(net: Net) -> list[Tensor]:
        second, (value, first, _) = net.jet(inside)[2], net.jet(start)
        misses = second[1] - 4 * second[0], net(ends), value - standing_wave(start), first[1]
        return [miss.square().mean() for miss in misses]

    return Problem(1, 1, losses, points, standing_wave(points))


def _outside_discs(points: Tensor) -> Tensor:
    return points[(points[:, None] - _CENTRES).norm(dim=2).amin(1) > _RADIUS]


def _circles(count: int) -> Tensor:
    angles = torch.arange(count // 4) * (8 * math.pi / count)
    return (_CENTRES[:, None] + _RADIUS * torch.stack([angles.cos(), angles.sin()], 1)).flatten(
        0, 1
    )


def laplace_series(points: Tensor) -> Tensor:
    """Return Poisson2d-C's solution, by fitting harmonic functions to its boundary."""

    def basis(at: Tensor) -> Tensor:
        z, centres = (
            torch.view_as_complex(p.double().contiguous())[:, None] for p in (at, _CENTRES)
        )
        poles = _RADIUS / (z - centres.T)
        powers = torch.cat(
            [poles**k for k in range(1, 13)] + [(z / 0.7) ** k for k in range(41)], 1
        )
        return torch.cat([poles.abs().log(), powers.real, powers.imag], 1)

    walls, circles = _edge(800) - 0.5, _circles(400)
    wanted = np.repeat([1.0, 0.0], [len(walls), len(circles)])
    fitted = np.linalg.lstsq(basis(torch.cat([walls, circles])).numpy(), wanted, rcond=None)[0]
    return (basis(points) @ torch.from_numpy(fitted)).float()[:, None]


def poisson_reference() -> tuple[Tensor, Tensor, str]:
    """Return points, the solution there, and its source."""
    if (path := find_data("pinn-reference/poisson2d_c.csv.gz")) is None:
        points = _outside_discs(_sobol(1400, 0) - 0.5)
        return points, laplace_series(points), "a series of harmonic functions"
    table = torch.from_numpy(np.loadtxt(path, np.float32, delimiter=",", skiprows=1))
    return table[:, :2], table[:, 2:], "PINNacle's finite elements"


def poisson(seed: int) -> Problem:
    """Poisson2d-C: Laplace's equation on a square less four discs; 1 on its edge, 0 on theirs."""
    inside = _outside_discs(_sobol(256, seed) - 0.5)[:160]
    walls, circles = _edge(64) - 0.5, _circles(64)

    def losses(net: Net) -> list[Tensor]:
        misses = net.jet(inside)[2].sum(0), net(walls) - 1, net(circles)
        return [miss.square().mean() for miss in misses]

    return Problem(1, 1, losses, *poisson_reference()[:2])


def flow(at: Tensor) -> Tensor:
    """Return Kovasznay's u, v and p."""
    fade, angle = (_DECAY * at[:, 0]).exp(), 2 * math.pi * at[:, 1]
    across = _DECAY / (2 * math.pi) * fade * angle.sin()
    return torch.stack([1 - fade * angle.cos(), across, (1 - fade**2) / 2], 1)


def kovasznay(seed: int) -> Problem:
    """Kovasznay's steady flow at Re 40: two momenta, continuity, and u, v and p on the boundary."""
    inside, walls, points = (
        unit * torch.tensor([1.5, 2.0]) - 0.5
        for unit in (_sobol(256, seed), _edge(128), _sobol(2048, 0))
    )

    given = flow(walls)

    def losses(net: Net) -> list[Tensor]:
        value, first, second = net.jet(inside)
        change = value[:, :1] * first[0] + value[:, 1:2] * first[1] - second.sum(0) / _REYNOLDS
        misses = [change[:, 0] + first[0, :, 2], change[:, 1] + first[1, :, 2]]
        misses += [first[0, :, 0] + first[1, :, 1], *(net(walls) - given).T]
        return [miss.square().mean() for miss in misses]

    return Problem(3, 3, losses, points, flow(points))
