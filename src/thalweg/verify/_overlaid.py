"""Two images on one canvas, with a task for each: one backbone, two heads, and their collapse."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thalweg.probes import CollapseProbe, ETFHeads, expected_alignment

CLASSES, WIDTH, NONE = [10, 10], 64, -100
_BATCH = 200


@dataclass(frozen=True)
class Setting:
    """A run's options.

    By default every sample has two independent labels, and heads are learned.
    """

    decay: float = 5e-3
    one_label: bool = False
    correlated: bool = False
    fixed_heads: bool = False


# The six measures of a collapse in which every sample has both labels.
MEASURES = (
    "task0/nc1",
    "task0/head_equiangular",
    "task0/self_duality",
    "cross/0-1",
    "joint/within",
    "joint/feature_sum",
)
BOTH, FIXED, ONE = "both labels", "fixed heads", "one label a sample"
CORRELATED, WEAK = "correlated labels", "weight decay 5e-4"
SETTINGS = {
    BOTH: Setting(),
    WEAK: Setting(decay=5e-4),
    ONE: Setting(one_label=True),
    CORRELATED: Setting(correlated=True),
    FIXED: Setting(fixed_heads=True),
}


class Overlaid:
    """Draws training pairs from the first two thirds of some images, and test pairs from the rest.

    Args:
        images: (count, side, side), from 0 to 1.
        labels: Their classes, of 10.
        offset: How far the second image lies below and to the right of the first.
        per_pair: Samples for each of the 100 pairs of labels.
        hidden: The width of the backbone's first two layers.
    """

    def __init__(
        self, images: Tensor, labels: Tensor, *, offset: int, per_pair: int, hidden: int
    ) -> None:
        self._images, self._labels, self._hidden = images, labels, hidden
        self._offset, self._per_pair = offset, per_pair

    @torch.random.fork_rng(devices=[])
    def run(self, setting: Setting, epochs: int, seed: int) -> dict[str, Any]:
        """Return the measures on the training pairs by epoch, and more figures at the end."""
        torch.default_generator.manual_seed(seed)
        known, unknown = torch.arange(len(self._labels)).tensor_split([len(self._labels) * 2 // 3])
        (x, y), (test_x, test_y) = (self._draw(part, setting) for part in (known, unknown))
        widths = (x.shape[1], self._hidden, self._hidden, WIDTH)
        backbone = nn.Sequential()
        for sizes in itertools.pairwise(widths):
            backbone.extend([nn.Linear(*sizes), nn.BatchNorm1d(sizes[1]), nn.ReLU()])
        learned = _Learned(nn.Linear(WIDTH, count) for count in CLASSES)
        heads = ETFHeads(WIDTH, CLASSES, seed=seed) if setting.fixed_heads else learned
        if setting.one_label:
            # Every pair of labels gives half its samples to each task.
            y[: len(y) // 2, 0] = y[len(y) // 2 :, 1] = NONE
        parameters = [*backbone.parameters(), *heads.parameters()]
        optimizer = torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=setting.decay, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
        history = {}
        for epoch in range(1, epochs + 1):
            backbone.train()
            for rows in torch.randperm(len(x)).split(_BATCH):
                optimizer.zero_grad()
                logits = torch.stack(heads(backbone(x[rows])), dim=2)
                (len(CLASSES) * nn.functional.cross_entropy(logits, y[rows])).backward()
                optimizer.step()
            schedule.step()
            if epoch in (1, epochs) or epoch % 10 == 0:
                history[epoch] = _measure(backbone, heads, x, y)
        test = _measure(backbone, heads, test_x, test_y)
        found = {"epochs": list(history), "train": list(history.values()), "test": test}
        return found | ({} if setting.one_label else _alignment(heads, y))

    def _draw(self, pool: Tensor, setting: Setting) -> tuple[Tensor, Tensor]:
        y = torch.cartesian_prod(*map(torch.arange, CLASSES)).repeat(self._per_pair, 1)
        if setting.correlated:
            y[: len(y) // 2, 1] = y[: len(y) // 2, 0]
        chosen = torch.empty_like(y)
        for label in range(CLASSES[0]):
            members, places = pool[self._labels[pool] == label], y == label
            chosen[places] = members[torch.randint(len(members), (int(places.sum()),))]
        first = nn.functional.pad(self._images[chosen[:, 0]], (0, self._offset) * 2)
        second = nn.functional.pad(self._images[chosen[:, 1]], (self._offset, 0) * 2)
        return torch.maximum(first, second).flatten(1), y


class _Learned(nn.ModuleList):
    @property
    def weights(self) -> list[Any]:
        return [head.weight for head in self]

    def forward(self, features: Tensor) -> list[Tensor]:
        return [head(features) for head in self]


@torch.no_grad()
def _measure(backbone: nn.Module, heads: Any, x: Tensor, y: Tensor) -> dict[str, float]:
    features, probe, has = backbone.eval()(x), CollapseProbe(CLASSES), y != NONE
    probe.update(features, y)
    chosen = torch.stack(heads(features), dim=2).argmax(1)
    shares = {"accuracy": chosen == y, "agreement": chosen == probe.nearest_class(features)}
    percent = {name: 100 * float(hits[has].double().mean()) for name, hits in shares.items()}
    return probe.compute(heads.weights, local=True, chance=False) | percent


@torch.no_grad()
def _alignment(heads: Any, y: Tensor) -> dict[str, Any]:
    """Return the mean cosine between the two heads' rows for one class, and what labels predict."""
    first, second = (weight - weight.mean(0) for weight in heads.weights)
    expected = expected_alignment(y, CLASSES).diagonal(CLASSES[0]).mean()
    return {
        "cosine": float(torch.cosine_similarity(first, second).mean()),
        "expected": float(expected),
    }
