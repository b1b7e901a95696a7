"""The harmonized cone's update (Bu, Byun and Lee, ICLR 2026, OpenReview PRYl1mO1go)."""

import math

import numpy as np
import torch
from torch import Tensor

from thalweg._checks import check_integer
from thalweg.errors import InputError
from thalweg.multiloss._products import gram_matrix, weighted_sum
from thalweg.multiloss._rays import MOST_ROWS, extreme_rays, mean_direction, projected_rays

# Real training runs for thousands of steps with an eigenvalue of C under 1e-6, and freezes unless
# that is resolved. The loose tolerance is only for float32's noise on exactly opposite gradients.
_TOLERANCES = (1e-13, 1e-6)


def unit_weights(cosines: np.ndarray, max_rays: int) -> np.ndarray:
    """Return weights on the unit gradients that point along e, or zeros if nothing does."""
    weights = np.zeros(len(cosines))
    for tol in _TOLERANCES:
        whole = False
        if len(cosines) <= MOST_ROWS:
            rays, whole = extreme_rays(cosines, tol, max_rays)
        if mean_direction(rays if whole else projected_rays(cosines, tol), cosines, tol, weights):
            break
    return weights


def loss_weights(gram: np.ndarray, scales: np.ndarray | None, max_rays: int) -> np.ndarray:
    """Return w, given the Gram matrix of the gradients, each divided by its scale."""
    norms = np.sqrt(gram.diagonal())
    sizes = norms.tolist()
    if not math.isfinite(sum(sizes)):
        return np.full(len(gram), np.nan)
    if not all(sizes):
        weights, live = np.zeros(len(gram)), norms > 0
        if live.any():
            kept = None if scales is None else scales[live]
            weights[live] = loss_weights(gram[np.ix_(live, live)], kept, max_rays)
        return weights
    cosines = gram / norms / norms[:, None]
    norms = norms if scales is None else norms * scales
    weights = unit_weights(cosines, max_rays)
    overlaps = cosines @ weights
    return weights / norms * (norms @ overlaps / (weights @ overlaps or 1.0))


def aggregate(jacobian: Tensor, max_rays: int) -> tuple[Tensor, Tensor]:
    """Return the update ``J'w`` in the type of J, and w in float64."""
    # MPS has no float64.
    rows = jacobian.cpu() if jacobian.is_mps else jacobian
    weights = torch.from_numpy(loss_weights(*gram_matrix(rows), max_rays)).to(rows.device)
    return weighted_sum(rows, weights).to(jacobian.device), weights


class Harmonic(torch.nn.Module):
    """Turns a Jacobian into one update that raises no loss and gives none a negative weight.

    With r_k the extreme rays of ``{J'w : w >= 0, J J'w >= 0}``, the direction is
    ``e = unit(sum_k r_k / |r_k|)``, and the update ``(sum_i g_i . e) e``. It is 0 where no such
    direction exists, and NaN where J is not finite. It has no state, and is an aggregator for
    TorchJD's ``jac_to_grad``.

    Args:
        max_rays: With more extreme rays than this, or over 32 losses, one ray per loss is used
            instead. The update then still lies in the cone, but is not the paper's.

    Example:
        >>> Harmonic()(torch.tensor([[1.0, 0.0], [0.0, 3.0]]))
        tensor([2., 2.])
    """

    def __init__(self, *, max_rays: int = 2000) -> None:
        super().__init__()
        check_integer("max_rays", max_rays, least=1)
        self.max_rays = int(max_rays)

    def forward(self, jacobian: Tensor) -> Tensor:
        """Return the update (d,) for the gradients (m, d), in their type and on their device."""
        if jacobian.ndim != 2 or not jacobian.numel() or not jacobian.is_floating_point():
            raise InputError(
                "jacobian must be a floating-point matrix with a row for each loss, got "
                f"{jacobian.dtype} of shape {tuple(jacobian.shape)}."
            )
        return aggregate(jacobian.detach(), self.max_rays)[0]

    def extra_repr(self) -> str:
        """Return the options to show in the module's ``repr``."""
        return f"max_rays={self.max_rays}"
