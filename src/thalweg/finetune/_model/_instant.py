"""``--instant``: the compressed backward pass in a run, and its audit."""

import functools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from thalweg.finetune._notices import LOG, Notices
from thalweg.lowrank import Instant, instant

# The authors' interval for language models.
_EVERY = 50
_POOR = 0.5


def compress(model: Any) -> Instant:
    """Convert the model's layers. Only they go into training mode, so dropout stays off."""
    handle = instant(model, every=_EVERY)
    for name in handle.ranks():
        model.get_submodule(name).train()
    # The audit reports the same thing, with measurements.
    warnings.filterwarnings("ignore", r"\d+ compressed layers pass gradients on")
    return handle


def report_audit(
    handle: Instant, loss: Callable[[list[Any]], Tensor], batches: list[list[Any]], notify: Notices
) -> None:
    """Calibrate on the longer of two batches, and say what compression does to the other."""
    shorter, longer = sorted(batches, key=lambda rows: max(map(len, rows)))
    audit = handle.audit(
        functools.partial(loss, shorter), calibration=functools.partial(loss, longer)
    )
    LOG.info("INSTANT's audit, on one batch:\n%s", audit)
    cosines = list(audit.cosines.values()) or [1.0]
    median, first = statistics.median(cosines), statistics.median(cosines[: len(cosines) // 4 + 1])
    advice = " Those layers will learn little; compare with a run without --instant."
    notify(
        f"Under --instant, a layer's gradient has a median cosine of {median:.2f} to the exact "
        f"one, and of {first:.2f} in the first quarter of the layers.{advice * (first < _POOR)}"
    )
