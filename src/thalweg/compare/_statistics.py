"""Seeds, paired intervals and the verdict that follows from them."""

import math
import random
import statistics
from collections.abc import Sequence

import numpy as np
from scipy import special

# Differences that vary by less than this fraction of the scores are float32 rounding noise.
_ROUNDING = 1e-6


def draw_seeds(seed: int, count: int) -> list[int]:
    """Return distinct seeds below 2**31. A larger count extends the same list."""
    # random() is the one stream that Python promises to keep, and journals rely on it.
    generator, seeds = random.Random(seed), dict[int, None]()
    while len(seeds) < count:
        seeds[int(generator.random() * 2**31)] = None
    return list(seeds)


def paired_interval(
    scores: Sequence[float],
    baseline: Sequence[float],
    level: float,
    *,
    comparisons: int = 1,
    per_example: np.ndarray | None = None,
) -> tuple[float, tuple[float, float]]:
    """Return the mean of ``scores - baseline`` and its t interval.

    ``mean +- t(1 - (1 - level) / (2 * comparisons), n - 1) * sd / sqrt(n)``. By Bonferroni's
    inequality, that many such intervals all cover their true values with a chance of ``level``.
    Differences that do not vary give no estimate of the noise, and get an unbounded interval.

    ``per_example`` holds the differences by seed and example. Both are then random effects, and
    the examples' variance is added, with Satterthwaite's degrees of freedom.

    Example:
        >>> mean, (low, high) = paired_interval([2, 4, 6], [1, 2, 3], 0.95)
        >>> mean, round(low, 2), round(high, 2)
        (2.0, -0.48, 4.48)
    """
    differences = [float(a - b) for a, b in zip(scores, baseline, strict=True)]
    count, mean = len(differences), statistics.mean(differences)
    of_seeds = statistics.variance(differences) / count
    of_examples, examples = (0.0, 2) if per_example is None else _of_examples(per_example)
    variance = of_seeds + of_examples
    if math.sqrt(variance * count) <= _ROUNDING * max(map(abs, [*scores, *baseline])):
        return mean, (-math.inf, math.inf)
    shares = of_seeds / variance, of_examples / variance
    freedom = 1 / (shares[0] ** 2 / (count - 1) + shares[1] ** 2 / (examples - 1))
    margin = -float(special.stdtrit(freedom, (1 - level) / (2 * comparisons))) * math.sqrt(variance)
    return mean, (mean - margin, mean + margin)


def _of_examples(differences: np.ndarray) -> tuple[float, int]:
    """Return what the choice of examples adds to the variance of the mean, and their number."""
    seeds, examples = differences.shape
    centred = differences - differences.mean(axis=1, keepdims=True)
    # What varies from seed to seed within an example is in the seeds' variance already.
    within = np.var(centred, axis=0, ddof=1).sum() / (examples - 1)
    return max(
        0.0, float(np.var(centred.mean(axis=0), ddof=1) - within / seeds)
    ) / examples, examples


def verdict_of(interval: tuple[float, float], direction: str) -> str:
    """Return what an interval of differences from the baseline shows."""
    low, high = interval
    if low <= 0 <= high:
        return "no difference shown"
    return "better" if (low > 0) == (direction == "max") else "worse"
