"""Clients that return ``prox(x, gamma) = argmin_z f(z) + |z - x|^2 / (2 gamma)``."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thalweg._checks import check_integer, check_number
from thalweg.errors import InputError

_LINE_SEARCH = 25


class LeastSquaresClient:
    """A client with the loss ``f(x) = |Ax - b|^2 / (2 len(b))``, whose proximal step is exact.

    One thin SVD, ``A / sqrt(m) = U S V^T``, serves every ``gamma``.

    Args:
        A: A matrix ``(m, d)``, as a tensor or an array.
        b: The targets ``(m,)``.

    Attributes:
        smoothness: The largest eigenvalue of the Hessian.
        min_value: The minimum of ``f``.
        curvatures: The Hessian's eigenvalues ``S^2``.
        directions: Their eigenvectors, the rows of ``V^T``.

    Raises:
        ValueError: If the shapes do not fit, or an entry is not a finite real number.

    Example:
        >>> LeastSquaresClient([[1.0, 0.0]], [4.0]).prox(torch.zeros(2), 3.0).tolist()
        [3.0, 0.0]
    """

    def __init__(self, A: Any, b: Any) -> None:
        # Lists go through NumPy, since torch would round them to float32.
        matrix, targets = (
            one.detach() if isinstance(one, Tensor) else torch.tensor(np.asarray(one))
            for one in (A, b)
        )
        if matrix.ndim != 2 or not matrix.numel() or targets.shape != matrix.shape[:1]:
            raise InputError(
                f"A must have shape (m, d) and b (m,), with m and d at least 1; got "
                f"{tuple(matrix.shape)} and {tuple(targets.shape)}."
            )
        dtype = torch.promote_types(torch.result_type(matrix, targets), torch.float32)
        if dtype.is_complex or not (matrix.isfinite().all() and targets.isfinite().all()):
            raise InputError("A and b must hold finite real numbers.")
        root, device = math.sqrt(len(targets)), matrix.device
        matrix, targets = matrix.cpu().double() / root, targets.cpu().double() / root
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        # Singular values below this are rounding error, which would be mistaken for curvature.
        noise = max(torch.finfo(dtype).eps, math.sqrt(matrix.numel()) * math.ulp(1))
        rank = int((values > noise * values[0]).sum())
        inside = targets @ left[:, :rank]
        outside = targets - left[:, :rank] @ inside
        self._values, self._targets = values[:rank].to(device, dtype), inside.to(device, dtype)
        self.directions, self.curvatures = right[:rank].to(device, dtype), self._values.square()
        self.smoothness = float(values[0]) ** 2
        self.min_value = float(outside @ outside) / 2 if rank < len(targets) else 0.0

    def _residual(self, x: Tensor) -> Tensor:
        return self._values * (self.directions @ x.to(self.directions)) - self._targets

    def value(self, x: Tensor) -> float:
        """Return ``f(x)``."""
        residual = self._residual(x)
        return float(residual @ residual) / 2 + self.min_value

    def prox(self, x: Tensor, gamma: float) -> Tensor:
        """Return the proximal point, in the type and on the device of ``x``."""
        check_number("gamma", gamma, positive=True)
        pull = self._values * self._residual(x) / (1 / gamma + self.curvatures)
        return x - (pull @ self.directions).to(x)


class SmoothClient:
    """A client with any smooth loss, whose proximal step is solved to a relative tolerance.

    For a convex loss, ``r = gamma * grad f(z) + z - x`` bounds the distance from ``z`` to the
    proximal point. The solver stops at ``|r| <= tol * |z - x|``, which keeps the server's
    convergence linear.

    Args:
        loss: A differentiable function from a flat tensor to a scalar. It must not be random.
        smoothness: A bound on its Hessian's largest eigenvalue. With it the solver is Nesterov's
            method, and without it L-BFGS.
        tol: The relative tolerance, below 1.
        max_steps: After this many steps, the current point is returned with a warning.
        min_value: The minimum of the loss, which only ``alpha="stops"`` needs.

    Raises:
        ValueError: If an option is out of range.

    Example:
        >>> client = SmoothClient(lambda x: (x - 4).square().sum() / 2, smoothness=1.0)
        >>> client.prox(torch.zeros(1), 3.0).round().tolist()
        [3.0]
    """

    def __init__(
        self,
        loss: Callable[[Tensor], Tensor],
        *,
        smoothness: float | None = None,
        tol: float = 0.1,
        max_steps: int = 1000,
        min_value: float = 0.0,
    ) -> None:
        if not callable(loss):
            raise InputError(f"loss must be a function of a flat tensor, got {loss!r}.")
        if smoothness is not None:
            check_number("smoothness", smoothness, positive=True)
        check_number("tol", tol, positive=True)
        check_integer("max_steps", max_steps, least=1)
        if tol >= 1:
            raise InputError(f"tol must be below 1, got {tol!r}.")
        if not math.isfinite(min_value):
            raise InputError(f"min_value must be a finite number, got {min_value!r}.")
        self.loss, self.smoothness, self.min_value = loss, smoothness, float(min_value)
        self.tol, self.max_steps = float(tol), int(max_steps)

    @torch.no_grad()
    def value(self, x: Tensor) -> float:
        """Return the loss at ``x``."""
        return float(self.loss(x))

    @torch.no_grad()
    def prox(self, x: Tensor, gamma: float) -> Tensor:
        """Return a point that is close enough to the proximal point."""
        check_number("gamma", gamma, positive=True)
        if self.smoothness is None:
            point, solved = self._lbfgs(x, gamma)
        else:
            point, solved = self._nesterov(x, gamma, 1 + gamma * self.smoothness)
        if not solved:
            warnings.warn(
                f"A prox did not reach tol={self.tol:g} in {self.max_steps} steps. Raise "
                "max_steps, lower gamma, or check that smoothness is not too small.",
                stacklevel=3,
            )
        return point

    @torch.enable_grad()
    def _evaluate(self, z: Tensor, x: Tensor, gamma: float) -> tuple[float, Tensor]:
        """Return ``gamma * f(z) + |z - x|^2 / 2`` and its gradient ``r``."""
        loss, away = self.loss(leaf := z.detach().requires_grad_()), z.detach() - x.detach()
        (gradient,) = torch.autograd.grad(loss, leaf)
        return gamma * loss.item() + float(away @ away) / 2, gamma * gradient + away

    def _nesterov(self, x: Tensor, gamma: float, kappa: float) -> tuple[Tensor, bool]:
        momentum = (math.sqrt(kappa) - 1) / (math.sqrt(kappa) + 1)
        ahead = last = x
        # Near the solution no step can be shorter than the spacing of the floats around x.
        floor = kappa * torch.finfo(x.dtype).eps * float(x.norm()) / 4
        for _ in range(self.max_steps):
            residual = self._evaluate(ahead, x, gamma)[1]
            size, point = float(residual.norm()), ahead - residual / kappa
            # The gradient is already computed, and a gradient step only brings the point closer.
            if not size > max(self.tol * float((ahead - x).norm()), floor):
                return point, True
            ahead, last = point + momentum * (point - last), point
        return last, False

    def _lbfgs(self, x: Tensor, gamma: float) -> tuple[Tensor, bool]:
        start, residual = self._evaluate(x, x, gamma)
        if not 0 < (unit := float(residual.norm())) < math.inf:
            return x - residual, True
        # z = x + unit * u, because torch's solver has absolute thresholds.
        u = torch.zeros_like(x)
        seen = u.clone(), 0.0, residual / unit
        solver = torch.optim.LBFGS(
            [u], max_iter=1, max_eval=_LINE_SEARCH, history_size=10,
            tolerance_grad=0, tolerance_change=1e-30, line_search_fn="strong_wolfe",
        )  # fmt: skip

        def objective() -> float:
            nonlocal seen
            if not torch.equal(u, seen[0]):
                value, gradient = self._evaluate(x + unit * u, x, gamma)
                seen = u.clone(), (value - start) / unit / unit, gradient / unit
            u.grad = seen[2]
            return seen[1]

        for _ in range(self.max_steps):
            before = u.clone()
            solver.step(objective)
            objective()
            if not seen[2].isfinite().all():
                return x + seen[2], True  # not finite either, so the server leaves it out
            # If the line search found nothing lower, the loss has reached its numerical precision.
            if seen[2].norm() <= self.tol * u.norm() or torch.equal(u, before):
                return x + unit * u, True
        return x + unit * u, False
