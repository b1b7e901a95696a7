"""What a low-rank fit misses in one column of a table, by kernel ridge regression on the others.

A product of factors is linear in a row's other cells, and real tables are not. The regression has
a linear and a Gaussian kernel, the latter in Nystroem's approximation. Its width and its ridge are
chosen by the leave-one-out error, against no correction and against the column's mean.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from sklearn.metrics.pairwise import rbf_kernel

_SHARPNESS = (0.15, 0.6)
_RIDGES = np.geomspace(1e-2, 1e2, 9)
_LINEAR, _JITTER = 0.5, 1e-6


@dataclass(frozen=True)
class Correction:
    """A column's prediction from rows of features in which the low-rank fit stands for it.

    Attributes:
        trust: The factor on the low-rank fit: 1, or 0 where the column's mean is better.
        relevance: The factor on each feature.
        sharpness: The Gaussian kernel's ``gamma``.
        weights: On the features and then on the landmarks, for each of the column's own features.
    """

    trust: float
    relevance: np.ndarray
    sharpness: float
    weights: np.ndarray

    def predict(self, rows: np.ndarray, landmarks: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Return the features that ``own`` marks."""
        weighted = rows * self.relevance
        near = rbf_kernel(weighted, landmarks * self.relevance, gamma=self.sharpness)
        return self.trust * rows[:, own] + np.hstack([_LINEAR * weighted, near]) @ self.weights


def fit_correction(
    rows: np.ndarray, targets: np.ndarray, landmarks: np.ndarray, own: np.ndarray
) -> Correction:
    """Return the correction that best predicts ``targets``, the true values of ``rows[:, own]``."""
    residuals, width = targets - rows[:, own], rows.shape[1]
    # Features count by their covariance with the column, so that unrelated ones blur no distance.
    squares = np.linalg.norm(rows.T @ targets, axis=1)
    relevance = np.sqrt(squares / (squares.sum() or 1))
    weighted, centres = rows * relevance, landmarks * relevance
    nothing = np.zeros((width + len(landmarks), targets.shape[1]))
    least, trust = min((np.sum(residuals**2), 1.0), (np.sum(targets**2), 0.0))
    best = Correction(trust, relevance, 1.0, nothing)
    for sharpness in _SHARPNESS:
        among = rbf_kernel(centres, gamma=sharpness) + _JITTER * np.eye(len(centres))
        root = linalg.cholesky(among, lower=True)
        near = rbf_kernel(centres, weighted, gamma=sharpness)
        design = np.hstack([_LINEAR * weighted, linalg.solve_triangular(root, near, lower=True).T])
        error, weights = _best_ridge(design, residuals)
        if error < least:
            weights[width:] = linalg.solve_triangular(root.T, weights[width:])
            least, best = error, Correction(1.0, relevance, sharpness, weights)
    return best


def _best_ridge(design: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the least sum of squared leave-one-out errors, and the weights that have it."""
    values, vectors = np.linalg.eigh(design.T @ design)
    turned = design @ vectors
    squares, pulls, found = turned**2, turned.T @ targets, []
    for ridge in _RIDGES:
        inverse = 1 / (values + ridge)[:, None]
        misses = (targets - turned @ (inverse * pulls)) / (1 - squares @ inverse)
        found.append((float(np.sum(misses**2)), vectors @ (inverse * pulls)))
    return min(found, key=lambda one: one[0])
