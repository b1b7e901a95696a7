"""A module whose index tensors are rebuilt from its arguments, and are not in its state dict."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn


class Indexed(nn.Module):
    """Holds integer indices as buffers that survive changes of dtype and device."""

    def keep(self, **indices: np.ndarray) -> None:
        """Register a buffer for each array."""
        self._indices = indices
        for name, index in indices.items():
            self.register_buffer(name, torch.tensor(index, dtype=torch.long), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        # to_empty() leaves buffers uninitialised, and no checkpoint would restore these.
        for name, index in self._indices.items():
            if (moved := self.get_buffer(name)) is not before[name]:
                setattr(self, name, torch.tensor(index, dtype=torch.long, device=moved.device))
        return self
