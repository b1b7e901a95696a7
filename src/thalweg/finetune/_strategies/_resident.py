"""The strategy that keeps all the weights on the device."""

import contextlib
import dataclasses
import functools
import gc
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from thalweg._torch import Shard, find_layers, local
from thalweg.errors import TrainingError
from thalweg.finetune._data._batches import collate
from thalweg.finetune._model._instant import compress, report_audit
from thalweg.finetune._model._load import check_passes
from thalweg.finetune._model._mapped import FILE_WINDOW
from thalweg.finetune._notices import Notices
from thalweg.finetune._optimizers._specs import spec_of
from thalweg.finetune._output._checkpoint import TrainerState, load_checkpoint, save_checkpoint
from thalweg.finetune._output._export import write_weights
from thalweg.finetune._planner._hardware import is_out_of_memory
from thalweg.finetune._planner._measure import measured
from thalweg.finetune._planner._placement import Passes, Placement
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._strategies._base import StepResult
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.finetune._strategies._heap import Heap
from thalweg.finetune._train._objectives import Objective
from thalweg.lm import causal_lm_logps, float32_compute
from thalweg.lowrank import Instant
from thalweg.optim.internal import exact_weights, keep_residuals, row_chunks, stochastic_round_

_CLIP_NORM = 1.0
# Small gradients underflow in float16. Every optimizer here is invariant to a constant loss scale.
_FLOAT16_LOSS_SCALE = 128.0
# The process can grow by this much between two checks of the heap.
_HEAP_MARGIN = 48 * 2**20
_POSITIONS_AT_ONCE = 32
_SAMPLED_WEIGHTS = 2**19


class Resident:
    """A :class:`Strategy` for a model that fits. ``held`` undoes its hooks when the run ends."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        placement: Placement,
        dist: DistContext,
        notify: Notices,
        held: contextlib.ExitStack,
    ) -> None:
        self.model, self.device, self._dist, self._notify = model, device, dist, notify
        self._config, self._spec = placement.config, spec_of(placement.config)
        self._heap = Heap(0, on_cpu=placement.hardware.on_cpu)
        # The model that computes.
        self._module = model
        # The dtype is not known beforehand if the model's configuration names none.
        workload = dataclasses.replace(placement.workload, dtype=model.dtype)
        self.placement = self._place(dataclasses.replace(placement, workload=workload))
        self.placement.check_fits()
        self._loss_scale = _FLOAT16_LOSS_SCALE if model.dtype == torch.float16 else 1.0
        self._narrow = [(p, p.dtype) for p in model.parameters() if self.placement.wide]
        for parameter, _ in self._narrow:
            parameter.data = parameter.data.float()
        # Without the caller's own memory, a run in a notebook would trim its heap all the time.
        self._heap.ceiling = (
            self.placement.memory_bytes + placement.hardware.uncounted - _HEAP_MARGIN
        )
        self._heap.ceiling -= FILE_WINDOW if self.placement.in_file else 0
        held.enter_context(self._heap.watching(self._module))

    def _place(self, placement: Placement) -> Placement:
        """Check the loaded model, and return the placement as corrected by measuring it."""
        with self._heap.watching(self.model):
            check_passes(self.model, self._config.model, self._notify)
            return measured(self.model, placement)

    def start(self, recipe: Recipe, *, fresh: bool) -> None:
        """Build the optimizer for a complete recipe; ``fresh`` is false if a restore follows."""
        self._config = recipe.config
        self._attached = self._spec.build(self._module, recipe.config, recipe.version)
        self._instant = compress(self.model) if self._config.instant else None
        self._optimizer, self._runner = self._attached.optimizer, self._module
        self._residuals = keep_residuals(self._optimizer) if self.placement.residuals else []
        self._trained = [p for group in self._optimizer.param_groups for p in group["params"]]
        if self._dist.size > 1 and self._spec.needs_ddp:
            # Looking for unused parameters also keeps the buckets, and so the order of the sums,
            # the same after a resume.
            self._runner = DistributedDataParallel(
                self.model, find_unused_parameters=True, broadcast_buffers=False
            )
        if fresh and self._instant is not None and self._dist.is_main:
            self._audit(self._instant, recipe)

    def train_step(self, step: int, rows: list[Any], lr: float) -> StepResult:
        """Train on a batch of rows or pairs, of which this process takes its share."""
        optimizer, objective = self._optimizer, Objective(rows, self._config)
        for group in optimizer.param_groups:
            group["lr"] = lr
        self._attached.before_step(step)
        skipped, mine = self._skipped(), rows[self._dist.rank :: self._dist.size]
        while (loss := self._try_backward(mine, objective)) is None:
            optimizer.zero_grad()
        self._heap.check()
        if self._spec.clips and not self._clip():
            skipped -= sum(p.grad is not None for p in self._trained)
        else:
            optimizer.step()
        optimizer.zero_grad()
        # This is the step's only device synchronisation, and it also fetches the count of skipped
        # tensors.
        value = optimizer._read(loss) if self._spec.in_backward else float(loss)  # type: ignore[attr-defined]
        return StepResult(value, self._skipped() - skipped)

    @torch.no_grad()
    def forward(self, rows: list[Any]) -> float:
        """Run a batch forward as a step would, and return this process's share of its loss."""
        objective, mine = Objective(rows, self._config), rows[self._dist.rank :: self._dist.size]
        passes = self.placement.passes(*objective.collate(mine))
        return float(objective.share(self._module, mine, **self._options(passes)))

    def sample_weights(self) -> np.ndarray:
        """Return the same few weights of every layer's matrices each time, on every process."""
        weights, parts, shard = self._weights(), [], Shard()
        inside = {id(p) for p in (find_layers(self._module) or self._module).parameters()}
        named = self._module.named_parameters()
        matrices = {n: p for n, p in named if n in weights and id(p) in inside and p.ndim > 1}
        for name, matrix in matrices.items():
            # A matrix's first rows lie together in a file, and mostly in one shard.
            count = min(matrix.numel(), _SAMPLED_WEIGHTS // len(matrices))
            shard = Shard.of(name, matrix)
            first = min(count, shard.start * math.prod(matrix.shape[1:]))
            mine = local(weights[name]).flatten()[: count - first]
            mine = exact_weights(self._optimizer, matrix, mine)
            parts.append(torch.nn.functional.pad(mine, (first, count - first - len(mine))))
        return shard.sum_(torch.cat(parts)).cpu().numpy()

    def score(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Return each row's log-probability of its trained tokens."""
        return self._each_row(causal_lm_logps, rows)

    def predict(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Return how many of each row's trained tokens are the model's top prediction."""
        return self._each_row(_count_likeliest, rows)

    @torch.no_grad()
    def generate(self, ids: Tensor, mask: Tensor, settings: Any) -> Tensor:
        """Continue prompts that are padded on the left, by a ``GenerationConfig``."""
        ids, mask = ids.to(self.device), mask.to(self.device)
        native = self.placement.bf16_products
        with contextlib.nullcontext() if native else float32_compute(self._module):
            return self._module.generate(ids, attention_mask=mask, generation_config=settings)

    def save(self, path: Path, state: TrainerState) -> None:
        """Write a checkpoint."""
        instant = self._instant
        bases = [] if instant is None else self._dist.gather(instant.state_dict())
        parts = (self._weights(), self._optimizer, bases, self._residuals)
        self._dist.run_on_main(functools.partial(save_checkpoint, path, state, *parts))

    def restore(self, path: Path) -> TrainerState:
        """Continue from a checkpoint, whatever placement wrote it."""
        self._heap.trim()
        state, bases = load_checkpoint(
            path, self._weights(), self._optimizer, self._config.seed, self._residuals
        )
        if self._instant is not None:
            self._instant.load_state_dict(bases[self._dist.rank])
        return state

    def finish(self) -> None:
        """Free the optimizer, and leave the weights as the result will hold them."""
        self._optimizer.state.clear()
        for residual in self._residuals:
            residual.data = residual.new_empty(0)
        if self._instant is not None:
            self._instant.remove()
        self._attached.finish()
        self._heap.trim()
        for index, (parameter, dtype) in enumerate(self._narrow):
            if dtype != parameter.dtype:
                # Rounding to nearest would erase every change below half of a weight's last bit.
                narrow = torch.empty_like(parameter, dtype=dtype)
                for start, rows in row_chunks(torch.atleast_1d(parameter.data)):
                    target = torch.atleast_1d(narrow)[start : start + len(rows)]
                    stochastic_round_(target, rows, (self._config.seed, index, start))
                parameter.data = narrow
                self._heap.check()
        gc.collect()

    def export(self, folder: Path) -> None:
        """Write the weights, a tensor at a time."""
        self._heap.trim()
        self._dist.run_on_main(
            lambda: write_weights(folder, self.model, self._config, self._notify)
        )

    @torch.no_grad()
    def _each_row(self, measure: Callable[..., Tensor], rows: Sequence[np.ndarray]) -> np.ndarray:
        """Measure one row at a time, so that its figure is the same under any budget."""
        size = self._dist.size
        # Every process takes as many passes as the others, the last of them perhaps with no row.
        found = np.zeros(-(-len(rows) // size) * size)
        for number in range(self._dist.rank, len(found), size):
            batch = collate(list(rows[number : number + 1]), self.device)
            found[number] = float(measure(self._module, *batch))
        return np.array(self._dist.all_reduce_sum(*found[: len(rows)].tolist()))

    def _audit(self, instant: Instant, recipe: Recipe) -> None:
        """Say what ``--instant`` does to the gradients, from two steps' rows."""
        batches, largest = recipe.batches(), self.placement.largest

        def loss(rows: list[Any]) -> Tensor:
            return Objective(rows, self._config).share(self.model, rows, **self._options(largest))

        steps = (0, min(1, (recipe.steps or 2) - 1))
        parts = [batches[step][: largest.micro_batch_size] for step in steps]
        report_audit(instant, loss, parts, self._notify)

    def _weights(self) -> dict[str, Tensor]:
        trained = set(map(id, self._trained))
        return {n: p.detach() for n, p in self._module.named_parameters() if id(p) in trained}

    def _skipped(self) -> int:
        return getattr(self._optimizer, "skipped_tensors", 0)

    def _options(self, passes: Passes) -> dict[str, Any]:
        """Return a step's options for ``thalweg.lm``."""
        return {
            "keep_layers": passes.keep_layers,
            "keep_logits": passes.keep_logits,
            "micro_batch_size": passes.micro_batch_size * self.placement.workload.sides,
            # INSTANT calibrates on each position of a row, across the rows.
            "pack": not self._config.instant,
            "bf16_products": self.placement.bf16_products,
        }

    def _try_backward(self, rows: list[Any], objective: Objective) -> Tensor | None:
        """Return the loss; or None, with the micro-batch halved, if memory ran out."""
        passes = self.placement.passes(*objective.collate(rows))
        try:
            return self._backward(rows, objective, passes)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            # Weights may have moved already, or other processes hold half of this step.
            size = passes.micro_batch_size
            if size <= 1 or self._spec.in_backward or self._runner is not self._module:
                raise TrainingError(
                    "Out of memory; the last checkpoint is intact. Free some memory and run the "
                    "command again, or add --memory lean or a lower size."
                ) from error
        config = dataclasses.replace(self.placement.config, micro_batch_size=size // 2)
        self.placement = dataclasses.replace(self.placement, config=config)
        self._notify(f"Out of memory: continuing with --micro-batch-size {size // 2}.")
        return None

    def _backward(self, rows: list[Any], objective: Objective, passes: Passes) -> Tensor:
        # An optimizer that steps in backward takes all rows in one pass, a layer at a time.
        size = max(1, len(rows)) if self._spec.in_backward else passes.micro_batch_size
        parts = [rows[start : start + size] for start in range(0, len(rows), size)] or [[]]
        # A mean over the processes follows, and each one's loss is already its share of the whole.
        factor = self._loss_scale * (1 if self._config.reduce == "vote" else self._dist.size)
        losses = []
        for part in parts:
            waits = self._runner is not self._module and part is not parts[-1]
            with self._runner.no_sync() if waits else contextlib.nullcontext():
                loss = objective.share(self._runner, part, **self._options(passes))
                # NaN reaches every gradient, so that all processes skip the step together.
                (loss * torch.where(loss.isfinite(), factor, torch.nan)).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _clip(self) -> bool:
        """Clip the gradients, and return whether they are finite."""
        gradients = [p.grad for p in self._trained if p.grad is not None]
        # In float32, since the norm of scaled float16 gradients overflows long before they do.
        norms = [torch.linalg.vector_norm(g, dtype=torch.float32) for g in gradients]
        norm = torch.linalg.vector_norm(torch.stack(norms))
        torch.nn.utils.clip_grads_with_norm_(self._trained, _CLIP_NORM * self._loss_scale, norm)
        return bool(norm.isfinite())


def _count_likeliest(model: Any, ids: Tensor, labels: Tensor) -> Tensor:
    """Count the labels of one row that are the likeliest token, a few positions at a time."""
    trained, hits = labels[0, 1:] >= 0, []

    def pick(head: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        parts = inputs[0][0, -ids.shape[1] : -1][trained].split(_POSITIONS_AT_ONCE)
        picked = torch.cat([head.forward(part).argmax(-1) for part in parts])
        hits.append((picked == labels[0, 1:][trained]).sum())
        return inputs[0][:, -1:]

    with model.get_output_embeddings().register_forward_pre_hook(pick), float32_compute(model):
        model(input_ids=ids, use_cache=False)
    return hits[0]
