"""Adafactor with each update's top singular values clipped, applied during the backward pass."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thalweg._torch import local
from thalweg.optim._in_backward import InBackwardOptimizer
from thalweg.optim._spectral_batch import Move, move_together
from thalweg.optim._spectral_rule import (
    BETA,
    RARE_SHARE,
    cut_spectrum_,
    first_basis,
    inverse_root,
    relative,
)
from thalweg.optim._spectral_table import move_table
from thalweg.optim._state import state_dtype
from thalweg.optim._update import Gradient, StepSize, row_chunks

# Their weights have three axes, as stacked experts do.
_CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)


class SpectralAdafactor(InBackwardOptimizer):
    """Adafactor without momentum that clips each update's top singular values.

    For a matrix with gradient ``g``, and moving averages ``r`` and ``c`` of the row and column
    means of ``g^2``::

        u = g / sqrt(r c^T / mean(c))
        u = u, with its top 32 singular values clipped to the typical value of the rest
        w <- (1 - lr * weight_decay) * w - lr * u / rms(u)

    A few directions dominate each gradient and so limit the learning rate. Clipping them lets all
    the other directions learn. Vectors use ``g / sqrt(average of g^2)``. Embeddings and the output
    head of a ``transformers`` model use only the first line, and the rows of rare tokens take
    smaller steps so that they do not drift.

    Each parameter is updated during the backward pass, as soon as its gradient is complete, so the
    gradients are never all in memory. A second ``backward()`` before ``step()`` raises an error.
    For gradient accumulation, use the ``micro_batch_size`` of ``thalweg.lm.causal_lm_loss``. bf16
    and fp16 weights are rounded stochastically. A tensor whose gradient is not finite on any rank
    is skipped and counted.

    Args:
        model: Any module that is not wrapped in DDP. It may already be sharded with FSDP2's
            ``fully_shard``. Parameters that are frozen now stay frozen.
        lr: The learning rate, which is the root mean square of a matrix's update.
        embeddings: Whether to train the parameters outside the largest ``nn.ModuleList``: the
            embeddings, the final norm and the output head.
        weight_decay: Decoupled weight decay, as in AdamW.
        process_group: The ranks that average their gradients. None means the default group where
            one is initialised.
        seed: The seed of stochastic rounding. Use the same on all ranks.
        lr_scales: A learning rate multiplier for each parameter that it names.

    Raises:
        ValueError: If an option is out of range, or nothing is trainable.
        TypeError: If ``model`` is not a module, or is wrapped in DDP.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> optimizer = SpectralAdafactor(model, lr=0.5)
        >>> model(torch.tensor([3.0, -0.1])).sum().backward()
        >>> optimizer.step()
        >>> model.weight.detach().round(decimals=4).tolist()
        [[-0.5, 0.5]]

    Reference:
        Noam Shazeer and Mitchell Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory
        Cost", 2018, arXiv:1804.04235. The clipping is thalweg's variant, after Muon and SPECTRA.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 3e-4,
        *,
        embeddings: bool = True,
        weight_decay: float = 0.0,
        process_group: dist.ProcessGroup | None = None,
        seed: int = 0,
        lr_scales: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(
            model,
            lr,
            embeddings=embeddings,
            weight_decay=weight_decay,
            process_group=process_group,
            seed=seed,
            lr_scales=lr_scales,
            reduce="mean",
        )
        self._kernels = {id(m.weight) for m in model.modules() if isinstance(m, _CONVOLUTIONS)}

    def _move_together(self, gradients: dict[int, Gradient]) -> list[Tensor | int]:
        self._reduce_together(gradients)
        skipped, moves = list[Tensor | int](), []
        for index, gradient in gradients.items():
            parameter, shard = self._parameters[index], self._shards[index]
            if not parameter.numel():
                continue
            weights, shape = torch.atleast_1d(local(parameter)), parameter.shape or torch.Size([1])
            rest = (shard, self.state[parameter], self._step_size(index))
            if index in self._tables:
                rows = (
                    gradient.rows if gradient.reduced else functools.partial(self._mean, gradient)
                )
                skipped.append(move_table(weights, rows, shape[0], *rest))
            else:
                stacked = len(shape) == 3 and id(parameter) not in self._kernels
                moves.append(Move(weights, gradient.rows(weights, 0), shape, stacked, *rest))
        return [*skipped, *move_together(moves)]

    def _move(self, index: int, gradient: Gradient) -> None:
        parameter, size = self._parameters[index], self._step_size(index)
        weights, state = torch.atleast_1d(parameter.detach()), self.state[parameter]
        if not weights.numel():
            return
        with torch.autocast(weights.device.type, enabled=False):
            if index in self._tables:
                moved = self._move_table(weights, gradient, state, size)
            elif weights.ndim == 1:
                moved = _move_vector(weights, self._mean(gradient, weights, 0), state, size)
            elif weights.ndim == 3 and id(parameter) not in self._kernels:
                # The experts of a mixture are stacked, and each is a matrix of its own.
                moved = [
                    _move_matrix(w[0], self._mean(gradient, w, n)[0], state, size, n, len(weights))
                    for n, w in enumerate(weights.split(1))
                ] == [True] * len(weights)
            else:
                moved = _move_matrix(weights, self._mean(gradient, weights, 0), state, size, 0, 1)
        if not moved:
            self._skip()

    def _mean(self, gradient: Gradient, rows: Tensor, start: int) -> Tensor:
        """Return these rows' gradient, averaged over the ranks. The caller may overwrite it."""
        return self._reduced(gradient.rows(rows, start).to(state_dtype(rows)).contiguous())

    def _move_table(
        self, weights: Tensor, gradient: Gradient, state: dict[str, Any], size: StepSize
    ) -> bool:
        """Update a vocabulary matrix in one pass, as its gradient is formed a few rows at a time.

        The column scales therefore come from earlier steps, and the first step takes two passes.
        """

        def chunks() -> Iterator[tuple[int, Tensor, Tensor]]:
            for start, rows in row_chunks(weights):
                yield start, rows, self._mean(gradient, rows, start)

        if not state or not state["columns"].any():
            sums = torch.stack([values.square().sum(0) for _, _, values in chunks()])
            columns = sums.sum(0) / len(weights)
            if not columns.isfinite().all():
                return False
            state.update(step=0, columns=columns, rows=columns.new_zeros(len(weights)))
        state["step"] += 1
        share, whole = _share(state["step"]), True
        column_scale = inverse_root(relative(state["columns"]))
        damping, columns = (
            RARE_SHARE * len(weights) * state["columns"].mean(),
            torch.zeros_like(column_scale),
        )
        for start, rows, values in chunks():
            squares = values.square()
            now, sums = squares @ column_scale.square() / rows.shape[1], squares.sum(0)
            if not (now.isfinite().all() & sums.isfinite().all()):
                whole = False
                continue
            columns += sums
            mean = state["rows"][start : start + len(rows)].lerp_(now, share)
            row_scale = inverse_root(mean + damping)
            with size.moving(rows, start) as moved:
                moved.addcmul_(values.mul_(column_scale), row_scale[:, None], value=-size.lr)
        state["columns"].lerp_(columns / len(weights), share)
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a :meth:`state_dict`. Raises ``ValueError`` if another optimizer saved it."""
        super().load_state_dict(state_dict)
        for state in self.state.values():
            if "basis" in state:
                state["basis"] = state["basis"].bfloat16()
            elif state:
                # On accelerators and shards, the step count of a vector or a table is a tensor.
                state["step"] = int(state["step"])

    def _progress(self) -> dict[str, Any]:
        return super()._progress() | {"kind": "SpectralAdafactor"}


def _share(step: int) -> float:
    """Return the weight of the newest value in a bias-corrected moving average."""
    return (1 - BETA) / (1 - math.pow(BETA, step))


def _move_vector(weights: Tensor, gradient: Tensor, state: dict[str, Any], size: StepSize) -> bool:
    squares = gradient.square()
    if not squares.isfinite().all():
        return False
    state["step"] = state.get("step", 0) + 1
    mean = state.setdefault("squares", torch.zeros_like(squares))
    mean.lerp_(squares, _share(state["step"]))
    with size.moving(weights, 0) as moved:
        moved.addcmul_(gradient, inverse_root(mean), value=-size.lr)
    return True


def _move_matrix(
    weights: Tensor, gradient: Tensor, state: dict[str, Any], size: StepSize, place: int, count: int
) -> bool:
    """Update the matrix at index ``place`` among the ``count`` matrices that share ``state``."""
    flat = gradient.view(len(gradient), -1)
    tall = flat if len(flat) >= flat.shape[1] else flat.T
    squares = tall.square()
    row_now, column_now = squares.mean(1), squares.mean(0)
    total = float(row_now.sum())
    if not math.isfinite(total):
        return False
    if not state:
        # Rounding the basis costs nothing, since it is only where the next iteration starts.
        basis = first_basis(len(column_now), tall).to(torch.bfloat16)
        state["step"] = torch.zeros(count, dtype=torch.int64)
        fresh = {"rows": torch.zeros_like(row_now), "columns": torch.zeros_like(column_now)}
        state.update({k: torch.stack([v] * count) for k, v in (fresh | {"basis": basis}).items()})
    with size.moving(weights, place) as moved:
        # An expert that got no token only gets weight decay, and its second moments are unchanged.
        if total:
            share = _share(int(state["step"][place].add_(1)))
            row_scale = inverse_root(state["rows"][place].lerp_(row_now, share))
            column_scale = inverse_root(relative(state["columns"][place].lerp_(column_now, share)))
            energy = squares @ column_scale.square() @ row_scale.square()
            del squares
            scales, basis = (row_scale[:, None], column_scale[:, None]), state["basis"][place]
            factor, basis[:] = cut_spectrum_(tall, *scales, energy, basis.to(tall.dtype))
            tall.mul_(scales[0] * factor).mul_(column_scale)
            moved.sub_(gradient, alpha=size.lr)
    return True
