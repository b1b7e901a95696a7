"""Chance levels of the neural collapse metrics: under shuffled labels, and for random heads."""

import math
import statistics

import torch
from torch import Tensor

from thalweg.probes import _collapse_metrics as metrics

_DRAWS, _MANY_CLASSES, _SPARE = 5, 256, 256
# The expected squared distance between two independent random unit vectors.
UNRELATED = 2.0


def of_features(counts: Tensor, spectrum: Tensor) -> dict[str, float]:
    """Return the measures of a task's features, were its labels shuffled.

    The measures do not change under a rotation, so the scatter's eigenvalues (ascending) are all
    that they need of the features. A random rotation of the samples stands for the shuffle.
    """
    generator, samples = torch.Generator().manual_seed(0), int(counts.sum())
    spectrum, found = spectrum.flip(0)[: samples - 1].clamp(min=0), []
    # This reflection takes the first axis to the mean of all samples, and the others to contrasts.
    mirror = (counts.double() / samples).sqrt()
    mirror[0] -= 1
    mirror /= mirror.norm()
    for _ in range(_DRAWS if len(counts) <= _MANY_CLASSES else 1):
        block = _corner(len(counts) - 1, len(spectrum), samples - 1, generator) * spectrum.sqrt()
        block = torch.nn.functional.pad(block, (0, 0, 1, 0))
        means = (block - 2 * mirror.outer(mirror @ block)) / counts.double().sqrt()[:, None]
        nc1 = metrics.nc1(counts, means, lambda rows: (rows.square() @ spectrum).sum())
        found.append((nc1, *metrics.frame(metrics.centred(means))))
    medians = map(statistics.median, zip(*found, strict=True))
    return dict(zip(("nc1", "equinorm", "equiangular"), medians, strict=True))


def _corner(height: int, width: int, side: int, generator: torch.Generator) -> Tensor:
    """Return the (height, width) corner of a random rotation matrix of size ``side``."""
    if height < width:
        return _corner(width, height, side, generator).T
    # The rows below the corner count only by their inner products, so a few stand for them all.
    below = min(side - height, width + _SPARE)
    rows = torch.randn(height + below, width, generator=generator, dtype=torch.float64)
    rows[height:] *= math.sqrt((side - height) / max(below, 1))
    return torch.linalg.qr(rows).Q[:height]


def of_head(head: Tensor) -> dict[str, float]:
    """Return the measures of a random head of this shape."""
    generator = torch.Generator().manual_seed(0)
    found = [
        metrics.frame(metrics.centred(torch.randn(head.shape, generator=generator)))
        for _ in range(_DRAWS if len(head) <= _MANY_CLASSES else 1)
    ]
    norms, angles = map(statistics.median, zip(*found, strict=True))
    return {"head_equinorm": norms, "head_equiangular": angles, "self_duality": UNRELATED}


def of_cosine(width: int) -> float:
    """Return the mean absolute cosine of two random directions."""
    return math.exp(math.lgamma(width / 2) - math.lgamma((width + 1) / 2)) / math.sqrt(math.pi)


def of_joint_within(counts: Tensor) -> float:
    """Return the variance within tuples over that of their means, were the tuples shuffled."""
    if len(counts) < 2:
        return math.nan
    between = float((1 / counts.double()).mean()) * (1 - 1 / len(counts))
    return (1 - len(counts) / int(counts.sum())) / between
