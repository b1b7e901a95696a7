"""Three finite-sum games, and the exact stationary mean of constant steps on them."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.polynomial import chebyshev
from scipy import optimize, special
from torch import Tensor


class Auc:
    """AUC maximisation on scikit-learn's breast cancer data: affine, in ``(w, a, b, q)``.

    Sample i's operator is ``slopes[i] @ x - shifts[i]``, and ``saddle`` is their mean's root.
    """

    def __init__(self) -> None:
        from sklearn.datasets import load_breast_cancer

        features, labels = (torch.tensor(a).double() for a in load_breast_cancer(return_X_y=True))
        self.features = (features - features.mean(0)) / features.std(0, correction=0) / 30**0.5
        self.labels, self.n, self._share = labels, len(labels), float(labels.mean())
        self.start, signs = torch.zeros(33).double(), torch.tensor([1.0] * 32 + [-1.0])

        def one(x: Tensor, row: Tensor) -> Tensor:
            return signs * torch.func.grad(lambda x: self.loss(self.named(x), row))(x)

        rows = torch.arange(self.n)[:, None]
        self.slopes = torch.func.vmap(torch.func.jacrev(one), (None, 0))(self.start, rows)
        self.shifts = -torch.func.vmap(one, (None, 0))(self.start, rows)
        self.saddle = torch.linalg.solve(self.slopes.mean(0), self.shifts.mean(0))

    @staticmethod
    def named(x: Tensor) -> dict[str, Tensor]:
        """Return a point's parts; ``q`` ascends."""
        return {"w": x[:30], "a": x[30], "b": x[31], "q": x[32]}

    def loss(self, params: dict[str, Tensor], rows: Tensor) -> Tensor:
        """Return the mean loss of Ying, Wen and Lyu (2016), with a ridge."""
        (w, a, b, q), y, p = params.values(), self.labels[rows], self._share
        s = self.features[rows] @ w
        each = (s - y * a - (1 - y) * b) ** 2 + 2 * (1 + q) * (1 - 2 * y) * s
        return ((p + y * (1 - 2 * p)) * each).mean() - p * (1 - p) * q**2 + 0.05 * w @ w

    def operator(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return a batch's mean operator at some points."""
        return x @ self.slopes[rows].mean(0).T - self.shifts[rows].mean(0)

    def error(self, x: Tensor) -> float:
        """Return the relative distance to the saddle."""
        return float((x - self.saddle).norm() / self.saddle.norm())


def mean_over_orders(maps: Sequence[np.ndarray]) -> np.ndarray:
    """Return the product of some matrices, averaged over all their orders, subset by subset."""
    means = {frozenset({i}): one for i, one in enumerate(maps)}
    for size in range(2, len(maps) + 1):
        subsets = map(frozenset, itertools.combinations(range(len(maps)), size))
        means = {s: sum(maps[i] @ means[s - {i}] for i in s) / size for s in subsets}  # type: ignore[misc]
    return means[frozenset(range(len(maps)))]


def affine_bias(slopes: np.ndarray, shifts: np.ndarray, step: float) -> np.ndarray:
    """Return the stationary mean of reshuffling at an epoch's end, less the root."""
    size, root = shifts.shape[1], np.linalg.solve(slopes.mean(0), shifts.mean(0))
    # About the root, so that a tiny bias is not the difference of two large numbers.
    changes = np.zeros((len(slopes), size + 1, size + 1))
    changes[:, :size, :size], changes[:, :size, size] = -slopes, shifts - slopes @ root
    epoch = mean_over_orders(list(np.eye(size + 1) + step * changes))
    return np.linalg.solve(np.eye(size) - epoch[:size, :size], epoch[:size, size])


def nonlinear_operator(i: int, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return the i-th of four strongly monotone operators on the plane."""
    slopes, twist = (1, 2, 1.5, 2.5), (0.3, -0.2, 0.4, 0.1)[i]
    along = slopes[i] * u + special.expit(u + 1) + twist * v + (0.5, -0.9, -0.6, -0.8)[i]
    across = slopes[3 - i] * v + special.expit(v - 1) - twist * u + (0.4, -0.5, 0.6, -0.3)[i]
    return np.array([along, across])


def wavy_operator(i: int, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return the i-th of four operators whose mean is not monotone.

    That mean has the root 0, and ``<F(x), x> >= 0.2 |x|²``, which is all that the paper assumes.
    """
    slope, twist = (-0.5, 0.5, 0.25, -0.25)[i], (0.3, -0.2, 0.4, 0.1)[i]
    along = (1.2 + slope + np.sin(2 * u + 0.5)) * u + twist * v + (0.9, -0.5, -0.1, -0.3)[i]
    across = (1.2 - slope + np.sin(2 * v + 1)) * v - twist * u + (0.35, -0.55, 0.55, -0.35)[i]
    return np.array([along, across])


def nonlinear_bias(
    nodes: int,
    step: float,
    *,
    reshuffle: bool,
    operator: Callable[..., np.ndarray] = nonlinear_operator,
    reach: float = 1.5,
) -> np.ndarray:
    """Return their stationary mean less their root, by collocation on a square of nodes.

    The square extends by ``reach`` about the root, and must keep clear of any complex root.
    """
    total = lambda x: sum(operator(i, *x) for i in range(4))  # noqa: E731
    root, line = optimize.root(total, [0, 0], tol=1e-14).x, chebyshev.chebpts1(nodes)
    inverse = np.linalg.inv(chebyshev.chebvander(line, nodes - 1))
    offsets = reach * np.array(np.meshgrid(line, line, indexing="ij")).reshape(2, -1)
    maps = []
    for i in range(4):
        moved = offsets - step * operator(i, *(root[:, None] + offsets))
        u, v = (chebyshev.chebvander(axis / reach, nodes - 1) @ inverse for axis in moved)
        maps.append((u[:, :, None] * v[:, None]).reshape(nodes**2, -1))
    transition = mean_over_orders(maps) if reshuffle else np.mean(maps, 0)
    # The left fixed vector that sums to 1 is the stationary law's weights on the nodes.
    ones = np.ones(nodes**2)
    return offsets @ np.linalg.solve(
        (np.eye(nodes**2) - transition + 1 / nodes**2).T, ones / nodes**2
    )


def extrapolated_biases(
    bias: Callable[[float], np.ndarray], steps: Sequence[float], levels: Sequence[int]
) -> dict[int, list[float]]:
    """Return the bias that the solver's own weights leave, for each number of chains."""
    from thalweg.minmax.internal import extrapolate

    known = functools.cache(bias)

    def left(step: float, count: int) -> float:
        chains = np.array([known(round(step * (j + 1), 12)) for j in range(count)])
        return float(extrapolate(torch.from_numpy(chains)).norm())

    return {count: [left(step, count) for step in steps] for count in levels}
