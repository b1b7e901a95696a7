"""Error feedback on flat buffers: what a worker sends, and what it keeps.

With the residual ``r = -e`` and ``v = g - h + eta * r``, the paper's recursion is

    sent = C(v);  h += sent;  r = v + (1 - eta) * r - sent;  H += mean(sent)

which needs ``g`` no longer once ``v`` is formed. Classic feedback is the case of ``eta = 1`` in
which ``h`` and ``H`` start from zero at every step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from thalweg.distributed._compressors import Compressor
from thalweg.distributed._weights import FlatWeights


class Feedback:
    """The buffers of this process's workers. Only :meth:`receive` changes what is kept.

    Attributes:
        kept: ``owed`` and, for EControl, ``estimate`` (both a row for each worker) and ``mean``.
    """

    def __init__(
        self, weights: FlatWeights, compressor: Compressor, workers: int, *, classic: bool
    ) -> None:
        z, self._compressor, self._classic = weights.z, compressor, classic
        self._wanted = z.new_empty(workers, len(z))
        self._parts = weights.split(self._wanted)
        self.kept = {"owed": torch.zeros_like(self._wanted)}
        if not classic:
            self.kept |= {"estimate": torch.zeros_like(self._wanted), "mean": torch.zeros_like(z)}

    def compose(
        self, gradients: Sequence[Tensor | None], scale: Tensor | None, eta: float, step: int
    ) -> Tensor | None:
        """Return the workers' messages for ``gradients / scale``, or None if it is not finite."""
        wanted = self._wanted
        for part, gradient in zip(self._parts, gradients, strict=True):
            if gradient is None:
                part.zero_()
            else:
                part.copy_(gradient.to_dense())
        if scale is not None:
            wanted.div_(scale)
        if not self._classic:
            wanted.sub_(self.kept["estimate"])
        wanted.add_(self.kept["owed"], alpha=eta)
        # Below this, neither a value in bfloat16 nor a row's sum in float32 can overflow.
        low, high = torch.aminmax(wanted)
        if not torch.maximum(-low, high).item() < 1e38 / wanted.shape[1]:
            return None
        return self._compressor.pack(wanted, step)

    def blank(self) -> Tensor:
        """Return empty messages of the usual size, for a rank with no valid gradient."""
        workers, size = self._wanted.shape
        length = self._compressor.message_bytes(size)
        return self._wanted.new_zeros(workers, length, dtype=torch.uint8)

    def receive(self, messages: list[Tensor], rank: int, eta: float, step: int) -> Tensor:
        """Take in every rank's messages, and return the estimate of the mean gradient."""
        owed, wanted = self.kept["owed"], self._wanted
        torch.add(wanted, owed, alpha=1 - eta, out=owed)
        mean = wanted[0].zero_() if self._classic else self.kept["mean"]
        share = 1 / (len(messages) * len(owed))
        for sender, packed in enumerate(messages):
            positions, values = self._compressor.unpack(packed, len(mean), step, mean.dtype)
            # One worker at a time: the order of the additions is then the same on every rank.
            for worker, row in enumerate(values):
                add_entries(mean, None if positions is None else positions[worker], row, share)
            if sender == rank:
                add_entries(owed, positions, values, -1.0)
                if not self._classic:
                    add_entries(self.kept["estimate"], positions, values, 1.0)
        return mean


def add_entries(target: Tensor, positions: Tensor | None, values: Tensor, factor: float) -> None:
    """Add an unpacked message, times ``factor``."""
    if positions is None:
        target.add_(values, alpha=factor)
    else:
        target.scatter_add_(-1, positions, values * factor)
