"""The FFT kernel of a layer, for a generator whose cycles (rings) all have the same length.

Along those cycles the layer is a convolution, which the Fourier transform diagonalises.
"""

import numpy as np
import torch
from torch import Tensor

from thalweg.equivariant._action import Action
from thalweg.equivariant._dense import mean_weights, product_dtype
from thalweg.equivariant._indexed import Indexed
from thalweg.equivariant._labels import first_places, orbits_of
from thalweg.equivariant._table import Table

Rings = tuple[np.ndarray, np.ndarray]


def longest_rings(source: Action, target: Action) -> Rings | None:
    """Return the entries of both as (length, rings), if a generator's cycles are equally long."""
    found = []
    for pair in zip(source.generators, target.generators, strict=True):
        cycles = [orbits_of([images], len(images)) for images in pair]
        lengths = np.concatenate([np.bincount(one) for one in cycles])
        if (lengths == lengths[0]).all():
            ins, outs = (_walk(*both, lengths[0]) for both in zip(pair, cycles, strict=True))
            found.append((ins, outs))
    return max(found, key=lambda rings: len(rings[0]), default=None)


def _walk(images: np.ndarray, cycles: np.ndarray, length: int) -> np.ndarray:
    steps = [first_places(cycles)]
    while len(steps) < length:
        steps.append(images[steps[-1]])
    return np.stack(steps)


class CirculantMixer(Indexed):
    """Applies the layer as one small complex matrix product per frequency."""

    inputs: Tensor
    kernel: Tensor
    places: Tensor
    rows: Tensor
    sizes: Tensor

    def __init__(self, table: Table, rings: Rings) -> None:
        super().__init__()
        ins, outs = rings
        # (step along the ring, source's ring, target's ring)
        kernel = table.pairs[outs[:, None, :], ins[0][None, :, None]]
        places = outs.ravel().argsort()
        self.keep(
            inputs=ins.ravel(), kernel=kernel, places=places, rows=table.rows, sizes=table.sizes
        )

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Map (batch, source.size, in) to (batch, target.size, out)."""
        dtype, length, batch = product_dtype(x, weight), len(self.kernel), len(x)
        # The FFT supports neither bf16 and fp16 nor an empty batch.
        wide = torch.promote_types(dtype, torch.float32)
        x = x if batch else torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 1))
        blocks = mean_weights(weight, self.sizes).to(wide).index_select(0, self.kernel.ravel())
        kernel = blocks.unflatten(0, self.kernel.shape).transpose(2, 3).flatten(3).flatten(1, 2)
        rings = x.to(wide).index_select(1, self.inputs).view(len(x), length, -1).transpose(0, 1)
        waves, filters = (torch.fft.rfft(one, dim=0).contiguous() for one in (rings, kernel))
        out = torch.fft.irfft((waves @ filters).transpose(0, 1), length, dim=1)[:batch]
        out = out.reshape(batch, len(self.rows), weight.shape[2]).index_select(1, self.places)
        return (out if bias is None else out + bias[self.rows]).to(dtype)
