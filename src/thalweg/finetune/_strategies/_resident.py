"""A model with its optimizer: one training step, and the state to save."""

import contextlib
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from thalweg._torch._layers import find_layers
from thalweg.errors import TrainingError
from thalweg.finetune._config import SIGN_OPTIMIZERS, FinetuneConfig
from thalweg.finetune._model._instant import compress, report_audit
from thalweg.finetune._model._lora import add_adapters, merge_adapters
from thalweg.finetune._notices import Notices
from thalweg.finetune._optimizers._adamw import RoundedAdamW
from thalweg.finetune._optimizers._rates import rate_shares, vocabulary_matrices
from thalweg.finetune._planner._memory import Footprint, is_out_of_memory
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.finetune._train._objectives import Objective
from thalweg.optim import ABSignSGD, LayerwiseSignSGD

_CLIP_NORM = 1.0
# Small gradients underflow in float16. Neither a sign nor Adam minds a constant factor.
_FLOAT16_LOSS_SCALE = 128.0
# Under layerwise the vocabulary matrices move once in this many steps. Rebuilding their gradient
# takes a tenth of a step, and moving them every time does not lower the held-out loss.
_VOCABULARY_PERIOD = 4


class Learner:
    """Trains a model under one of the four optimizers. ``settings`` has no auto left in it."""

    def __init__(
        self,
        model: Any,
        settings: FinetuneConfig,
        footprint: Footprint,
        team: DistContext,
        notify: Notices,
    ) -> None:
        self._model, self._settings = model, settings
        self._footprint, self._team, self._notify = footprint, team, notify
        self.micro_batch_size: int = settings.micro_batch_size or 1
        self._signs = settings.optimizer in SIGN_OPTIMIZERS
        self._loss_scale = _FLOAT16_LOSS_SCALE if model.dtype == torch.float16 else 1.0
        self._adapters = None
        if settings.optimizer == "lora":
            self._adapters = add_adapters(model, settings.lora_rank, settings.seed)
        self.instant = compress(model) if settings.instant else None
        self.optimizer = _build_optimizer(model, settings)
        trained = {id(p) for p in self.optimizer.param_groups[0]["params"]}
        self.weights = {n: p.detach() for n, p in model.named_parameters() if id(p) in trained}
        rare = settings.optimizer == "layerwise" and settings.embeddings
        self._rare = list(vocabulary_matrices(model).values()) if rare else []
        self._runner = model
        if team.size > 1 and not self._signs:
            # Looking for unused parameters also keeps the buckets, and so the order of the sums,
            # the same after a resume.
            self._runner = DistributedDataParallel(
                model, find_unused_parameters=True, broadcast_buffers=False
            )

    def step(self, number: int, rows: list[Any], lr: float) -> float:
        """Train on this process's share of a batch, and return its share of the batch's loss."""
        self.optimizer.param_groups[0]["lr"] = lr
        for matrix in self._rare:
            matrix.requires_grad_(number % _VOCABULARY_PERIOD == 0)
        mine, objective = rows[self._team.rank :: self._team.size], Objective(rows, self._settings)
        while (loss := self._try_backward(mine, objective)) is None:
            self.optimizer.zero_grad()
        if self._signs or self._clip():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def audit(self, batches: list[list[Any]]) -> None:
        """Under ``--instant``, say what it does to the gradients, from two steps' rows."""

        def loss(rows: list[Any]) -> torch.Tensor:
            return Objective(rows, self._settings).share(self._model, rows, self._footprint)

        if self.instant is not None and self._team.leads:
            parts = [rows[: self.micro_batch_size] for rows in batches]
            report_audit(self.instant, loss, parts, self._notify)

    def finish(self) -> None:
        """Leave an ordinary model behind, and free the optimizer's state."""
        self.optimizer.state.clear()
        if self.instant is not None:
            self.instant.remove()
        if isinstance(self.optimizer, ABSignSGD | LayerwiseSignSGD):
            self.optimizer.close()
            for unit in ("steps", "tensors"):
                if count := getattr(self.optimizer, f"skipped_{unit}", 0):
                    self._notify(f"{count:,} {unit} were left out for a non-finite gradient.")
        if self._adapters is not None:
            merge_adapters(self._adapters, self._settings.seed)

    def _try_backward(self, rows: list[Any], objective: Objective) -> float | None:
        """Return the loss; or None, with the micro-batch halved, if memory ran out."""
        try:
            return self._backward(rows, objective)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            size = min(self.micro_batch_size, len(rows))
            # Weights may have moved already, or other processes hold half of this step.
            layerwise = self._settings.optimizer == "layerwise"
            if size <= 1 or layerwise or self._runner is not self._model:
                dial = "--batch-size" if layerwise else "--micro-batch-size"
                raise TrainingError(
                    f"Out of memory with {size} rows at once; the last checkpoint is whole. Free "
                    f"some memory and run the command again, or lower {dial} or --max-length."
                ) from error
        self.micro_batch_size = size // 2
        self._notify(f"Out of memory: going on with --micro-batch-size {self.micro_batch_size}.")
        return None

    def _backward(self, rows: list[Any], objective: Objective) -> float:
        size, ddp = self.micro_batch_size, self._runner is not self._model
        parts = [rows[start : start + size] for start in range(0, len(rows), size)] or [[]]
        # DDP averages over the processes, and each one's loss is already its share of the whole.
        factor = self._loss_scale * (self._team.size if ddp else 1)
        losses = []
        for part in parts:
            waits = ddp and part is not parts[-1]
            with self._runner.no_sync() if waits else contextlib.nullcontext():
                loss = objective.share(self._runner, part, self._footprint)
                # NaN reaches every gradient, so that all processes skip the step together.
                (loss * torch.where(loss.isfinite(), factor, torch.nan)).backward()
            losses.append(loss.detach())
        return float(torch.stack(losses).sum())

    def _clip(self) -> bool:
        """Clip the gradients, and return whether they are finite."""
        parameters = self.optimizer.param_groups[0]["params"]
        norm = torch.nn.utils.clip_grad_norm_(parameters, _CLIP_NORM * self._loss_scale)
        if not norm.isfinite():
            self._notify("Skipped a step whose gradient was not finite.")
        return bool(norm.isfinite())


def _build_optimizer(model: Any, settings: FinetuneConfig) -> torch.optim.Optimizer:
    if settings.optimizer in SIGN_OPTIMIZERS:
        shared: dict[str, Any] = {"embeddings": settings.embeddings, "seed": settings.seed}
        shared["lr_scales"] = rate_shares(model, settings.optimizer)
        if settings.optimizer == "layerwise":
            return LayerwiseSignSGD(model, **shared)
        return ABSignSGD(model, order=settings.order, **shared)
    layers = find_layers(model)
    if settings.optimizer == "adamw" and not settings.embeddings and layers is not None:
        model.requires_grad_(False)
        layers.requires_grad_(True)
    return RoundedAdamW((p for p in model.parameters() if p.requires_grad), 0.0, seed=settings.seed)
