"""A history of iterates in bounded memory, and the error of their mean by batch means."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

BLOCKS = 16
_MOST_SUMS, _FEWEST_SUMS, _MOST_NUMBERS = 1024, 64, 2**25
_FALSE_ALARM = 0.002


@dataclass(frozen=True)
class History:
    """Sums of ``width`` consecutive points each, and the sum of the ``pending`` ones after them."""

    sums: tuple[Tensor, ...] = field(default=(), repr=False)
    width: int = 1
    rest: Tensor | None = None
    pending: int = 0

    def plus(self, point: Tensor) -> "History":
        """Return the history with one more point. When it is full, neighbours are merged."""
        rest = point if self.rest is None else self.rest + point
        if self.pending + 1 < self.width:
            return History(self.sums, self.width, rest, self.pending + 1)
        room = max(_FEWEST_SUMS, min(_MOST_SUMS, _MOST_NUMBERS // point.numel() // 2 * 2))
        if len(self.sums) < room:
            return History((*self.sums, rest), self.width)
        merged = tuple(a + b for a, b in zip(self.sums[::2], self.sums[1::2], strict=True))
        return History(merged, 2 * self.width, rest, self.width)

    def settled(self, reduce: Callable[[Tensor], Tensor]) -> "History":
        """Return the history without its transient, as seen in ``reduce`` of the stacked sums.

        The marginal standard error rule (White, 1997) finds where the transient falls below the
        points' noise. Their mean is far more precise than one point, so twice that many are left
        out.
        """
        count = len(self.sums)
        if count < BLOCKS:
            return History()
        points = reduce(torch.stack(self.sums)).flip(0)
        points, kept = points - points[0], torch.arange(1, count + 1).to(points)
        spread = points.square().sum(1).cumsum(0) - points.cumsum(0).square().sum(1) / kept
        cut = int((spread / kept**2)[max(BLOCKS, count // 4) - 1 :].flip(0).argmin())
        return replace(self, sums=self.sums[min(2 * cut, (cut + count) // 2, count - BLOCKS) :])

    @property
    def count(self) -> int:
        """The number of points."""
        return len(self.sums) * self.width + self.pending

    def mean(self) -> Tensor:
        """Return the mean of all points."""
        return (
            torch.stack([*self.sums, *([] if self.rest is None else [self.rest])]).sum(0)
            / self.count
        )

    def block_means(self) -> Tensor:
        """Return the means of 16 equal consecutive blocks, without the oldest remainder."""
        each = len(self.sums) // BLOCKS
        starts = range(len(self.sums) % BLOCKS, len(self.sums), each)
        totals = [torch.stack(self.sums[start : start + each]).sum(0) for start in starts]
        return torch.stack(totals) / (each * self.width)


def _quantile(tail: float, freedom: int) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, tail))


def half_width(means: Tensor, level: float) -> Tensor:
    """Return the half-width of the t confidence interval for the mean of these block means."""
    return _quantile((1 - level) / 2, len(means) - 1) * means.std(0) / len(means) ** 0.5


def drifts(means: Tensor, floor: Tensor) -> bool:
    """Whether the two halves' means differ by more than chance and ``floor``, in any coordinate.

    The noise is that of the later half about a line, so that a transient cannot hide in its own
    spread. The test allows for the number of coordinates.
    """
    early, late = means.chunk(2)
    times = torch.linspace(-1, 1, len(late), dtype=late.dtype, device=late.device)[:, None]
    centred, freedom = late - late.mean(0), len(late) - 2
    residuals = centred - times * (times * centred).sum(0) / times.square().sum()
    error = (residuals.square().sum(0) / freedom * 2 / len(late)).sqrt()
    chance = _quantile(_FALSE_ALARM / 2 / means.shape[1], freedom) * error
    return bool(((early.mean(0) - late.mean(0)).abs() > torch.maximum(chance, floor)).any())
