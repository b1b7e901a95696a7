"""A diffusion model trained on a few digits, plainly and with each remedy for copying."""

import copy
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor

from thalweg._torch import foreach_lerp_
from thalweg.diffusion import WildDataset, copy_rate, frechet_distance, worst_case
from thalweg.verify._denoiser import Denoiser, train_features

PLAIN, STOPPED, NOISE, WILD = "plain", "plain, stopped early", "noise twins", "WILD"
RADIUS, DROPOUT, THEMSELVES = "WILD, radius 0.2", "dropout 0.1", "the training digits"
CHECKPOINTS, _RATE, _AVERAGE = 5, 3e-3, 0.99
Scores = dict[str, float]


@dataclass(frozen=True)
class Scale:
    """The size of the experiment. The first ``dropout_seeds`` seeds have that control too."""

    seeds: int
    dropout_seeds: int
    epochs: int = 3000
    digits: int = 50
    width: int = 192
    samples: int = 1000
    classifier_steps: int = 400


class _Run:
    """A model in training, with one full batch per step."""

    def __init__(self, model: Denoiser, seed: int) -> None:
        self.model, self.average, self._seed = model, copy.deepcopy(model).eval(), seed
        # With beta2 = 0.999 and no gradient clipping the loss often diverges, and a diverged model
        # copies nothing.
        self._adam = torch.optim.Adam(model.parameters(), _RATE, (0.9, 0.99), fused=True)
        self._epoch = 0

    def train(self, data: Tensor | WildDataset, until: int) -> list[float]:
        """Train up to an epoch, and return the shift of each refresh."""
        weights, shifts = list(self.model.parameters()), []
        averages = [weight.detach() for weight in self.average.parameters()]
        for epoch in range(self._epoch, until):
            # Seed each epoch, so that all arms see the same noise.
            torch.default_generator.manual_seed(self._seed * 10**6 + epoch)
            if not isinstance(data, Tensor) and data.set_epoch(epoch):
                shifts.append(data.shift)
            batch = (
                data
                if isinstance(data, Tensor)
                else torch.stack([data[row] for row in range(len(data))])
            )
            self.model.losses(batch).mean().backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
            self._adam.step()
            self._adam.zero_grad()
            with torch.no_grad():
                foreach_lerp_(averages, weights, 1 - _AVERAGE)  # type: ignore[arg-type]
        self._epoch = until
        return shifts


class FewDigits:
    """scikit-learn's digits from -1 to 1, and the features that judge samples of them."""

    def __init__(self, scale: Scale) -> None:
        pixels, labels = load_digits(return_X_y=True)
        self._scale, self._images = scale, torch.tensor(pixels / 8 - 1).float()
        squares = self._images.view(-1, 1, 8, 8)
        self._features = train_features(squares, torch.tensor(labels), scale.classifier_steps)

    @torch.random.fork_rng(devices=[])
    def run(self, seed: int) -> dict[str, Any]:
        """Return each arm's scores, and those of the plain run's checkpoints."""
        scale = self._scale
        torch.default_generator.manual_seed(seed)
        order = torch.randperm(len(self._images))
        train, held = self._images[order[: scale.digits]], self._images[order[scale.digits :]]
        target, plain = self._features(held), _Run(Denoiser(64, scale.width), seed)

        @torch.no_grad()
        def score(run: _Run) -> Scores:
            torch.default_generator.manual_seed(seed)
            samples, loss = run.average.sample(scale.samples), run.average.losses(held).mean()
            distance = frechet_distance(self._features(samples), target)
            return {"distance": distance, "copies": copy_rate(samples, train), "loss": float(loss)}

        dropping, checkpoints = copy.deepcopy(plain), []
        for part in range(1, CHECKPOINTS + 1):
            plain.train(train, epoch := scale.epochs * part // CHECKPOINTS)
            checkpoints.append(score(plain) | {"epoch": epoch})
            if part == 1:
                # The first checkpoint is the end of the default warm-up.
                wild, even, noisy = (copy.deepcopy(plain) for _ in range(3))
        arms: dict[str, Any] = {
            PLAIN: checkpoints[-1],
            STOPPED: min(checkpoints, key=lambda s: s["distance"]),
        }
        options: dict[str, Any] = {"epochs": scale.epochs, "seed": seed, "clamp": (-1, 1)}
        for name, run, radius in ((RADIUS, even, 0.2), (WILD, wild, None)):
            twins = WildDataset(train, run.model.losses, model=run.model, radius=radius, **options)
            shift = statistics.fmean(run.train(twins, scale.epochs) or [0.0])
            arms[name] = score(run) | {"shift": shift}
        twins = WildDataset(train, at_random, steps=1, radius=noise_radius(train, shift), **options)
        shift = statistics.fmean(noisy.train(twins, scale.epochs) or [0.0])
        arms[NOISE] = score(noisy) | {"shift": shift}
        if seed < scale.dropout_seeds:
            dropping.model.dropout = 0.1
            dropping.train(train, scale.epochs)
            arms[DROPOUT] = score(dropping)
        distance = frechet_distance(self._features(train), target)
        arms[THEMSELVES] = {"distance": distance, "copies": copy_rate(train, train)}
        return {"arms": arms, "checkpoints": checkpoints}


def at_random(batch: Tensor) -> Tensor:
    """Return a loss whose gradient is Gaussian noise."""
    return batch * torch.randn_like(batch)


def noise_radius(images: Tensor, shift: float) -> float:
    """Return the size of the noise of which the clamp leaves an RMS of ``shift``."""
    radius = shift
    for _ in range(3 if shift else 0):
        moved = worst_case(at_random, images, steps=1, radius=radius) - images
        radius *= shift / float(moved.square().mean().sqrt())
    return radius
