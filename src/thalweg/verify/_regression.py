"""The exact risk of SGD on linear regression with Gaussian inputs, with no sampling."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thalweg.batching import Plan


@dataclass(frozen=True)
class Regression:
    """A problem by its inputs' spectrum, each mode's squared error at the start, and its noise."""

    spectrum: np.ndarray
    start: np.ndarray
    sigma: float

    def step(self, errors: np.ndarray, lr: Any, batch: int) -> np.ndarray:
        """Return the expected squared errors after a step. Leading axes are separate runs."""
        modes = self.spectrum
        noise = modes * errors + self.risk(errors)[..., None] + self.sigma**2
        return (1 - lr * modes) ** 2 * errors + lr**2 / batch * modes * noise

    def gradient_norm(self, errors: np.ndarray, batch: int) -> np.ndarray:
        """Return the root of the expected squared norm of a batch's gradient."""
        modes, signal = self.spectrum, errors @ self.spectrum**2
        return np.sqrt(
            signal + (signal + modes.sum() * (self.risk(errors) + self.sigma**2)) / batch
        )

    def risk(self, errors: np.ndarray) -> np.ndarray:
        """Return the squared error of predictions, without the noise's own."""
        return np.asarray(errors @ self.spectrum)

    def risks(self, plan: Plan, lr: Any, *, normalised: bool = False) -> np.ndarray:
        """Return the risk after each step.

        ``lr`` is the peak learning rate, or a column of them.

        Normalised SGD divides each step by :meth:`gradient_norm`.
        """
        errors, found = self.start, []
        for batch, factor in zip(plan.batch_sizes.tolist(), plan.lr_factors.tolist(), strict=True):
            norm = self.gradient_norm(errors, batch)[..., None] if normalised else 1.0
            errors = self.step(errors, lr * factor / norm, batch)
            found.append(self.risk(errors))
        return np.array(found)
