"""The output head fused with its cross-entropy, computed one vocabulary tile at a time."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thalweg._torch import accumulates_gradients, send, sink_of, vocabulary_rows
from thalweg.lm._products import add_product_, product

TILE = 1024


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: ``cap * tanh(scale * z / cap)``, or ``scale * z``."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def from_config(cls, config: Any) -> "LogitTransform":
        """Read the settings of Cohere, Granite and Gemma models. The caller verifies the guess."""
        text = config.get_text_config() if hasattr(config, "get_text_config") else config
        times = getattr(text, "logit_scale", None) or 1.0
        over = getattr(text, "logits_scaling", None) or 1.0
        return cls(times / over, getattr(text, "final_logit_softcapping", None))

    def apply_(self, logits: Tensor) -> Tensor:
        """Transform in place."""
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | None:
        """Return the derivative divided by ``scale``, given the output. None means all ones."""
        return None if self.cap is None else 1 - (transformed / self.cap).square_()


@dataclass(frozen=True)
class _Head:
    """The head's inputs for the labelled positions. Nothing here is tracked by autograd."""

    hidden: Tensor
    labels: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform

    @property
    def precise(self) -> torch.dtype:
        return torch.promote_types(self.hidden.dtype, torch.float32)

    @property
    def tile(self) -> int:
        return TILE if self.weight.is_cpu else vocabulary_rows(self.weight.shape[1])

    def logits(self, rows: Tensor, start: int) -> Tensor:
        """Return the logits of ``rows``, the part of the weight that begins at ``start``."""
        logits = product(self.hidden, rows).to(self.precise)
        if self.bias is not None:
            logits += self.bias[start : start + len(rows)]
        return self.transform.apply_(logits)

    def places(self, start: int, size: int) -> tuple[Tensor, Tensor]:
        """Return each label's column in a tile, clamped into it, and whether it lies there."""
        offsets = self.labels[:, None] - start
        columns = offsets.clamp(0, size - 1)
        return columns, columns == offsets


@dataclass(frozen=True)
class _Softmax:
    """The results of one pass over the vocabulary, with a row for each position.

    The label's own probability ``p`` is stored separately, as ``miss = (1 - p) * slope``, with the
    transform's slope. On a confident token, subtracting rounded values would leave only noise.
    """

    log_sum: Tensor
    miss: Tensor
    # If the logits are kept, this holds each tile's exp(logits - maximum) and that maximum.
    tiles: list[tuple[Tensor, Tensor]]


def _online_softmax(
    head: _Head, *, gradient: bool, keep: bool
) -> tuple[Tensor, _Softmax, Tensor | None]:
    """Return the losses, the softmax and each loss's gradient for its hidden state.

    This is an online softmax: sums are kept relative to a running maximum, and rescaled when it
    rises. ``softmax @ W`` is accumulated in the same loop, so the gradient needs no second pass.
    """
    column = head.hidden.new_zeros((len(head.hidden), 1), dtype=head.precise)
    # The start is finite, so that a tile whose bias is all -inf gives zeros and not NaN.
    peak = torch.full_like(column, torch.finfo(head.precise).min)
    others, picked, tiles = column.clone(), column.clone(), []
    gathered = torch.zeros_like(head.hidden, dtype=head.precise) if gradient else None
    for start in range(0, len(head.weight), head.tile):
        rows = head.weight[start : start + head.tile].to(head.hidden.dtype)
        logits = head.logits(rows, start)
        columns, inside = head.places(start, len(rows))
        picked = torch.where(inside, logits.gather(1, columns), picked)
        slope = head.transform.slope(logits) if gradient or keep else None
        higher = torch.maximum(peak, logits.amax(1, keepdim=True))
        shrink, peak = (peak - higher).exp_(), higher
        odds = _put(logits.sub_(peak).exp_(), columns, inside, column)
        others.mul_(shrink).add_(odds.sum(1, keepdim=True))
        odds = (odds if slope is None else odds.mul_(slope)).to(rows.dtype)
        if gathered is not None:
            add_product_(gathered.mul_(shrink), odds, rows.T)
        if keep:
            tiles.append((odds, peak))
    total = others + (picked - peak).exp_()
    log_sum, miss, slope = total.log().add_(peak), others / total, head.transform.slope(picked)
    miss = miss if slope is None else miss * slope
    if gathered is not None:
        gathered.div_(total).sub_(head.weight[head.labels] * miss).mul_(head.transform.scale)
    return (log_sum - picked)[:, 0], _Softmax(log_sum, miss, tiles), gathered


def _put(tile: Tensor, columns: Tensor, inside: Tensor, values: Tensor) -> Tensor:
    """Write ``values`` at the labels that lie in this tile, in place."""
    return tile.scatter_(1, columns, torch.where(inside, values, tile.gather(1, columns)))


@dataclass(frozen=True)
class _HeadGradient:
    """The head's gradient, formed on demand. Only kept logits grow with the vocabulary size."""

    head: _Head
    softmax: _Softmax
    upstream: Tensor

    def for_logits(self, start: int, stop: int) -> Tensor:
        """Return the gradient for the head's outputs ``start:stop``, which lie in one tile."""
        head, log_sum = self.head, self.softmax.log_sum
        factor = self.upstream * head.transform.scale
        if self.softmax.tiles:
            (odds, peak), offset = self.softmax.tiles[start // head.tile], start % head.tile
            errors = odds[:, offset : offset + stop - start] * (factor * (peak - log_sum).exp_())
        else:
            logits = head.logits(head.weight[start:stop], start)
            slope = head.transform.slope(logits)
            errors = logits.sub_(log_sum).exp_().mul_(factor)
            errors = errors if slope is None else errors.mul_(slope)
        return _put(errors, *head.places(start, errors.shape[1]), -self.softmax.miss * factor)

    def add_rows(self, out: Tensor, start: int) -> None:
        hidden, size, stop = self.head.hidden, self.head.tile, start + len(out)
        for tile in range(start - start % size, stop, size):
            first, last = max(tile, start), min(tile + size, stop)
            errors = self.for_logits(first, last).to(hidden.dtype)
            add_product_(out[first - start : last - start], errors.T, hidden.T)

    def is_finite(self) -> Tensor:
        # A hidden state or weight that is not finite shows in the log-sum-exp.
        return self.softmax.log_sum.isfinite().all() & self.upstream.isfinite().all()


class _TiledLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: _Head, keep: bool
    ) -> Any:
        with torch.autocast(hidden.device.type, enabled=False):
            losses, softmax, gathered = _online_softmax(
                head, gradient=hidden.requires_grad, keep=keep
            )
        # Saved as tensors, so that backward frees them even if the caller holds on to the loss.
        kept = (softmax.log_sum, softmax.miss, *itertools.chain(*softmax.tiles))
        ctx.save_for_backward(hidden, weight, gathered, losses, *kept)
        ctx.parameter, ctx.rest = weight, (head.labels, head.bias, head.transform)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, gathered, losses, log_sum, miss, *tiles = ctx.saved_tensors
        softmax = _Softmax(log_sum, miss, list(zip(tiles[::2], tiles[1::2], strict=True)))
        # An infinite loss can have a finite gradient; NaN tells the optimizer to skip the step.
        upstream = torch.where(losses.isfinite(), grad, torch.nan)[:, None]
        head = _Head(hidden.detach(), ctx.rest[0], weight.detach(), *ctx.rest[1:])
        recipe = _HeadGradient(head, softmax, upstream)
        for_hidden = None if gathered is None else (gathered * upstream).to(hidden.dtype)
        for_weight = for_bias = None
        # Under autograd.grad there is no sink: the gradient goes to the caller, not the optimizer.
        sink = sink_of(ctx.parameter) if accumulates_gradients() else None
        with torch.autocast(hidden.device.type, enabled=False):
            if ctx.needs_input_grad[1] and sink is not None:
                sink.defer(ctx.parameter, recipe)
            elif ctx.needs_input_grad[1]:
                for_weight = torch.zeros_like(weight)
                recipe.add_rows(for_weight, 0)
            if ctx.needs_input_grad[2]:
                starts = range(0, len(weight), head.tile)
                for_bias = torch.cat([recipe.for_logits(n, n + head.tile).sum(0) for n in starts])
        return for_hidden, for_weight, for_bias, None, None


def tiled_losses(
    hidden: Tensor,
    labels: Tensor,
    layer: torch.nn.Linear,
    transform: LogitTransform,
    keep: bool = False,
) -> Tensor:
    """Return the cross-entropy ``(n,)`` of hidden states ``(n, d)`` against labels ``(n,)``.

    With ``keep``, the logits stay in memory for the head's own gradient, and are computed once.
    """
    weight, kind = layer.weight, layer.weight.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    hidden = hidden.to(weight.device, dtype)
    # The bias is copied, because it may be updated before the weight's gradient is formed.
    bias = None if layer.bias is None else layer.bias.detach().clone()
    head = _Head(hidden.detach(), send(labels, weight.device), weight.detach(), bias, transform)
    keep = keep and weight.requires_grad and torch.is_grad_enabled()
    return _TiledLosses.apply(hidden, weight, layer.bias, head, keep)
