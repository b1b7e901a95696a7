"""Is Adam better than SGD on the handwritten digits, once both are tuned equally hard?"""

import functools
from typing import Any

import torch
from scipy.stats import loguniform
from sklearn.datasets import load_digits
from torch import nn

from thalweg.compare import Arm, compare

images, y = map(torch.tensor, load_digits(return_X_y=True))
x, order = images.float() / 16, torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
parts = dict(zip(("train", "validation", "test"), order.chunk(3), strict=True))


def train(kind: type, settings: dict[str, Any], seed: int) -> dict[str, Any]:
    """Train one network, and return its losses."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    optimizer, curve = kind(model.parameters(), **settings), []

    def losses(part: str) -> torch.Tensor:
        return nn.functional.cross_entropy(model(x[parts[part]]), y[parts[part]], reduction="none")

    for step in range(80):
        optimizer.zero_grad()
        (value := losses("train").mean()).backward()
        optimizer.step()
        curve.append((step, value.item()))
    scores = {part: losses(part).mean().item() for part in ("validation", "test")}
    return scores | {"per_example": losses("test"), "curve": curve}


if __name__ == "__main__":
    sgd, adam = (functools.partial(train, kind) for kind in (torch.optim.SGD, torch.optim.Adam))
    arms = {
        "sgd": Arm(sgd, {"lr": loguniform(1e-2, 1), "momentum": [0.0, 0.9]}),
        "adam": Arm(adam, {"lr": loguniform(3e-3, 0.3)}),
    }
    result = compare(arms, baseline="sgd", direction="min")
    print(result)
    for name, arm in result.items():
        curve = arm.runs[0].curve
        print(f"{name}: training loss {curve[0][1]:.3f} -> {curve[-1][1]:.3f}")
