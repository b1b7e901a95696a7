"""The measures of neural collapse, from means and scatters. Each is 0 at full collapse."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from thalweg.probes._moments import Moment

# Directions between the means count if they are above this share of the largest, and above the
# rounding of the means themselves.
_RANK, _ROUNDING = 1e-6, 1e-13


def centred(rows: Tensor) -> Tensor:
    """Return rows less their mean."""
    return rows - rows.mean(0)


def unit(rows: Tensor) -> Tensor:
    """Return rows of length 1. A row of zeros has no direction, and becomes NaN."""
    return rows / rows.norm(dim=1, keepdim=True)


def frame(rows: Tensor) -> tuple[float, float]:
    """Return how far centred rows are from a simplex: in their norms, and in their cosines."""
    norms, directions, count = rows.norm(dim=1), unit(rows), len(rows)
    error = rows.new_zeros(())
    # In strips, since the cosines of 100,000 classes would not fit.
    for start in range(0, count, 1024):
        strip = (directions[start : start + 1024] @ directions.T + 1 / (count - 1)).abs_()
        strip.diagonal(start).zero_()
        error += strip.sum()
    return float(norms.std(correction=0) / norms.mean()), float(error) / (count * (count - 1))


def distinguishable(means: Tensor) -> bool:
    """Return whether there are two means or more, and they differ by more than rounding."""
    return len(means) > 1 and bool(centred(means).norm() > _ROUNDING * means.norm())


def pooled(scatters: Sequence[tuple[Moment, Tensor]]) -> Tensor:
    """Return the scatter of all these moments' samples about their common mean."""
    if len(scatters) == 1:
        return scatters[0][1]
    moments = [one for one, _ in scatters]
    mean = torch.stack([one.total for one in moments]).sum(0) / sum(one.count for one in moments)
    whole = torch.zeros_like(scatters[0][1])
    for one, scatter in scatters:
        whole.add_(scatter).addr_(one.mean() - mean, one.mean() - mean, alpha=one.count)
    return whole


def sampling_share(counts: Tensor, means: Tensor, scatter: Tensor) -> float:
    """Return the share of the spread of the groups' means that is only the error of a mean."""
    samples, groups = int(counts.sum()), len(counts)
    if samples == groups:
        return 1.0
    between = counts.double() @ (means - counts.double() @ means / samples).square().sum(1)
    within = (scatter.trace() - between) / (samples - groups)
    return float(within * (1 / counts).mean() * (groups - 1) / centred(means).square().sum())


def nc1(counts: Tensor, means: Tensor, scatter_along: Callable[[Tensor], Tensor]) -> float:
    """Return ``tr(Sw pinv(Sb)) / K``. ``scatter_along`` sums the total scatter along some rows."""
    _, sizes, directions = torch.linalg.svd(centred(means), full_matrices=False)
    kept = sizes > torch.maximum(_RANK * sizes[0], _ROUNDING * means.norm() / len(sizes))
    # pinv(Sb) / K is scaled.T @ scaled, so the trace needs Sw along these rows alone.
    scaled, samples = directions[kept] / sizes[kept, None], counts.sum()
    mean, total = counts.double() @ means / samples, scatter_along(scaled)
    between = counts.double() @ ((means - mean) @ scaled.T).square().sum(1)
    return float(((total - between) / samples).clamp(min=0))


def self_duality(means: Tensor, head: Tensor) -> float:
    """Return the squared distance of the centred means from their centred rows of the head."""
    means, head = centred(means), centred(head)
    return float((head / head.norm() - means / means.norm()).square().sum())


def joint_within(counts: Tensor, means: Tensor, moment: Moment, scatter: Tensor) -> float:
    """Return the variance within tuples of labels over the mean square of the centred means."""
    between = counts.double() @ (means - moment.mean()).square().sum(1)
    within = (scatter.trace() - between).clamp(min=0) / moment.count
    return float(within / centred(means).square().sum(1).mean())


def feature_sum(labels: Tensor, means: Tensor, heads: Sequence[Tensor]) -> float:
    """Return how far each tuple's mean points from the sum of its rows of the heads."""
    sums = sum((head[labels[:, task]] for task, head in enumerate(heads)), torch.zeros_like(means))
    return float((unit(centred(means)) - unit(centred(sums))).square().sum(1).mean())
