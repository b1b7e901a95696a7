"""Stochastic rounding to bf16 and fp16, so that steps below the float spacing are not lost."""

import functools
import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from thalweg._torch import send

_TABLE = 2**18
DEVICE_TABLE = 17 * _TABLE


def stochastic_round_(target: Tensor, exact: Tensor, key: tuple[int, ...]) -> None:
    """Store float32 ``exact`` in the bfloat16 or float16 ``target``, with unbiased rounding.

    Each value goes to one of its two neighbours, and more often to the nearer one. A value that the
    dtype can represent is unchanged. The result depends only on ``key``, so ranks and resumed runs
    agree, and no random state is touched. ``exact`` may be overwritten.
    """
    flat = exact.reshape(-1)
    for part, noise in noise_for(flat, key):
        _round(part, noise, target.dtype)
    target.copy_(flat.view(target.shape))


def noise_for(flat: Tensor, key: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each chunk of a vector with integers whose low 16 bits are random."""
    for index, part in enumerate(flat.split(_TABLE * (1 if flat.is_cpu else 16))):
        place, shift = _draw((*key, index))
        yield part, _table(part.device)[place : place + len(part)] + shift


def round_rows(exact: Tensor, rows: Tensor, dtype: torch.dtype, key: tuple[int, ...]) -> Tensor:
    """Return these ``rows`` of a table, given as ``exact``, stochastically rounded to ``dtype``.

    A row's outcome depends on ``key`` and its number, and not on which other rows come with it.
    """
    if dtype == exact.dtype:
        return exact
    flat, (place, shift) = exact.flatten(1).contiguous(), _draw(key)
    places = rows[:, None] * flat.shape[1] + torch.arange(flat.shape[1], device=flat.device)
    _round(flat, _table(flat.device)[(places + place) % _TABLE] + shift, dtype)
    return flat.view(exact.shape).to(dtype)


def seed_of(key: tuple[int, ...]) -> int:
    """Return the 31 bits from which a kernel draws its own noise."""
    place, shift = _draw(key)
    return (place << 16 | shift) & 0x7FFFFFFF


def _round(part: Tensor, noise: Tensor, dtype: torch.dtype) -> None:
    """Move float32 values to neighbours that ``dtype`` holds, by the low 16 bits of ``noise``."""
    noise.bitwise_and_(0xFFFF)
    if dtype == torch.bfloat16:
        # bfloat16 is the top half of float32: add 16 random bits, and clear the low half.
        part.view(torch.int32).add_(noise).bitwise_and_(-0x10000)
    else:
        power = (part.view(torch.int32) & 0x7F800000).view(torch.float32)
        spacing = (power * 2.0**-10).clamp_(2.0**-24, 2.0**5)
        below = part.div_(spacing).floor()
        part.copy_(below.add_(noise < (part - below) * 0x10000).mul_(spacing))


def _draw(key: tuple[int, ...]) -> tuple[int, int]:
    """Return an offset into the table of random bits, and a number to add to its entries.

    Drawing the bits afresh would take longer than the step. A fixed table, read from a random place
    and shifted by a random amount, makes each element uniform and independent between keys.
    """
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return divmod(int.from_bytes(digest, "little") % (_TABLE << 16), 1 << 16)


@functools.cache
def _table(device: torch.device) -> Tensor:
    size = 2 * _TABLE if device.type == "cpu" else DEVICE_TABLE
    generator = torch.Generator().manual_seed(0)
    return send(torch.randint(1 << 16, (size,), generator=generator, dtype=torch.int32), device)
