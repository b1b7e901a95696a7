"""The batch that grows at every step (Wang et al., ICLR 2026, arXiv:2602.14208)."""

import numpy as np

from thalweg._checks import check_integer
from thalweg.batching._bins import Bins
from thalweg.batching._law import ScalingLaw, loss_of, warn_if_extrapolating
from thalweg.batching._plan import Plan
from thalweg.batching._seesaw import MOST_STEPS
from thalweg.batching._switch import check_budget
from thalweg.errors import InputError

_LENGTHS, _BINS, _HALVINGS = 200, 300, 60


def growing_batch(
    law: ScalingLaw,
    *,
    total_samples: int,
    min_batch_size: int,
    max_batch_size: int,
    multiple_of: int = 1,
    max_steps: int | None = None,
) -> Plan:
    """Return the paper's optimal schedule at a constant learning rate, with any size allowed.

    ``x`` steps before the end, the batch size is ``c * (1 + x / tau) ** (-(1 + gamma) / (1 +
    rho))``, clipped to its bounds. At ``rho = 1`` that is the square root of the weight that the
    step's noise has in the final loss. ``c`` is set so that the steps add up to ``total_samples``,
    and the law chooses the number of steps. On an easy task the batch size then grows throughout.
    On a hard task it stays small until near the end.

    Args:
        law: A scaling law fitted to pilot runs at two or more batch sizes.
        total_samples: The number of samples to train on. A remainder below ``multiple_of`` is added
            to the last step.
        min_batch_size: The smallest batch size.
        max_batch_size: The largest batch size.
        multiple_of: Both bounds, and every batch size but the last, are multiples of this.
        max_steps: The maximum number of optimizer steps.

    Raises:
        ValueError: If the pilots had one batch size, or the bounds or ``max_steps`` cannot be met.

    Example:
        >>> law = ScalingLaw(floor=0.0, signal=1.0, s=1.0, noise=0.5, gamma=0.5, tau=10.0)
        >>> plan = growing_batch(law, total_samples=32_000, min_batch_size=4, max_batch_size=512)
        >>> plan.total_samples, bool(4 < plan.batch_sizes[0] < plan.batch_sizes[-1] / 10)
        (32000, True)
    """
    check_integer("multiple_of", multiple_of, least=1)
    check_integer("min_batch_size", min_batch_size, least=1)
    check_integer("max_batch_size", max_batch_size, least=min_batch_size)
    check_budget(law, total_samples, [max_batch_size], max_steps)
    if min_batch_size % multiple_of or max_batch_size % multiple_of:
        raise InputError(
            f"min_batch_size {min_batch_size} and max_batch_size {max_batch_size} must be "
            f"multiples of multiple_of {multiple_of}."
        )
    units, low, high = (n // multiple_of for n in (total_samples, min_batch_size, max_batch_size))
    fewest, most = max(1, -(-units // high)), min(units // low, max_steps or MOST_STEPS, MOST_STEPS)
    if fewest > most:
        raise InputError(
            f"No batches of {min_batch_size:,} to {max_batch_size:,} add up to {total_samples:,} "
            "samples. Widen that range."
        )

    def loss(steps: int) -> float:
        edges, sizes = _schedule(law, steps, units, low, high)
        return float(loss_of(law, Bins(edges, 1 / (multiple_of * sizes), edges[-1:]))[0])

    steps = min(np.unique(np.geomspace(fewest, most, _LENGTHS).round().astype(int)), key=loss)
    edges, sizes = _schedule(law, steps, units, low, high)
    wanted = np.repeat(sizes, np.diff(edges).astype(int))
    whole = np.floor(wanted).astype(np.int64)
    whole[np.argsort(whole - wanted)[: units - whole.sum()]] += 1
    whole = multiple_of * np.sort(whole)
    whole[-1] += total_samples % multiple_of
    warn_if_extrapolating(law, plan := Plan(whole))
    return plan


def _schedule(
    law: ScalingLaw, steps: int, total: int, low: int, high: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of some bins of steps, and the batch in each, which add up to ``total``."""
    lags = np.concatenate([np.geomspace(1, steps, _BINS), np.linspace(0, steps, _BINS)])
    edges = np.unique(steps - lags.round())
    middles = steps - (edges[1:] + edges[:-1]) / 2
    shape = (1 + middles / law.tau) ** (-(1 + law.gamma) / (1 + law.rho))
    under, over = low / shape.max(), high / shape.min()
    for _ in range(_HALVINGS):
        scale = np.sqrt(under * over)
        if np.clip(scale * shape, low, high) @ np.diff(edges) > total:
            over = scale
        else:
            under = scale
    return edges, np.clip(under * shape, low, high)
