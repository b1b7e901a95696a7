"""Training on several losses with HARMONIC, its baselines or fixed weights, with an audit."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from thalweg.multiloss import Harmonic
from thalweg.verify._pinn import Net, Problem

OURS, PEER, WIDE_PEER, WEIGHTS = "HARMONIC", "ConFIG", "ConFIG in float64", "fixed weights"
_SLACK, _AUDIT_EVERY, _POINTS = 1e-4, 5, 20


def _config(jacobian: Tensor) -> Tensor:
    """Liu, Chu and Thuerey, 2025: the direction at an equal angle to all gradients.

    As in their package, the least squares are in float32, which cannot resolve gradients that are
    nearly dependent.
    """
    units = (jacobian / jacobian.norm(dim=1, keepdim=True)).nan_to_num(0)
    direction = torch.linalg.lstsq(units, torch.ones(len(units))).solution
    direction = direction / direction.norm()
    return (jacobian @ direction).sum() * direction


def _config_float64(gram: np.ndarray) -> np.ndarray:
    """Return ConFIG's weights in float64, the precision that our HARMONIC uses."""
    norms = np.sqrt(gram.diagonal()).clip(1e-150)
    weights = np.linalg.pinv(gram / norms / norms[:, None], hermitian=True).sum(1) / norms
    return weights * (gram @ weights).sum() / max(weights @ gram @ weights, 1e-300)


def _pcgrad(gram: np.ndarray) -> np.ndarray:
    """Yu et al., 2020: each gradient less what opposes the others, in a random order."""
    rows = np.eye(len(gram))
    for own, row in enumerate(rows):
        for other in torch.randperm(len(gram)).tolist():
            if other != own and (overlap := row @ gram[other]) < 0:
                row[other] -= overlap / gram[other, other]
    return rows.sum(0)


def _upgrad(gram: np.ndarray) -> np.ndarray:
    """Quinton and Rey, 2024: the mean projection on the dual cone, with TorchJD's ridge."""
    root = np.linalg.cholesky(gram / gram.trace() + 1e-4 * np.eye(len(gram))).T
    return np.mean([nnls(root, -column)[0] for column in root.T], 0) + 1 / len(gram)


_BY_GRAM = {WIDE_PEER: _config_float64, "PCGrad": _pcgrad, "UPGrad": _upgrad}


def combine(method: str, jacobian: Tensor) -> Tensor:
    """Return a method's update."""
    if method == OURS:
        return Harmonic()(jacobian)
    if method == PEER:
        return _config(jacobian)
    wide = jacobian.double()
    return (torch.from_numpy(_BY_GRAM[method]((wide @ wide.T).numpy())) @ wide).float()


def audit(jacobian: Tensor, update: Tensor) -> tuple[bool, bool]:
    """Return whether an update raises a loss, and whether it gives one a negative weight."""
    units, direction = (
        torch.nn.functional.normalize(one.double(), dim=-1, eps=1e-300)
        for one in (jacobian, update)
    )
    weights = np.linalg.lstsq(units.T.numpy(), direction.numpy(), rcond=None)[0]
    return bool((units @ direction).min() < -_SLACK), bool(weights.min() < -_SLACK * weights.max())


def _jacobian(losses: list[Tensor], net: Net) -> Tensor:
    params = list(net.parameters())
    rows = (
        torch.autograd.grad(loss, params, retain_graph=True, materialize_grads=True)
        for loss in losses
    )
    return torch.cat([grad.flatten() for row in rows for grad in row]).view(len(losses), -1)


@torch.random.fork_rng(devices=[])
def train(
    make: Callable[[int], Problem],
    method: str,
    steps: int,
    settings: dict[str, float],
    seed: int,
    *,
    audited: bool = False,
) -> dict[str, Any]:
    """Return a run's errors, and if ``audited`` the fractions of its updates that are faulty.

    Adam's learning rate is constant, then falls to 0 over the last fifth. The ``weight`` in the
    settings is that of the boundary and initial conditions relative to the equations.
    """
    torch.default_generator.manual_seed(seed)
    problem = make(seed)
    net, faults, curve = Net(problem.outputs), [], []
    flat = torch.nn.utils.parameters_to_vector(net.parameters()).detach()
    torch.nn.utils.vector_to_parameters(flat, net.parameters())
    optimizer = torch.optim.Adam([flat], fused=True)
    weights = torch.full((len(problem.losses(net)),), float(settings.get("weight", 1)))
    weights[: problem.equations] = 1
    for step in range(steps):
        jacobian = _jacobian(problem.losses(net), net)
        flat.grad = weights @ jacobian if method == WEIGHTS else combine(method, jacobian)
        if audited and step % _AUDIT_EVERY == 0:
            faults.append(audit(jacobian, flat.grad))
        optimizer.param_groups[0]["lr"] = settings["lr"] * min(1, 5 * (1 - step / steps))
        optimizer.step()
        if (step + 1) % max(1, steps // _POINTS) == 0:
            curve.append((step + 1, problem.errors(net)["test"]))
    found: dict[str, Any] = problem.errors(net) | {"curve": curve}
    if faults:
        found["conflicts"], found["infeasible"] = np.mean(faults, 0).tolist()
    return found
