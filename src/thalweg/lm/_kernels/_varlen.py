"""Attention over all packed sequences at once, with torch's variable-length FlashAttention."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from thalweg._torch import KERNEL_DEVICES, agrees, close, sample, send

# For each micro-batch, the length of its shared prefix and of the rest of each row.
Layout = tuple[tuple[int, tuple[int, ...]], ...]
_WIDEST_HEAD, _HEAD_MULTIPLE = 256, 8
_TRIED: Layout = ((9, (4, 70)), (0, (33, 1)))


def takes_varlen(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel exists for these ``(1, heads, tokens, width)``, and passed its check."""
    if query.device.type not in KERNEL_DEVICES or query.dtype.itemsize != 2:
        return False
    alike = len({(part.dtype, part.shape[3]) for part in (query, key, value)}) == 1
    return alike and _checked(query.device, query.dtype, query.shape[1], *key.shape[1::2])


def attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None
) -> Tensor:
    """Attend by row on ``(1, heads, tokens, width)``; return ``(1, tokens, heads, width)``.

    A row's keys are a copy of its prefix's, and then its own. The kernel's causal mask is aligned
    at the last key, so the row sees all of the prefix.
    """
    from torch.nn.attention import varlen

    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    *bounds, places = _bounds(layout, query.device)
    if places is not None:
        key, value = key.index_select(0, places), value.index_select(0, places)
    grouped = key.shape[1] != query.shape[1]
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0), "enable_gqa": grouped}
    out: Any = varlen.varlen_attn(query, key, value, *bounds, **options)
    return out[None]


def _spans(layout: Layout) -> list[tuple[range, range]]:
    """Return the positions of each sequence's prefix, and of its own tokens."""
    spans, start = [], 0
    for prefix, rows in layout:
        shared = range(start, start := start + prefix)
        spans += [(range(0), shared)] if prefix else []
        for row in rows:
            spans.append((shared, range(start, start := start + row)))
    return spans


# The result is cached, since every layer needs the same bounds.
@functools.lru_cache(64)
@torch.inference_mode(False)
def _bounds(layout: Layout, device: torch.device) -> tuple[Any, ...]:
    """Return the cumulative query and key lengths, their maxima, and the keys' positions."""
    spans, places = _spans(layout), None
    lengths = [len(own) for _, own in spans], [len(shared) + len(own) for shared, own in spans]
    ends = [[0, *itertools.accumulate(some)] for some in lengths]
    if any(prefix for prefix, _ in layout):
        parts = [torch.arange(part.start, part.stop) for pair in spans for part in pair]
        places = send(torch.cat(parts), device)
    sent = (send(torch.tensor(some, dtype=torch.int32), device) for some in ends)
    return *sent, *map(max, lengths), places


@functools.cache
def _checked(device: torch.device, dtype: torch.dtype, heads: int, keys: int, width: int) -> bool:
    if width > _WIDEST_HEAD or width % _HEAD_MULTIPLE:
        return False
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    like = torch.empty(0, device=device, dtype=dtype)
    return agrees("Variable-length attention", device, lambda: _same(like, heads, keys, width))


def _same(like: Tensor, heads: int, keys: int, width: int) -> bool:
    spans = _spans(_TRIED)
    tokens = spans[-1][1].stop
    visible = torch.zeros(tokens, tokens, dtype=torch.bool)
    for shared, own in spans:
        visible[own.start : own.stop, [*shared, *own]] = True
    both = sample(1, tokens, 2 * heads + 2 * keys, width, like=like)
    *inputs, upstream = both.split([heads, keys, keys, heads], 2)
    query, key, value = inputs = [part.transpose(1, 2).requires_grad_() for part in inputs]
    ours = attend_varlen(query, key, value, _TRIED, 1 / width**0.4)
    key, value = (part.float().repeat_interleave(heads // keys, 1) for part in (key, value))
    scores = (query.float() @ key.mT / width**0.4).where(visible.tril().to(like.device), -torch.inf)
    plain = (scores.softmax(3) @ value).transpose(1, 2).to(like.dtype)
    results = ((out, *torch.autograd.grad(out, inputs, upstream)) for out in (ours, plain))
    return all(close(a, b, 3e-2) for a, b in zip(*results, strict=True))
