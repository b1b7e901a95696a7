import itertools
import math

import pytest
import torch

from tests.tiny import DEVICE
from thalweg.equivariant import Action, EquivariantLinear, EquivariantMLP

NODES = Action.symmetric(5)
MASK = torch.tensor(
    [[1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 0, 1], [0, 0, 1, 0, 0, 1, 0], [1] + [0] * 6]
)
MASK = MASK.bool().to(DEVICE)


def by_definition(layer, x, nodes, reads, writes):
    """Each output is the bias, plus each pattern's weight on the mean of its inputs."""
    patterns, out = layer.mixer.tuples.patterns, x.new_zeros(7**writes, layer.out_channels)

    def place(indices):
        return sum(index * 7**power for power, index in enumerate(reversed(indices)))

    for to in itertools.product(nodes, repeat=writes):
        groups = {}
        for source in itertools.product(nodes, repeat=reads):
            order = list(dict.fromkeys(to + source))
            groups.setdefault(tuple(map(order.index, to + source)), []).append(x[place(source)])
        out[place(to)] = layer.bias[int(len(set(to)) > 1)] + sum(
            torch.stack(rows).mean(0) @ layer.weight[patterns.index(pattern)]
            for pattern, rows in groups.items()
        )
    return out


@pytest.mark.parametrize(
    ("reads", "writes"), [(1, 0), (1, 1), (0, 1), (1, 2), (2, 0), (2, 1), (2, 2)]
)
def test_a_masked_layer_is_the_layer_on_each_inputs_own_nodes(reads, writes):
    torch.manual_seed(0)
    layer = EquivariantLinear(NODES**reads, NODES**writes, 2, 3).to(DEVICE, torch.float64)
    torch.nn.init.normal_(layer.bias)
    x = torch.randn(4, 7**reads, 2, dtype=torch.float64, device=DEVICE)
    wanted = [
        by_definition(layer, one, own.nonzero()[:, 0].tolist(), reads, writes)
        for one, own in zip(x, MASK, strict=True)
    ]
    torch.testing.assert_close(layer(x, mask=MASK), torch.stack(wanted))


@pytest.mark.parametrize("order", [1, 2])
def test_padding_changes_neither_a_networks_output_nor_its_gradients(order):
    net = EquivariantMLP(NODES**order, NODES, 2, 3, hidden=NODES**2, width=8, seed=0).to(DEVICE)
    x = torch.randn(5**order, 2, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    padded = x.new_full((*[9] * order, 2), math.nan)
    padded[(slice(2, 7),) * order] = x.view(*[5] * order, 2)
    mask = ((places := torch.arange(9, device=DEVICE)) >= 2) & (places < 7)
    plain, masked = net(x), net(padded.view(-1, 2), mask=mask)
    torch.testing.assert_close(masked, torch.nn.functional.pad(plain, (0, 0, 2, 2)))
    slopes = [torch.autograd.grad(out.square().sum(), net.parameters()) for out in (plain, masked)]
    torch.testing.assert_close(*slopes)


def test_a_mask_that_cannot_be_used_is_refused():
    ring, x = Action.cyclic(7), torch.zeros(4, 7, 1, device=DEVICE)
    for action, mask, words in [
        (ring, MASK, "Other groups"),
        (NODES, MASK.float(), "boolean"),
        (NODES, MASK[:, :6], r"must have shape \(4, 6, 1\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            EquivariantMLP(action, action, 1, 1).to(DEVICE)(x, mask=mask)
