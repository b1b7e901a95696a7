"""The names that other thalweg packages import from this one. They are not public API."""

from thalweg.optim._blocks import Schedule, split_blocks
from thalweg.optim._memory import device_update_bytes
from thalweg.optim._residuals import Residual, exact_weights, keep_residuals
from thalweg.optim._rounding import stochastic_round_
from thalweg.optim._spectral_rule import RANK
from thalweg.optim._update import row_chunks

__all__ = [
    "RANK",
    "Residual",
    "Schedule",
    "device_update_bytes",
    "exact_weights",
    "keep_residuals",
    "row_chunks",
    "split_blocks",
    "stochastic_round_",
]
