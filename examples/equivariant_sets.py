"""Classify handwritten digits as sets of inked pixels, of which each digit has its own number."""

import torch
from sklearn.datasets import load_digits

from thalweg.equivariant import Action, EquivariantMLP

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
ink, places = pixels.sort(descending=True)
mask = (ink > 6)[:, : int((ink > 6).sum(1).max())]
points = torch.stack([places // 8, places % 8], dim=-1)[:, : mask.shape[1]] / 2 - 1.75
print(f"The sets have {mask.sum(1).min()} to {mask.sum(1).max()} points.")

nodes = Action.symmetric(4)  # any size from 4 up gives the same network
net = EquivariantMLP(nodes, nodes**0, 2, 10, width=48)
optimizer = torch.optim.Adam(net.parameters(), 1e-2)


@torch.no_grad()
def test_error() -> float:
    """Return the share of the held-out digits that are wrong."""
    guesses = net(points[1400:], mask=mask[1400:])[:, 0].argmax(1)
    return (guesses != labels[1400:]).float().mean().item()


before = test_error()
for rows in torch.randint(1400, (400, 48)):
    optimizer.zero_grad()
    logits = net(points[rows], mask=mask[rows])[:, 0]
    torch.nn.functional.cross_entropy(logits, labels[rows]).backward()
    optimizer.step()
print(f"held-out error {before:.2f} -> {test_error():.2f}")
