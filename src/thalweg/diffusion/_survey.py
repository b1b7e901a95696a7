"""One pass over a dataset, so that bad samples raise before the warm-up and not after."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from thalweg.diffusion._ascent import Ascent
from thalweg.diffusion._items import sample_of
from thalweg.errors import InputError

# This many items are read twice to detect augmentation. A random flip escapes once in 65,536 times.
_READ_AGAIN = 16


@dataclass(frozen=True)
class Survey:
    """Summary statistics of a dataset's samples.

    Attributes:
        shape: Their number, and then the shape of one.
        dtype: Their dtype.
        deviation: The standard deviation of all their elements.
        extremes: The minimum and maximum of all their elements.
        means: The mean of each sample, as a fingerprint. None if the samples change at each read.
    """

    shape: list[int]
    dtype: torch.dtype
    deviation: float
    extremes: tuple[float, float]
    means: Tensor | None

    def matches(self, shape: list[int], means: Tensor | None) -> bool:
        """Return whether those are the same samples in the same order, as far as can be told."""
        if shape != self.shape or means is None or self.means is None:
            return shape == self.shape
        # A tolerance is needed, since latents that are encoded again differ in their last digits.
        return bool((means.cpu() - self.means).abs().max() <= 0.01 * self.deviation)


@torch.random.fork_rng(devices=[])
def survey(dataset: Any, ascent: Ascent) -> Survey:
    """Read and check every sample."""
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, IterableDataset | Mapping):
        raise TypeError(
            f"dataset must be a map-style dataset with a length, got {type(dataset).__name__}."
        )
    if not len(dataset):
        raise InputError("dataset must have at least one item, got none.")
    first, moments, random = sample_of(dataset[0], ascent.key), [], False
    for index in range(len(dataset)):
        sample = sample_of(dataset[index], ascent.key).detach()
        if (sample.shape, sample.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"Item {index} must have the first one's shape and type, {list(first.shape)} and "
                f"{first.dtype}, got {list(sample.shape)} and {sample.dtype}."
            )
        ascent.check(sample, f"Item {index}")
        wide = sample.cpu().double()
        moments.append(torch.stack([*torch.var_mean(wide, correction=0), *wide.aminmax()]))
        if index < _READ_AGAIN and not random:
            random = not torch.equal(sample, sample_of(dataset[index], ascent.key))
    if random:
        warnings.warn(
            "The data set gives another sample at each read, and a twin freezes one random crop or "
            "flip until the next refresh. Wrap the fixed images or latents, and augment after.",
            stacklevel=4,
        )
    variances, means, lows, highs = torch.stack(moments).T
    deviation = float((variances.mean() + means.var(correction=0)).sqrt())
    shape = [len(dataset), *first.shape]
    extremes = float(lows.min()), float(highs.max())
    return Survey(shape, first.dtype, deviation, extremes, None if random else means.clone())
