"""The spectral update on an accelerator or on shards, batched per layer and with no host sync.

Only the passes over a gradient run matrix by matrix. Everything small, from the moving averages to
the factorisations, is padded into one tensor for the layer. Each pass is a sum, so every shard adds
its own part, and the shards then need four small all-reduces. Every shard keeps the state of the
whole matrix. Values that are not finite are masked on the device, and never read by the CPU.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thalweg._torch import Shard, foreach_copy_, send
from thalweg.optim._kernels._chooser import passes_for
from thalweg.optim._spectral_rule import BETA, RANK, TINY, first_basis, inverse_root
from thalweg.optim._state import state_dtype
from thalweg.optim._thin import excess, orthonormal
from thalweg.optim._update import StepSize

# Sides are padded to a multiple of this, which aligns the kernels' loads and splits the Gram sums.
_PADDING = 256
# This much of the initial basis is mixed in, so that a direction that vanished can come back.
_REVIVAL = 2.0**-20


@dataclass(frozen=True)
class Move:
    """The inputs of one parameter's update.

    Attributes:
        weights: This process's rows.
        gradient: The gradient of those rows, reduced over the ranks.
        shape: The shape of the whole parameter.
        stacked: Whether its first axis counts matrices, such as experts.
        shard: Where these rows lie.
        state: The optimizer's state for the whole parameter.
        size: The learning rate, the weight decay and the key of stochastic rounding.
    """

    weights: Tensor
    gradient: Tensor
    shape: torch.Size
    stacked: bool
    shard: Shard
    state: dict[str, Any]
    size: StepSize

    @property
    def sides(self) -> tuple[int, int, int]:
        """The number of matrices, and the rows and columns of each as it is stored."""
        if self.stacked:
            return self.shape[0], self.shape[1], self.shape[2]
        return 1, self.shape[0], math.prod(self.shape[1:])


def move_together(moves: Sequence[Move]) -> list[Tensor]:
    """Update vectors and matrices. Return flags for those that were skipped as not finite."""
    batches = defaultdict(list)
    for number, move in enumerate(moves):
        rank = None if len(move.shape) == 1 else min(RANK, min(move.sides[1:]) // 4)
        kind = (move.weights.device, move.weights.dtype, move.shard.group)
        # Experts are many, and would be padded to the sides of the other matrices.
        batches[rank, kind, number if move.stacked else None].append(move)
    return [
        _move_vectors(batch) if rank is None else _Matrices(batch, rank).move()
        for (rank, _, _), batch in batches.items()
    ]


def _average_(means: Tensor, now: Tensor, steps: Tensor, live: Tensor) -> Tensor:
    """Update the ``live`` rows of some bias-corrected moving averages, in place."""
    remaining = torch.pow(BETA, steps.add_(live).to(means.dtype))
    share = torch.rsub(remaining, 1 / (1 - BETA), alpha=1 / (1 - BETA)).reciprocal_()
    return torch.where(live[..., None], means.lerp(now, share[..., None]), means, out=means)


def state_on(state: dict[str, Any], device: torch.device) -> None:
    """Move a state to a device, in place. Its step count becomes a tensor."""
    for name, value in state.items():
        if not isinstance(value, Tensor):
            state[name] = torch.full((), value, device=device)
        elif value.device != device:
            state[name] = send(value, device)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    # Without their first axis the strides agree, and a device copies them all in one launch.
    foreach_copy_([t.squeeze(0) for t in targets], [s.squeeze(0) for s in sources])


def _move_vectors(moves: Sequence[Move]) -> Tensor:
    like, passes = moves[0].weights, passes_for(moves[0].weights)
    longest = max(move.shape[0] for move in moves)
    gradients, means = like.new_zeros((2, len(moves), longest), dtype=state_dtype(like))
    steps = like.new_empty(len(moves), dtype=torch.int64)
    spans = [slice(move.shard.start, move.shard.start + len(move.weights)) for move in moves]
    for move in moves:
        if not move.state:
            move.state.update(step=0, squares=means.new_zeros(move.shape))
        state_on(move.state, like.device)
    kept = [[move.state[name] for move in moves] for name in ("squares", "step")]
    padded = [[row[: m.shape[0]] for row, m in zip(means, moves, strict=True)], list(steps)]
    for targets, sources in zip(padded, kept, strict=True):
        _copy(targets, sources)
    mine = [row[span] for row, span in zip(gradients, spans, strict=True)]
    _copy(mine, [move.gradient for move in moves])
    squares = moves[0].shard.sum_(gradients.square())
    finite = squares.amax(1) < math.inf
    scales = inverse_root(_average_(means, squares, steps, finite))
    for targets, sources in zip(kept, padded, strict=True):
        _copy(targets, sources)
    ones = means.new_ones(len(moves))
    factors = ones.where(finite, torch.nan)
    for n, (move, span) in enumerate(zip(moves, spans, strict=True)):
        if len(move.weights):
            stacks, scale = (move.weights[None, None], mine[n][None, None]), scales[None, n, span]
            rest = (factors[n : n + 1], move.size, move.shard.start)
            passes.step_(*stacks, (ones[None, :1], scale), None, *rest)
    return ~finite


@dataclass(frozen=True)
class _Part:
    """This process's part of a parameter, transposed if wide, and its slices in the batch."""

    move: Move
    gradient: Tensor
    turned: bool
    slots: slice
    rows: slice
    columns: slice

    @classmethod
    def of(cls, move: Move, first_slot: int) -> "_Part":
        (_, height, width), start, held = move.sides, move.shard.start, len(move.weights)
        if move.stacked:
            slots, rows = slice(first_slot + start, first_slot + start + held), slice(height)
            gradient = move.gradient
        else:
            slots, rows = slice(first_slot, first_slot + 1), slice(start, start + held)
            gradient = move.gradient.reshape(1, held, width)
        if height < width:
            return cls(move, gradient.mT, True, slots, slice(width), rows)
        return cls(move, gradient, False, slots, rows, slice(width))


class _Matrices:
    """A batch of matrices with one rank and dtype. A slot is a matrix's index in the batch."""

    def __init__(self, moves: Sequence[Move], rank: int) -> None:
        self.moves, self.rank, self.shard = moves, rank, moves[0].shard
        self.passes = passes_for(moves[0].weights)
        self.like = moves[0].weights.new_empty(0, dtype=state_dtype(moves[0].weights))
        self.shapes = tuple((m.sides[0], max(m.sides[1:]), min(m.sides[1:])) for m in moves)
        *self.firsts, self.count = itertools.accumulate((s[0] for s in self.shapes), initial=0)
        pairs = zip(moves, self.firsts, strict=True)
        self.parts = [_Part.of(move, first) for move, first in pairs if len(move.weights)]
        self.height, self.width = (_padded(max(s[axis] for s in self.shapes)) for axis in (1, 2))
        self.sizes = _sizes(self.shapes, rank, self.like.device, self.like.dtype)

    def move(self) -> Tensor:
        """Update the matrices, and return for each parameter whether any of it was skipped."""
        heights, widths, others, elements = self.sizes
        means = self.like.new_zeros(self.count, self.height + self.width)
        steps = self.like.new_empty(self.count, dtype=torch.int64)
        stored = self.like.new_zeros((self.count, self.width, self.rank), dtype=torch.bfloat16)
        state = self._state(means, steps, stored)
        for padded, kept in state:
            _copy(padded, kept)

        now = self._mean_squares()
        total = now.sum(1)
        finite = total < math.inf
        # An expert that got no token only gets weight decay, and its second moments are unchanged.
        live = finite & (total > 0)
        rows, columns = _average_(means, now, steps, live).split([self.height, self.width], 1)
        mean = (columns.sum(1) / widths).clamp_(min=TINY)
        scales = inverse_root(rows), inverse_root(columns / mean[:, None])

        # Without clipping, projecting on one column of zeros still gives the squared norm.
        start = stored.to(now.dtype) if self.rank else now.new_zeros(self.count, self.width, 1)
        image, energy = self._project(scales, start, energy=True)
        if self.rank:
            basis = orthonormal(self._project(scales, image, transposed=True)[0])
            image = self._project(scales, basis)[0]
            left, right, level = excess(image, basis, energy, others, self.passes.clip)
            factors, cut = inverse_root(level / heights), (left, right)
            revival = _revival(self.shapes, self.width, now.device)
            fresh = right.add(revival, alpha=0 if now.is_cpu else _REVIVAL).to(stored.dtype)
            torch.where((live & (level >= 0))[:, None, None], fresh, stored, out=stored)
        else:
            factors, cut = inverse_root(energy / elements), None
        factors = factors.where(finite, torch.nan)

        for padded, kept in state:
            _copy(kept, padded)
        for part in self.parts:
            self._step(part, scales, cut, factors)
        failed = factors.isnan()
        return failed.any() if self.moves[0].stacked else failed

    def _state(
        self, means: Tensor, steps: Tensor, bases: Tensor
    ) -> list[tuple[list[Tensor], list[Tensor]]]:
        """Return, for each dtype, views into the layer's tensors and the matching state tensors."""
        found = defaultdict(list)
        for move, first, (count, height, width) in zip(
            self.moves, self.firsts, self.shapes, strict=True
        ):
            slots = slice(first, first + count)
            places = {"step": steps[slots], "rows": means[slots, :height]}
            places["columns"] = means[slots, self.height : self.height + width]
            if not move.state:
                move.state.update({k: v.new_zeros(v.shape) for k, v in places.items()})
                move.state["basis"] = _first_basis(width).repeat(count, 1, 1)
            state_on(move.state, means.device)
            for name, place in (places | {"basis": bases[slots, :width]}).items():
                found[place.dtype].append((place, move.state[name]))
        return [([p for p, _ in pairs], [s for _, s in pairs]) for pairs in found.values()]

    def _mean_squares(self) -> Tensor:
        """Return the means of the rows' squares, followed by those of the columns'."""
        rows = self.like.new_zeros(self.passes.parts(self.width), self.count, self.height)
        columns = self.like.new_zeros(self.passes.parts(self.height), self.count, self.width)
        for part in self.parts:
            sums = rows[:, part.slots, part.rows], columns[:, part.slots, part.columns]
            self.passes.square_sums_(part.gradient, None, *sums)
        heights, widths = self.sizes[:2, :, None]
        return self.shard.sum_(torch.cat([rows.sum(0) / widths, columns.sum(0) / heights], 1))

    def _project(
        self,
        scales: tuple[Tensor, Tensor],
        thin: Tensor,
        *,
        transposed: bool = False,
        energy: bool = False,
    ) -> tuple[Tensor, Any]:
        """Return ``u @ thin`` or ``u.mT @ thin``, and if asked ``|u|^2``."""
        order = -1 if transposed else 1
        (outer, inner), (outers, inners) = (self.height, self.width)[::order], scales[::order]
        parts, size = self.passes.parts(inner, product=True), self.count * outer * thin.shape[2]
        # Both results share one tensor, so that they need only one sum and one all-reduce.
        sums = self.like.new_zeros(parts, size + (self.count * outer if energy else 0))
        out = sums[:, :size].unflatten(1, (self.count, outer, -1))
        squares = sums[:, size:].unflatten(1, (self.count, outer)) if energy else None
        for part in self.parts:
            slots, (rows, columns) = part.slots, (part.rows, part.columns)[::order]
            self.passes.project_(
                part.gradient.mT if transposed else part.gradient,
                *(outers[slots, rows], inners[slots, columns], thin[slots, columns]),
                *(out[:, slots, rows], None if squares is None else squares[:, slots, rows]),
            )
        total = self.shard.sum_(sums[0] if parts == 1 else sums.sum(0))
        energies = total[size:].view(self.count, outer).sum(1) if energy else None
        return total[:size].view(self.count, outer, -1), energies

    def _step(
        self,
        part: _Part,
        scales: tuple[Tensor, Tensor],
        cut: tuple[Tensor, Tensor] | None,
        factors: Tensor,
    ) -> None:
        def as_stored(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
            mine = pair[0][part.slots, part.rows], pair[1][part.slots, part.columns]
            return mine[::-1] if part.turned else mine

        move, gradient = part.move, part.gradient.mT if part.turned else part.gradient
        weights = move.weights.contiguous()
        self.passes.step_(
            *(weights.view(gradient.shape), gradient, as_stored(scales)),
            *(cut and as_stored(cut), factors[part.slots], move.size, move.shard.start),
        )
        if weights is not move.weights:
            move.weights.copy_(weights)


def _padded(side: int) -> int:
    multiple = _PADDING if side > _PADDING else 16
    return -(-side // multiple) * multiple


def _first_basis(width: int) -> Tensor:
    return first_basis(width, torch.empty(0, dtype=torch.bfloat16, device="cpu"))


_Shapes = tuple[tuple[int, int, int], ...]


@functools.lru_cache(64)
def _sizes(shapes: _Shapes, rank: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return each slot's rows, columns, columns beyond the rank, and elements."""
    sizes = [(h, w, w - rank, h * w) for count, h, w in shapes for _ in range(count)]
    return send(torch.tensor(sizes, dtype=dtype, device="cpu").T.contiguous(), device)


@functools.lru_cache(16)
def _revival(shapes: _Shapes, padded: int, device: torch.device) -> Tensor:
    """Return each slot's initial basis. Stacked experts share one."""
    bases = [_first_basis(width) for _, _, width in shapes]
    pads = [torch.nn.functional.pad(basis, (0, 0, 0, padded - len(basis))) for basis in bases]
    return send(torch.stack(pads), device)
