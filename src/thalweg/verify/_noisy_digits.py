"""A small classifier on scikit-learn's digits, with many of its labels wrong."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

TRAIN, VALIDATION, NOISE, BATCH = 800, 300, 0.4, 128
_EVERY = 10
# Turns SGD into the optimizer to use, and says how large its auxiliary batch is.
Wrap = Callable[[torch.optim.Optimizer], tuple[Any, int]]


class NoisyDigits:
    """The seed determines the split, the wrong labels, the initial weights and the batches."""

    def __init__(self) -> None:
        images, labels = load_digits(return_X_y=True)
        # One mean and deviation serve all pixels. Per pixel, the rarely inked ones would dwarf the
        # rest.
        images = (images - images.mean()) / images.std()
        self._images, self._labels = torch.tensor(images).float(), torch.tensor(labels)

    def run(self, wrap: Wrap, steps: int, seed: int) -> list[tuple[int, float, float]]:
        """Return the step, and the accuracy in % on noisy validation and on clean test images."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            order = torch.randperm(len(self._labels))
            x, y, seen = self._images[order], self._labels[order], TRAIN + VALIDATION
            wrong = torch.randperm(seen)[: round(NOISE * seen)]
            y[wrong] = (y[wrong] + torch.randint(1, 10, wrong.shape)) % 10
            model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

        def closure(rows: Tensor) -> Callable[[], object]:
            return lambda: F.cross_entropy(model(x[rows]), y[rows]).backward()

        sgd = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9, weight_decay=5e-4)
        (optimizer, aux), curve = wrap(sgd), []
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, steps)
        streams = [_batches(size, seed + size) for size in (BATCH, aux) if size]
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            optimizer.step(*(closure(next(stream)) for stream in streams))
            schedule.step()
            if step % _EVERY == 0 or step == steps:
                with torch.no_grad():
                    right = 100.0 * (model(x[TRAIN:]).argmax(1) == y[TRAIN:])
                parts = right[:VALIDATION], right[VALIDATION:]
                curve.append((step, parts[0].mean().item(), parts[1].mean().item()))
        return curve


def _batches(size: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(TRAIN, generator=generator)[: TRAIN - TRAIN % size].split(size)
