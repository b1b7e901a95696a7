"""Classification heads fixed at the simplex ETF to which learned heads collapse."""

import math
from collections.abc import Iterable
from typing import Any

import scipy.linalg
import torch
from torch import Tensor, nn

from thalweg._checks import check_integer, check_number, check_version
from thalweg.errors import InputError
from thalweg.probes._task_labels import check_classes


class ETFHeads(nn.Module):
    """Fixed classification heads: a simplex for each task, in mutually orthogonal subspaces.

    A task's K rows have the norm ``scale`` and cosines of ``-1 / (K - 1)``: an equiangular tight
    frame. They are buffers, and are saved with the model.

    Args:
        in_features: The width of the features; at least the sum of K - 1 over the tasks.
        num_classes: The number of classes of each task.
        scale: The norm of every row.
        seed: The random seed of the subspaces. The global random state is left alone.

    Raises:
        ValueError: If the features are too narrow.

    Example:
        >>> heads = ETFHeads(8, [3, 5])
        >>> [tuple(logits.shape) for logits in heads(torch.ones(2, 8))]
        [(2, 3), (2, 5)]
        >>> round(float(heads.weights[0][0] @ heads.weights[0][1]), 4)
        -0.5
    """

    _version = 1

    def __init__(
        self, in_features: int, num_classes: Iterable[int], *, scale: float = 1.0, seed: int = 0
    ) -> None:
        super().__init__()
        self.in_features, self.num_classes = in_features, check_classes(num_classes)
        check_integer("in_features", in_features, least=1)
        check_number("scale", scale, positive=True)
        check_integer("seed", seed, least=0)
        ranks = [count - 1 for count in self.num_classes]
        if in_features < sum(ranks):
            raise InputError(
                f"in_features must be at least {sum(ranks)} for orthogonal heads of "
                f"{list(self.num_classes)} classes, got {in_features}. Widen the last layer."
            )
        random = torch.Generator().manual_seed(int(seed))
        shape = in_features, sum(ranks)
        noise = torch.randn(shape, generator=random, dtype=torch.float64, device=random.device)
        basis, triangle = torch.linalg.qr(noise)
        # The signs of a QR factorisation depend on the library.
        basis = basis * triangle.diagonal().sign()
        for task, own in enumerate(basis.split(ranks, dim=1)):
            count = self.num_classes[task]
            simplex = torch.from_numpy(scipy.linalg.helmert(count)).T
            rows = scale * math.sqrt(count / (count - 1)) * simplex @ own.T
            self.register_buffer(f"weight{task}", torch.empty(rows.shape).copy_(rows))

    @property
    def weights(self) -> list[Tensor]:
        """Each task's rows, of shape (classes, in_features)."""
        return [self.get_buffer(f"weight{task}") for task in range(len(self.num_classes))]

    def forward(self, features: Tensor) -> list[Tensor]:
        """Return each task's logits, of shape (..., classes)."""
        return [nn.functional.linear(features, weight) for weight in self.weights]

    def extra_repr(self) -> str:
        """Return the sizes, for ``print(heads)``."""
        return f"in_features={self.in_features}, num_classes={list(self.num_classes)}"

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        check_version(metadata.get("version", 1), self._version)
        super()._load_from_state_dict(state, prefix, metadata, *rest)
