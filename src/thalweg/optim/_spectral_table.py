"""The update of a vocabulary matrix on an accelerator or on shards: one pass, with no host sync.

The gradient is formed a block of rows at a time. The column scales therefore come from earlier
steps, and the first step takes two passes.
"""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from thalweg._torch import Shard, vocabulary_rows
from thalweg.optim._kernels._chooser import passes_for
from thalweg.optim._spectral_batch import state_on
from thalweg.optim._spectral_rule import BETA, RARE_SHARE, TINY, inverse_root, relative
from thalweg.optim._state import state_dtype
from thalweg.optim._update import StepSize, row_chunks


def move_table(
    weights: Tensor,
    gradient_of: Callable[[Tensor, int], Tensor],
    height: int,
    shard: Shard,
    state: dict[str, Any],
    size: StepSize,
) -> Tensor | int:
    """Update this process's rows of a table of ``height`` rows. Return whether any were skipped.

    ``gradient_of(rows, start)`` returns the reduced gradient of the rows of ``weights`` that begin
    at ``start``. Rows are skipped if their gradient is not finite.
    """
    width, passes = weights.shape[1], passes_for(weights)
    like = weights.new_empty(0, dtype=state_dtype(weights))
    blocks = list(row_chunks(weights, vocabulary_rows(width)))

    # Each block has its own place among the partial sums.
    parts = passes.parts(vocabulary_rows(width))
    row_sums = like.new_zeros(passes.parts(width), 1, len(weights))
    column_sums = like.new_zeros(len(blocks), parts, 1, width)

    def gradients(scale: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        for (start, rows), columns in zip(blocks, column_sums.zero_(), strict=True):
            span, gradient = slice(start, start + len(rows)), gradient_of(rows, start)[None]
            passes.square_sums_(gradient, scale, row_sums[..., span], columns)
            yield span, gradient
            del gradient

    # The step count moves to the device once the column scales exist, so only step 1 syncs.
    primed = isinstance(state.get("step"), Tensor)
    if not primed and not (primed := bool(state and state["columns"].any())):
        collections.deque(gradients(None), maxlen=0)
        columns = shard.sum_(column_sums.sum((0, 1, 2))) / height
        if not math.isfinite(total := float(columns.sum())):
            return 1
        state.update(step=0, columns=columns, rows=like.new_zeros(height))
        primed = total > 0
    state_on(state, weights.device)

    share = (1 - BETA) / (1 - torch.pow(BETA, (state["step"] + 1).to(like.dtype)))
    column_scale, mine = inverse_root(relative(state["columns"]))[None], slice(shard.start, None)
    damping = (RARE_SHARE * height * state["columns"].mean()).clamp_(min=TINY)
    # These are the terms of a row's scale, apart from its own newest squares.
    earlier, weight = state["rows"][mine] * (1 - share) + damping, share / width
    one, zero = like.new_ones(1), like.new_zeros(1)
    for span, gradient in gradients(column_scale):
        now = row_sums[..., span].sum(0)
        scales = torch.addcmul(earlier[span], now, weight).rsqrt_(), column_scale
        # The factor is NaN if any of the block is not finite, and 1 otherwise.
        factor = torch.addcmul(one, now.sum(), zero)
        passes.step_(
            weights[None, span], gradient, scales, None, factor, size, shard.start + span.start
        )
        del gradient

    both = torch.cat([column_sums.sum((0, 1, 2)) / height, like.new_zeros(height)])
    both[width:][mine][: len(weights)] = row_sums.sum((0, 1)) / width
    whole = shard.sum_(both).sum() < math.inf
    for name, now in zip(("columns", "rows"), both.split([width, height]), strict=True):
        torch.where(whole, state[name].lerp(now, share), state[name], out=state[name])
    state["step"] = state["step"] + whole if primed else 0
    return ~whole
