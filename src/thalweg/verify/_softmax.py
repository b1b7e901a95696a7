"""Softmax regression with an l1 penalty on simulated workers, and the baselines of EControl."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot, softshrink

from thalweg.distributed import L1, EControl, TopK

# Maps the weights, the learning rate, the penalty and the number of workers to a function that
# takes a step on their gradients.
Method = Callable[[Tensor, float, float, int], Callable[[Tensor], object]]
RATIO = 0.05
_CLASSES = 10


class SparseSoftmax:
    """``mean cross_entropy(x W^T, y) + penalty * |W|_1``, on centred rows sorted by label.

    Attributes:
        best: The least value, found by FISTA.
        best_density: The share of the weights that are not zero there.
    """

    def __init__(self, rows: Tensor, labels: Tensor, penalty: float, *, steps: int = 1500) -> None:
        order = labels.argsort(stable=True)
        self.rows, self.labels = (rows - rows.mean(0))[order].float(), labels[order]
        self.penalty, self._targets = penalty, one_hot(self.labels, _CLASSES).float()
        optimum = self._fista(steps)
        self.best, self.best_density = self.value(optimum), density(optimum)

    @classmethod
    def digits(cls, steps: int = 1500) -> "SparseSoftmax":
        """Return the problem on the first 1,792 of scikit-learn's digits."""
        from sklearn.datasets import load_digits

        rows, labels = (torch.tensor(part[:1792]) for part in load_digits(return_X_y=True))
        return cls(rows / 16, labels, 2e-3, steps=steps)

    def zeros(self) -> Tensor:
        """Return the starting point."""
        return torch.zeros(_CLASSES, self.rows.shape[1])

    def value(self, weights: Tensor) -> float:
        """Return the objective on all rows."""
        loss = cross_entropy((self.rows @ weights.T).double(), self.labels)
        return float(loss + self.penalty * weights.double().abs().sum())

    def gradients(self, weights: Tensor, batches: Tensor | slice) -> Tensor:
        """Return the smooth part's gradient on each row of indices."""
        rows = self.rows[batches]
        errors = (rows @ weights.T).softmax(-1) - self._targets[batches]
        return errors.mT @ rows / rows.shape[-2]

    def batches(self, workers: int, size: int, seed: int, *, sorted_: bool) -> Iterator[Tensor]:
        """Yield indices ``(workers, size)``, from each worker's own shard or from all rows."""
        generator, shard = torch.Generator().manual_seed(seed), len(self.rows) // workers
        starts = torch.arange(workers)[:, None] * shard * sorted_
        while True:
            pool = shard if sorted_ else len(self.rows)
            yield from starts + torch.randint(pool, (100, workers, size), generator=generator)

    def _fista(self, steps: int) -> Tensor:
        # The Hessian of the softmax is at most half of the rows' second moment.
        rate = 2 * len(self.rows) / float(torch.linalg.eigvalsh(self.rows.T @ self.rows)[-1])
        last, ahead, run = self.zeros(), self.zeros(), 0
        for _ in range(steps):
            moved = ahead - rate * self.gradients(ahead, slice(None))
            point = softshrink(moved, rate * self.penalty)
            run = 0 if ((ahead - point) * (point - last)).sum() > 0 else run + 1
            ahead, last = point + run / (run + 3) * (point - last), point
        return last

    def descend(
        self, method: Method, lr: float, batches: Iterator[Tensor], every: int
    ) -> Iterator[tuple[int, float, Tensor]]:
        """Yield the step, the gap to the optimum and the weights, after each ``every`` steps."""
        weights, step = self.zeros(), None
        for done, rows in enumerate(batches, 1):
            step = step or method(weights, lr, self.penalty, len(rows))
            step(self.gradients(weights, rows))
            if done % every == 0:
                yield done, self.value(weights) - self.best, weights


def density(weights: Tensor) -> float:
    """Return the share of the entries that are not zero."""
    return float((weights != 0).double().mean())


def ours(*, feedback: str = "econtrol", eta: float | None = None) -> Method:
    """Return the shipped optimizer as a method."""

    def method(weights: Tensor, lr: float, penalty: float, workers: int) -> Callable:
        optimizer = EControl(
            [weights], lr=lr, compressor=TopK(RATIO), prox=L1(penalty),
            eta=eta, feedback=feedback, local_workers=workers,
        )  # fmt: skip
        return lambda gradients: optimizer.step(grads=[gradients])

    return method


def proximal_sgd(weights: Tensor, lr: float, penalty: float, workers: int) -> Callable:
    """Return proximal SGD: an uncompressed step, and then the prox."""
    return lambda sent: weights.copy_(softshrink(weights - lr * sent.mean(0), lr * penalty))


def dual_averaging(weights: Tensor, lr: float, penalty: float, workers: int) -> Callable:
    """Return dual averaging: the prox of the sum of all uncompressed steps."""
    total, threshold = weights.clone(), 0.0

    def step(gradients: Tensor) -> None:
        nonlocal threshold
        threshold += lr * penalty
        weights.copy_(softshrink(total.sub_(gradients.mean(0), alpha=lr), threshold))

    return step


def proximal_ef(weights: Tensor, lr: float, penalty: float, workers: int) -> Callable:
    """Return error feedback: each worker sends the top-k of its gradient plus its residual."""
    owed = weights.new_zeros(workers, *weights.shape)
    move = proximal_sgd(weights, lr, penalty, workers)

    def step(gradients: Tensor) -> None:
        move(sent := _top(owed.add_(gradients)))
        owed.sub_(sent)

    return step


def proximal_ef21(weights: Tensor, lr: float, penalty: float, workers: int) -> Callable:
    """Return EF21: each worker sends the top-k of the change in its gradient."""
    known = weights.new_zeros(workers, *weights.shape)
    move = proximal_sgd(weights, lr, penalty, workers)
    return lambda gradients: move(known.add_(_top(gradients - known)))


def _top(tensors: Tensor) -> Tensor:
    rows = tensors.flatten(1)
    places = rows.abs().topk(math.ceil(RATIO * rows.shape[1]), sorted=False).indices
    return torch.zeros_like(rows).scatter_(1, places, rows.gather(1, places)).view_as(tensors)
