"""What a spectrum says of the noise, the rank, and how far each component can be trusted.

Throughout, ``freedom`` is N, one less than the number of rows, and ``columns`` is p, the number of
columns that vary. Eigenvalues are those of the scatter matrix, not divided by N.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import integrate

_ROUNDS, _NODES = 8, 2049
# Clean sentence embeddings tilt by 0.2 at 50 rows, and by more with more rows. Noisy images gain
# from denoising up to about this tilt.
_MOST_TILT = 0.13


def marchenko_pastur_median(ratio: float) -> float:
    """Return the median eigenvalue of unit noise whose sides are in this ratio, up to 1.

    Example:
        >>> round(marchenko_pastur_median(1.0), 4)
        0.6528
    """
    return float(_quantiles(ratio, np.array(0.5)))


def _quantiles(ratio: float, shares: np.ndarray) -> np.ndarray:
    # In the angle the density is smooth, where in the eigenvalue it has a pole at a ratio of 1.
    angle = np.linspace(1e-6, math.pi, _NODES)
    value = (1 - math.sqrt(ratio)) ** 2 + 4 * math.sqrt(ratio) * np.sin(angle / 2) ** 2
    mass = integrate.cumulative_trapezoid(np.sin(angle) ** 2 / value, initial=0)
    return np.interp(mass[-1] * shares, mass, value)


def is_noise_floor(values: np.ndarray, longer: int, rank: int) -> bool:
    """Return whether the eigenvalues after ``rank`` fall no more steeply than those of noise.

    Their upper and their lower half each give an estimate of the noise variance. The tilt is the
    logarithm of their ratio. For noise it is near 0, with a deviation of under 3 / sqrt(N p).
    """
    bulk = values[rank:]
    expected = _quantiles(len(bulk) / (longer - rank), 1 - (np.arange(len(bulk)) + 0.5) / len(bulk))
    upper, lower = (
        part.sum() / wanted.sum()
        for part, wanted in zip(np.array_split(bulk, 2), np.array_split(expected, 2), strict=True)
    )
    return bool(upper <= lower * math.exp(max(_MOST_TILT, 10 / math.sqrt(len(values) * longer))))


def threshold(freedom: int, columns: int, *, shrink: bool) -> float:
    """Return the eigenvalue, in units of the noise variance, above which a component is kept.

    With shrinkage, a component is kept from the 99% quantile of the largest eigenvalue of pure
    noise. Without it, the component must pass Gavish and Donoho's higher threshold.
    """
    if shrink:
        edge = math.sqrt(freedom) + math.sqrt(columns)
        return edge**2 + 2.02 * edge * (freedom**-0.5 + columns**-0.5) ** (1 / 3)
    ratio = min(freedom, columns) / max(freedom, columns)
    root = math.sqrt(ratio**2 + 14 * ratio + 1)
    return max(freedom, columns) * (2 * (ratio + 1) + 8 * ratio / (ratio + 1 + root))


def noise_and_rank(values: np.ndarray, longer: int, bar: float) -> tuple[float, int]:
    """Return the noise variance and the rank, each estimated given the other.

    Args:
        values: The min(N, p) largest eigenvalues, descending.
        longer: max(N, p).
        bar: See :func:`threshold`. The rank is at most half the number of eigenvalues.
    """
    shorter, rank = len(values), 0
    for _ in range(_ROUNDS):
        expected = (longer - rank) * marchenko_pastur_median((shorter - rank) / (longer - rank))
        variance = max(np.median(values[rank:]) / expected, 1e-12 * values[0] / longer)
        before, rank = rank, min(int((values > variance * bar).sum()), shorter // 2)
        if rank == before:
            break
    return float(variance), rank


@dataclass(frozen=True)
class Spikes:
    """The spiked covariance model of some components, in units of the noise variance.

    Attributes:
        observed: y, the component's variance in the noisy data.
        signal: l, its variance in the clean data.
        direction: c^2, the squared cosine between the direction found and the true one.
        doubt: 1 - t^2, where t is the same cosine for the rows' scores.
    """

    observed: np.ndarray
    signal: np.ndarray
    direction: np.ndarray
    doubt: np.ndarray

    @classmethod
    def of(cls, observed: np.ndarray, aspect: float) -> "Spikes":
        """Return the model for eigenvalues divided by N and the noise variance, and for p / N."""
        observed = np.maximum(observed, (1 + math.sqrt(aspect)) ** 2 * (1 + 1e-6))
        excess = observed - 1 - aspect
        signal = excess * (1 + np.sqrt(1 - 4 * aspect / excess / excess)) / 2
        direction = (1 - aspect / signal / signal) / (1 + aspect / signal)
        return cls(observed, signal, direction, (1 + aspect / signal) / (signal + 1))

    @property
    def gains(self) -> np.ndarray:
        """The root of the Wiener gain, which shrinks a weak component without dropping it."""
        return np.sqrt(self.signal * self.direction / (self.signal * self.direction + 1))

    def stored_point(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the factor from a fitted row's coordinate to its clean mean, and the variance."""
        return np.sqrt(self.signal * (1 - self.doubt) / self.observed), self.signal * self.doubt

    def new_point(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the same for a row that had no part in the fit."""
        variance = self.signal / (self.direction * self.signal + 1)
        return np.sqrt(self.direction) * variance, variance
