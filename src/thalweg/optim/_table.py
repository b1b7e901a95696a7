"""One parameter under adaptive regularization: its updates, and its rows' pending decay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from thalweg._torch import plain_tensors, sparse_indices, sparse_values
from thalweg.optim._lazy_parameter import mark, unmark
from thalweg.optim._rounding import round_rows, stochastic_round_
from thalweg.optim._row_rule import (
    Rule,
    as_rows,
    log_decay,
    owed,
    scale_rows,
    split_logs,
    touched_rows,
    update_rows,
)
from thalweg.optim._state import state_dtype

# A flush takes this many elements at once, so a bf16 or fp16 table is never all in float32.
_CHUNK = 2**22


@dataclass
class _PendingDecay:
    """Row ``i`` is decayed through step ``applied[i]``, and is due through ``rule.step``.

    ``logs`` stays on the CPU. ``split`` is its copy on the weight's device, made on first use.
    """

    rule: Rule
    last_touch: Tensor
    applied: Tensor
    logs: Tensor
    flushed: bool = True
    split: Tensor | None = None


class Table:
    """A parameter whose sparse steps update the touched rows, and leave the others' decay pending.

    Pending decay is applied at once, unless the table has ``hooks`` that apply it when a row is
    read. It is one multiplication per row, rounded the same way in a lookup and in a step. So ranks
    that look up different rows still agree bit for bit on the rows that the step touches.
    """

    def __init__(self, weight: Tensor, index: int, *, compiled: bool) -> None:
        self.weight, self._index, self._compiled = weight, index, compiled
        self.hooks: list[Callable[[], None]] = []
        self.announced: Tensor | None = None
        self._decay: _PendingDecay | None = None

    @property
    def owes(self) -> bool:
        """Whether any row may have pending decay."""
        return self._decay is not None and not self._decay.flushed

    def step(self, grad: Tensor, moments: Sequence[Tensor], last_touch: Tensor, rule: Rule) -> None:
        """Take the step ``rule``, which updates the ``moments`` and ``last_touch`` too."""
        if grad.layout == torch.strided:
            self.flush()
            self._dense_step(as_rows(grad), moments, last_touch, rule)
        else:
            decay = self._decay_before(rule, last_touch)
            ids, values = _entries(grad)
            if self._takes_kernels(values, *moments):
                from thalweg.optim import _row_kernels

                counters = last_touch, decay.applied, decay.logs
                _row_kernels.step(self._rows(), moments, *counters, ids, values, rule)
            else:
                self._sparse_step(ids, values, moments, decay, rule)
            decay.rule, decay.flushed = rule, not rule.alpha
            if not self.hooks:
                self.flush()
            elif self.owes:
                mark(self.weight, self)
        # As torch's optimizers do, so that a graph from before the step refuses to run backward.
        torch.autograd.graph.increment_version(self.weight)

    def catch_up(self, ids: Tensor) -> None:
        """Apply the pending decay of these rows, which may repeat."""
        if (decay := self._pending_decay()) is None:
            return
        ids = ids.reshape(-1).long()
        if self._takes_kernels():
            from thalweg.optim import _row_kernels

            counters = decay.last_touch, decay.applied, decay.logs
            _row_kernels.catch_up(self._rows(), *counters, ids, decay.rule.step)
            return
        if ids.is_cpu:
            # On other devices, selecting rows would force a sync. Up-to-date rows get a factor of
            # 1.
            ids = ids[decay.applied.index_select(0, ids) < decay.rule.step]
        rows = self._rows()
        rows.index_copy_(0, ids, self._decayed(rows.index_select(0, ids), ids, decay))
        decay.applied.index_fill_(0, ids, decay.rule.step)

    def flush(self) -> None:
        """Apply the pending decay of all rows."""
        unmark(self.weight)
        self.announced = None
        if (decay := self._pending_decay()) is None:
            return
        rows = self._rows()
        size = max(1, _CHUNK // rows[0].numel())
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            ids = torch.arange(start, start + len(part), device=rows.device)
            if self._takes_kernels():
                self.catch_up(ids)
            else:
                part.copy_(self._decayed(part, ids, decay))
                decay.applied.index_fill_(0, ids, decay.rule.step)
        decay.flushed = True

    def _rows(self) -> Tensor:
        # With detach(), a lookup would invalidate an earlier lookup's graph, whose rows it does not
        # change.
        with plain_tensors():
            return as_rows(self.weight.data)

    def _takes_kernels(self, *others: Tensor) -> bool:
        rows = self._rows()
        fits = rows.ndim == 2 and rows.dtype in (torch.float32, torch.float64)
        alike = all(
            t.is_cpu and t.is_contiguous() and t.dtype == rows.dtype for t in (rows, *others)
        )
        return self._compiled and fits and alike

    def _pending_decay(self) -> _PendingDecay | None:
        if (decay := self._decay) is None or decay.flushed:
            return None
        if decay.applied.device != (device := self.weight.device):
            decay.last_touch, decay.applied = decay.last_touch.to(device), decay.applied.to(device)
        return decay

    def _decay_before(self, rule: Rule, last_touch: Tensor) -> _PendingDecay:
        """Return the pending decay up to the previous step, with room for this step."""
        before, decay = rule._replace(step=rule.step - 1), self._decay
        same = decay and (decay.rule.step, decay.rule.alpha) == (before.step, rule.alpha)
        if decay is None or not same or decay.last_touch is not last_touch:
            self.flush()
            applied = torch.full_like(last_touch, before.step)
            self._decay = decay = _PendingDecay(before, last_touch, applied, torch.zeros(1))
        known = len(decay.logs) - 1
        if not known or (known < rule.step and 0 < rule.alpha * (known - 1) < 1):
            # Twice what is needed, so that the steps to come seldom have to extend it.
            steps = 2 * rule.step if rule.alpha else 2
            decay.logs, decay.split = log_decay(rule.alpha, steps), None
        return decay

    def _decayed(self, rows: Tensor, ids: Tensor, decay: _PendingDecay) -> Tensor:
        """Return ``rows`` with their pending decay applied. It may overwrite them."""
        counters = decay.last_touch.index_select(0, ids), decay.applied.index_select(0, ids)
        exact, split = rows.to(state_dtype(rows)), decay.split
        if split is None or (split.dtype, split.device) != (exact.dtype, exact.device):
            split = decay.split = split_logs(decay.logs, exact.dtype).to(exact.device)
        scale_rows(exact, owed(split, *counters, decay.rule.step))
        return round_rows(
            exact, ids, rows.dtype, (decay.rule.seed, decay.rule.step, self._index, 1)
        )

    def _dense_step(
        self, grad: Tensor, moments: Sequence[Tensor], last_touch: Tensor, rule: Rule
    ) -> None:
        rows = self._rows()
        exact = rows.to(state_dtype(rows))
        update_rows(exact, grad.to(exact.dtype), moments, last_touch, rule)
        last_touch.masked_fill_(touched_rows(grad), rule.step)
        if exact is not rows:
            stochastic_round_(rows, exact, (rule.seed, rule.step, self._index))

    def _sparse_step(
        self,
        ids: Tensor,
        values: Tensor,
        moments: Sequence[Tensor],
        decay: _PendingDecay,
        rule: Rule,
    ) -> None:
        table = self._rows()
        ids, grad = _summed(ids, values.to(state_dtype(table)), table.shape)
        rows, parts = table.index_select(0, ids), [m.index_select(0, ids) for m in moments]
        exact = (self._decayed(rows, ids, decay) if rule.alpha else rows).to(grad.dtype)
        update_rows(exact, grad, parts, decay.last_touch.index_select(0, ids), rule)
        rows = round_rows(exact, ids, table.dtype, (rule.seed, rule.step, self._index))
        for whole, part in zip((table, *moments), (rows, *parts), strict=True):
            whole.index_copy_(0, ids, part)
        for counter in (decay.last_touch, decay.applied):
            counter.index_fill_(0, ids, rule.step)


def _entries(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse gradient as row numbers, which may repeat, and their values."""
    if grad.is_sparse and grad.sparse_dim() == 1 and grad.ndim > 1:
        return sparse_indices(grad)[0], sparse_values(grad).contiguous()
    rows = as_rows(grad.to_dense())
    return torch.arange(len(rows), device=rows.device), rows.contiguous()


def _summed(ids: Tensor, values: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Return the touched rows, once each, and their summed gradient."""
    whole = torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=False).coalesce()
    ids, grad = sparse_indices(whole)[0], sparse_values(whole)
    touched = touched_rows(grad)
    # Coalescing has just synchronised with the device, so this sync costs little.
    return (ids, grad) if touched.all() else (ids[touched], grad[touched])
