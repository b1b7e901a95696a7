"""The step on a vocabulary, on a device or on shards: one pass over its rows, with no wait.

The gradient is formed a block of rows at a time. So the column scales are those of the steps
before, and the first step takes two passes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thalweg._torch._devices import vocabulary_rows
from thalweg._torch._sharding import Shard
from thalweg.optim._kernels._chooser import passes_for
from thalweg.optim._spectral_batch import average_, state_on
from thalweg.optim._spectral_rule import BETA, RARE_SHARE, inverse_root, relative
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
    """Step on a process's rows of a table of this height. Return 1 if some were not finite.

    ``gradient_of`` returns the reduced gradient of some of ``weights``, given the first's number.
    """
    width, passes = weights.shape[1], passes_for(weights)
    like = weights.new_empty(0, dtype=state_dtype(weights))
    blocks = list(row_chunks(weights, vocabulary_rows(width)))

    def square_sums(gradient: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        rows = like.new_zeros(passes.parts(width), 1, len(gradient))
        columns = like.new_zeros(passes.parts(len(gradient)), 1, width)
        passes.square_sums_(gradient[None], scale, rows, columns)
        return rows.sum((0, 1)), columns.sum((0, 1))

    # The count moves to the device once the columns are known, so only a first step waits.
    primed = isinstance(state.get("step"), Tensor)
    if not primed and not (primed := bool(state and state["columns"].any())):
        sums = (square_sums(gradient_of(rows, start), None)[1] for start, rows in blocks)
        columns = shard.sum_(sum(sums, like.new_zeros(width))) / height
        if not math.isfinite(total := float(columns.sum())):
            return 1
        state.update(step=0, columns=columns, rows=like.new_zeros(height))
        primed = total > 0
    state_on(state, weights.device)

    share = (1 - BETA) / (1 - torch.pow(BETA, (state["step"] + 1).to(like.dtype)))
    column_scale = inverse_root(relative(state["columns"]))[None]
    damping = RARE_SHARE * height * state["columns"].mean()
    means = state["rows"][shard.start : shard.start + len(weights)]
    found = [like.new_zeros(width)]
    for start, rows in blocks:
        gradient, mean = gradient_of(rows, start), means[start : start + len(rows)]
        now, columns = square_sums(gradient, column_scale)
        # NaN if any of it is not finite, and else 1.
        factor = (now.sum() + columns.sum()).mul_(0).add_(1)[None]
        torch.where(factor == 1, mean.lerp(now.div_(width), share), mean, out=mean)
        scales = inverse_root(mean + damping)[None], column_scale
        passes.step_(rows[None], gradient[None], scales, None, factor, size, shard.start + start)
        found.append(columns * factor)
        del gradient
    columns = torch.stack(found).sum(0)
    if shard.group is not None:
        both = torch.cat([columns, like.new_zeros(height)])
        both[width + shard.start :][: len(means)] = means
        columns, everyones = shard.sum_(both).split([width, height])
        state["rows"].copy_(everyones)
    whole = columns.sum() < math.inf
    average_(state["columns"], columns / height, state["step"], whole)
    if not primed:
        state["step"] = 0
    return (~whole).long()
