"""States that earlier releases saved must still load. Never regenerate these: add new ones.

``v1/networks.pt`` holds, by name, a state, an input and the answer that it gave.
"""

from pathlib import Path

import pytest
import torch

from thalweg.equivariant import Action, EquivariantMLP
from thalweg.probes import CollapseProbe, ETFHeads

PATH = Path(__file__).parent / "v1" / "networks.pt"
NODES, RING = Action.symmetric(4), Action.cyclic(5)
# A weight's meaning is its orbit's number, in the closed form as in a table.
MODULES = {
    "graphs": lambda: EquivariantMLP(NODES**2, NODES, 2, 1, width=3),
    "rings": lambda: EquivariantMLP(RING + RING**0, RING**2, 2, 1, width=3),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_version_1_network_gives_its_answers(name):
    state, x, expected = torch.load(PATH, weights_only=True)[name]
    (net := MODULES[name]()).load_state_dict(state)
    torch.testing.assert_close(net(x), expected)
    state._metadata["layers.2"]["version"] = 2
    with pytest.raises(ValueError, match="version 2"):
        net.load_state_dict(state)


def test_version_1_heads_and_a_probe_give_their_measures():
    saved = torch.load(PATH, weights_only=True)
    (heads := ETFHeads(6, [3, 2], seed=9)).load_state_dict(saved["heads"])
    state, batch, expected = saved["probe"]
    (probe := CollapseProbe([3, 2])).load_state_dict(state)
    probe.update(*batch)
    assert probe.compute(heads.weights, chance=False) == pytest.approx(expected, rel=1e-4, abs=1e-6)
