"""Measuring which max-margin classifier an optimizer tends to."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from thalweg._checks import check_choice, check_integer, check_number
from thalweg.probes._adam_fixed_point import adam_fixed_point
from thalweg.probes._margin import MaxMargin, max_margin
from thalweg.probes._signed_rows import signed_rows

_REACHED, _SAME = 0.9, 0.9999
# A max-margin classifier, and its norm.
_Reference = tuple[MaxMargin, Callable[[np.ndarray], Any]]


@dataclass(frozen=True, eq=False)
class ImplicitBias:
    """The max-margin classifier that an optimizer was converging to.

    Attributes:
        geometry: ``"l2"``, ``"linf"`` or ``"adam"``, whichever has the best ``margin_ratio``; None
            if that is under 0.9, as after too short a run. Where Adam's classifier is one of the
            other two, it goes by that name.
        direction: The final weights, or their change over the second half of the run if that has
            the better ratio; with l2 norm 1, unless nothing moved.
        cosine: The cosine between the direction and each geometry's classifier.
        margin_ratio: The direction's margin in each norm, over the best possible. Judge by this:
            the l-infinity classifier need not be unique.
        steps: The number of optimizer steps taken.
    """

    geometry: str | None
    direction: np.ndarray
    cosine: dict[str, float]
    margin_ratio: dict[str, float]
    steps: int


def implicit_bias(
    X: Any,
    y: Any = None,
    *,
    optimizer: Callable[[list[Any]], Any],
    batch_size: int | None = None,
    steps: int = 20000,
    order: str = "shuffle",
    decay: float = 0.5,
    seed: int = 0,
) -> ImplicitBias:
    """Train a linear classifier from 0 on the logistic loss, and name the margin it maximises.

    The weights are float64, and the optimizer's ``eps`` is set to 1e-300. Real training keeps its
    ``eps``, and once the gradients fall below that, Adam is SGD with momentum.

    Args:
        X: An array or a tensor of shape (samples, features).
        y: Two distinct labels, of which the larger is +1. None means that ``X`` is signed already.
        optimizer: Builds a torch optimizer from a list of parameters.
        batch_size: None means the full batch. With a smaller one, :func:`adam_fixed_point` for that
            size is the third geometry, ``"adam"``.
        steps: The maximum number of steps. The run ends early once every ``z_i . w`` exceeds 250.
        order: ``"shuffle"`` reshuffles each epoch and drops a last short batch; ``"cyclic"`` keeps
            the order.
        decay: The learning rate at step ``t``, from 1, is ``lr * t**-decay``. Use 0 for plain SGD.
        seed: The random seed of the shuffling.

    Raises:
        NotSeparableError: If the classes are not separable.
        ValueError: If an input or an option is not as described.
        RuntimeError: If the weights stop being finite.

    Example:
        >>> from thalweg.optim import Signum
        >>> from thalweg.probes import separable_data
        >>> rows = separable_data("shifted_diagonal")
        >>> implicit_bias(rows, optimizer=lambda p: Signum(p, 0.1), steps=100).geometry
        'linf'
    """
    from thalweg.probes._logistic_run import train  # The solvers alone need no torch.

    rows = signed_rows(X, y)
    check_integer("batch_size", size := len(rows) if batch_size is None else batch_size, least=1)
    check_integer("steps", steps, least=1)
    check_integer("seed", seed, least=0)
    check_number("decay", decay)
    check_choice("order", order, ("shuffle", "cyclic"))
    references = _references(rows, size)
    final, halfway, taken = train(
        rows, optimizer, size=size, steps=steps, order=order, decay=decay, seed=seed
    )
    candidates = [_unit(final), _unit(final - halfway)]
    scored = [(one, _ratios(rows, one, references)) for one in candidates if one.any()]
    direction, ratios = max(
        scored,
        key=lambda pair: max(pair[1].values()),
        default=(final, dict.fromkeys(references, 0.0)),
    )
    aims = {name: _unit(found.direction) for name, (found, _) in references.items()}
    best = max(ratios, key=ratios.__getitem__)
    geometry = best if ratios[best] >= _REACHED else None
    if geometry == "adam":
        geometry = next(name for name, aim in aims.items() if aim @ aims["adam"] > _SAME)
    cosine = {name: float(aim @ direction) for name, aim in aims.items()}
    return ImplicitBias(geometry, direction, cosine, ratios, taken)


def _references(rows: np.ndarray, size: int) -> dict[str, _Reference]:
    references: dict[str, _Reference] = {
        "l2": (max_margin(rows), np.linalg.norm),
        "linf": (max_margin(rows, norm="linf"), lambda w: abs(w).max()),
    }
    if size < len(rows):
        adam = adam_fixed_point(rows, batch_size=size)
        references["adam"] = adam, lambda w: np.sqrt(w**2 @ adam.metric)
        if not adam.converged:
            message = "Adam's fixed point did not converge, so the figures under 'adam' are rough."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return references


def _ratios(rows: np.ndarray, w: np.ndarray, references: dict[str, _Reference]) -> dict[str, float]:
    least = (rows @ w).min()
    return {key: float(least / norm(w) / best.margin) for key, (best, norm) in references.items()}


def _unit(vector: np.ndarray) -> np.ndarray:
    if not (largest := abs(vector).max()):
        return vector
    return vector / largest / np.linalg.norm(vector / largest)
