"""Sequence packing: one sequence of all rows, with no padding and no attention between rows.

A prefix that a micro-batch's rows share, such as a system prompt or the prompt of a preference
pair, is computed once. That is exact, since in a causal model its states do not depend on what
follows.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._torch import ATTENTION_ATTRIBUTE, attention_of, send
from thalweg.lm._kernels._varlen import attend_varlen, takes_varlen
from thalweg.lm._passes import IGNORED, patched

_NAME = "thalweg_packed"
_WINDOWS = ("_window", "window_size")
# Attending to a shared prefix takes a mask, which is slower than plain causal attention.
_LEAST_PREFIX, _LEAST_PREFIX_SHARE = 8, 1 / 16
_GROUPS: ContextVar[Sequence["Group"]] = ContextVar("groups")


@dataclass(frozen=True)
class Group:
    """One micro-batch: the length of its shared prefix, and of the rest of each row."""

    prefix: int
    rows: tuple[int, ...]

    def __len__(self) -> int:
        return self.prefix + sum(self.rows)


@dataclass(frozen=True)
class Pack:
    """The model's inputs and the targets, each ``(1, tokens)``, with the rows' boundaries."""

    inputs: dict[str, Tensor]
    targets: Tensor
    groups: list[Group]

    @classmethod
    def of(cls, input_ids: Tensor, targets: Tensor, micro_batch_size: int) -> "Pack | None":
        """Pack each row up to its last target, in order. Return None if there is no target."""
        ids, labelled = input_ids.cpu(), (targets != IGNORED).cpu()
        ends = (labelled * torch.arange(1, ids.shape[1] + 1)).amax(1)
        if not ends.any():
            return None
        groups, spans = [], []
        for rows in ends.nonzero()[:, 0].split(micro_batch_size):
            # A position with a target stays in its row, since the rows' targets differ.
            shared = (ids[rows] == ids[rows[0]]).all(0) & ~labelled[rows].any(0)
            prefix, lengths = int(shared.cumprod(0).sum()), ends[rows].tolist()
            if len(rows) == 1 or prefix < max(_LEAST_PREFIX, _LEAST_PREFIX_SHARE * max(lengths)):
                prefix = 0
            groups.append(Group(prefix, tuple(end - prefix for end in lengths)))
            starts = (rows * ids.shape[1]).tolist()
            spans.append(torch.arange(starts[0], starts[0] + prefix))
            spans += [torch.arange(s + prefix, s + n) for s, n in zip(starts, lengths, strict=True)]
        places = torch.cat(spans)[None]
        inputs = {"input_ids": ids.flatten()[places], "position_ids": places % ids.shape[1]}
        inputs = {name: send(value, input_ids.device) for name, value in inputs.items()}
        return cls(inputs, targets.flatten()[send(places, targets.device)], groups)


def longest_packed_row(model: Any) -> float:
    """Return the longest row that may be packed, as packed attention has no sliding window."""
    config = model.config.get_text_config()
    # Chunked attention comes with layers that count positions by their place in the sequence.
    if attention_of(config) != "sdpa" or getattr(config, "attention_chunk_size", None):
        return 0
    windows = (size for name, size in vars(config).items() if name.endswith(_WINDOWS))
    return min((size for size in windows if isinstance(size, int) and size > 1), default=math.inf)


@contextlib.contextmanager
def attending_by_row(model: Any, groups: Sequence[Group]) -> Iterator[None]:
    """Make a ``transformers`` model attend only within each packed row, and build no mask."""
    _register()
    token = _GROUPS.set(groups)
    try:
        with patched(model.config.get_text_config(), ATTENTION_ATTRIBUTE, _NAME):
            yield
    finally:
        _GROUPS.reset(token)


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _attend)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend row by row on ``(1, heads, tokens, width)``; return ``(1, tokens, heads, width)``."""
    if attention_mask is not None or options.get("position_bias") is not None:
        raise TypeError("this model has its own attention mask or bias, so it cannot be packed")
    groups, dtype = _GROUPS.get(), query.dtype
    if not options.get("dropout") and takes_varlen(query, key, value):
        layout = tuple((group.prefix, group.rows) for group in groups)
        return attend_varlen(query, key, value, layout, options.get("scaling")), None
    sizes = [size for group in groups for size in (group.prefix, *group.rows)]
    # On a CPU, attention gains nothing from bf16. Split in the layout of the projections, so that
    # backward joins the gradients in that layout too.
    computed = torch.promote_types(dtype, torch.float32) if query.is_cpu else dtype
    split = (part.transpose(1, 2).to(computed).split(sizes, 1) for part in (query, key, value))
    parts = zip(*split, strict=True)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        before, mask = k.shape[1] - q.shape[1], None
        if before:
            mask = q.new_full((q.shape[1], k.shape[1]), -torch.inf).triu_(before + 1)
        if not q.is_cpu:
            # With grouped-query attention, most devices fall back to quadratic memory.
            k, v = (part.repeat_interleave(q.shape[2] // k.shape[2], 2) for part in (k, v))
        return nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=mask,
            is_causal=not before,
            dropout_p=options.get("dropout", 0.0),
            scale=options.get("scaling"),
            enable_gqa=k.shape[2] != q.shape[2],
        ).transpose(1, 2)

    outputs = []
    for group in groups:
        prefix = next(parts)
        if group.prefix:
            outputs.append(attend(*prefix))
        for _ in group.rows:
            q, k, v = next(parts)
            if group.prefix:
                k, v = torch.cat([prefix[1], k], 1), torch.cat([prefix[2], v], 1)
            outputs.append(attend(q, k, v))
    return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).to(dtype), None
