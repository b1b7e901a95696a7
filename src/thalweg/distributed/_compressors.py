"""Gradient compressors, each of which reports the exact size of its messages.

``pack`` turns each row of an ``(m, d)`` tensor into a message of ``message_bytes(d)`` bytes.
``unpack`` gives ``(positions, values)`` for each message, with None for all positions.
"""

import functools
import math
import warnings
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from thalweg._checks import check_integer, check_number
from thalweg.distributed._vote import pack_bits
from thalweg.errors import InputError

Entries = tuple[Tensor | None, Tensor]
_BLOCK = 2**16
# The stride is a prime, so that the sample is not confined to a few columns of a matrix.
_STRIDE = 61


@dataclass(frozen=True)
class TopK:
    """Top-k sparsification: sends the model's ``k = ceil(ratio * d)`` largest entries, as bf16.

    A message has ``4k + 4 ceil(d / 65536)`` bytes: a count for each block of 65,536 places, the
    low 16 bits of the sorted positions, and the values.

    Raises:
        ValueError: If ``ratio`` is not above 0 and at most 1.

    Example:
        >>> TopK(0.01).message_bytes(1_000_000)
        40064
    """

    ratio: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "ratio", _checked(self.ratio))

    def default_eta(self, size: int) -> float:
        """Return the fraction of its compression error that a worker feeds back each step."""
        return _count(self.ratio, size) / size

    def message_bytes(self, size: int) -> int:
        """Return the length of a message for ``size`` weights."""
        return 4 * _count(self.ratio, size) + 4 * _blocks(size)

    def pack(self, rows: Tensor, step: int) -> Tensor:
        """Return a message for each row."""
        size = rows.shape[1]
        positions = largest(rows, _count(self.ratio, size))
        counts = positions.new_zeros(len(rows), _blocks(size))
        counts.scatter_add_(1, positions >> 16, torch.ones_like(positions))
        return _joined(counts.int(), positions.short(), rows.gather(1, positions).bfloat16())

    def unpack(self, messages: Tensor, size: int, step: int, dtype: torch.dtype) -> Entries:
        """Return the positions and values that :meth:`pack` encoded."""
        count, blocks = _count(self.ratio, size), _blocks(size)
        counts, low, values = messages.split([4 * blocks, 2 * count, 2 * count], 1)
        positions = _read(low, torch.int16).long() & _BLOCK - 1
        if blocks > 1:
            repeats = _read(counts, torch.int32).flatten().long()
            block = torch.repeat_interleave(repeats, output_size=positions.numel()) % blocks
            positions += block.view_as(positions) << 16
        return positions, _read(values, torch.bfloat16).to(dtype)


@dataclass(frozen=True)
class RandK:
    """Random-k sparsification: sends ``k = ceil(ratio * d)`` unscaled bf16 entries in 2k bytes.

    The positions follow from the seed and the step, so they are the same on all workers and need
    not be sent.

    Raises:
        ValueError: If ``ratio`` is not above 0 and at most 1, or ``seed`` is negative.

    Example:
        >>> RandK(0.01).message_bytes(1_000_000)
        20000
    """

    ratio: float
    _: KW_ONLY
    seed: int = 0

    def __post_init__(self) -> None:
        check_integer("seed", self.seed, least=0)
        object.__setattr__(self, "ratio", _checked(self.ratio))
        object.__setattr__(self, "seed", int(self.seed))

    def default_eta(self, size: int) -> float:
        """Return the fraction of its compression error that a worker feeds back each step."""
        return _count(self.ratio, size) / (2 * size)

    def message_bytes(self, size: int) -> int:
        """Return the length of a message for ``size`` weights."""
        return 2 * _count(self.ratio, size)

    def pack(self, rows: Tensor, step: int) -> Tensor:
        """Return a message for each row."""
        positions = drawn(self, rows.shape[1], step, rows.device)
        return _joined(rows.index_select(1, positions).bfloat16())

    def unpack(self, messages: Tensor, size: int, step: int, dtype: torch.dtype) -> Entries:
        """Return the positions and values that :meth:`pack` encoded."""
        values = _read(messages, torch.bfloat16).to(dtype)
        return drawn(self, size, step, messages.device).expand_as(values), values


@dataclass(frozen=True)
class ScaledSign:
    """Send the mean magnitude as float32 and a bit for each sign: ``ceil(d / 8) + 4`` bytes.

    A zero counts as positive.

    Example:
        >>> ScaledSign().message_bytes(1_000_000)
        125004
    """

    def default_eta(self, size: int) -> float:
        """Return the fraction of its compression error that a worker feeds back each step."""
        return 0.3

    def message_bytes(self, size: int) -> int:
        """Return the length of a message for ``size`` weights."""
        return 4 + -(-size // 8)

    def pack(self, rows: Tensor, step: int) -> Tensor:
        """Return a message for each row."""
        flags = torch.nn.functional.pad(rows >= 0, (0, -rows.shape[1] % 8))
        scale = rows.abs().mean(1, keepdim=True).float()
        return _joined(scale, pack_bits(flags).view(len(rows), -1))

    def unpack(self, messages: Tensor, size: int, step: int, dtype: torch.dtype) -> Entries:
        """Return None, which means all positions, and the values that :meth:`pack` encoded."""
        signs = _sign_table(messages.device, dtype).index_select(0, messages[:, 4:].flatten().int())
        scale = _read(messages[:, :4], torch.float32)
        return None, signs.view(len(messages), -1)[:, :size].mul_(scale)


Compressor = TopK | RandK | ScaledSign


def check_compressor(compressor: object) -> None:
    """Raise unless the object is a compressor."""
    if not isinstance(compressor, Compressor):
        raise InputError(
            f"compressor must be TopK(ratio), RandK(ratio) or ScaledSign(), got {compressor!r}."
        )


def warn_if_dense_is_cheaper(compressor: Compressor, size: int, ranks: int, workers: int) -> None:
    """Warn if compression saves no traffic. The warning points at the caller's caller."""
    # A rank sends ranks - 1 messages in an all-gather, and 8d (ranks - 1) / ranks bytes in a ring.
    if ranks > 1 and ranks * workers * compressor.message_bytes(size) >= 8 * size:
        warnings.warn(
            f"With {ranks * workers} workers, {compressor} sends no less than a dense all-reduce. "
            "Compress harder, or use plain DistributedDataParallel.",
            stacklevel=3,
        )


def largest(rows: Tensor, count: int) -> Tensor:
    """Return, in rising order, the positions of each row's ``count`` largest magnitudes."""
    if rows.shape[1] < _BLOCK // 4 or 4 * count > rows.shape[1]:
        return rows.abs().topk(count, sorted=False).indices.sort().values
    return torch.stack([_largest_by_sample(row, count) for row in rows])


def _largest_by_sample(row: Tensor, count: int) -> Tensor:
    # Four standard deviations more than the sample's share, so that enough nearly always survive.
    sample, share = row[::_STRIDE].abs(), count / _STRIDE
    rank = min(len(sample), math.ceil(share + 4 * math.sqrt(share)) + 1)
    threshold = sample.topk(rank, sorted=False).values.min()
    survivors = (row.abs() >= threshold).nonzero()[:, 0]
    if len(survivors) < count:
        survivors = torch.arange(len(row), device=row.device)
    best = row.index_select(0, survivors).abs_().topk(count, sorted=False).indices
    # A mask keeps the order of the survivors, which spares a sort.
    return survivors[torch.zeros_like(survivors, dtype=torch.bool).index_fill_(0, best, True)]


def _checked(ratio: float) -> float:
    check_number("ratio", ratio, positive=True)
    if ratio > 1:
        raise InputError(f"ratio is the fraction of entries to send, at most 1, got {ratio!r}.")
    return float(ratio)


@functools.lru_cache
def _count(ratio: float, size: int) -> int:
    # In floats, 0.07 * 100 is a little more than 7.
    return math.ceil(Fraction(str(ratio)) * size)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)


def _read(columns: Tensor, dtype: torch.dtype) -> Tensor:
    # The copy is aligned for the wider type, as a slice of a message need not be.
    return columns.clone(memory_format=torch.contiguous_format).view(dtype)


@functools.lru_cache(maxsize=1)
def drawn(compressor: RandK, size: int, step: int, device: torch.device) -> Tensor:
    """Return the positions of a step, in rising order."""
    generator = np.random.default_rng([compressor.seed, step])
    chosen = generator.choice(size, _count(compressor.ratio, size), replace=False, shuffle=False)
    return torch.from_numpy(np.sort(chosen)).to(device)


@functools.cache
def _sign_table(device: torch.device, dtype: torch.dtype) -> Tensor:
    return (2 * (torch.arange(256)[:, None] >> torch.arange(8) & 1) - 1).to(device, dtype)
