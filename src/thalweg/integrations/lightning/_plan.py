"""A batch size plan in Lightning, by gradient accumulation that changes within an epoch."""

import warnings
from typing import Any

import numpy as np
from lightning.pytorch.callbacks import Callback, GradientAccumulationScheduler
from torch import Tensor

from thalweg.batching import PlanSampler
from thalweg.batching.internal import (
    check_loader,
    check_same_plan,
    count_passes,
    digest,
    loss_weights,
)
from thalweg.errors import InputError
from thalweg.integrations.lightning._private import replaces_samplers, rewind

VERSION = 1


class _Window(int):
    """A step's number of micro-batches, counted from its first and not from the epoch's.

    Lightning decides when to step and to zero by ``batches % accumulate_grad_batches``.
    """

    first = 0

    def __rmod__(self, batches: int) -> int:
        return (batches - self.first) % int(self)


class PlanCallback(Callback):
    """Makes a ``Trainer`` follow the plan of a :class:`thalweg.batching.PlanSampler`.

    Use it with ``Trainer(max_epochs=1, use_distributed_sampler=False)``, a loader with
    ``batch_sampler=sampler``, and no scheduler. ``training_step`` returns its micro-batch's mean
    loss. A checkpoint resumes after its last finished step, even on another number of devices.

    Raises:
        ValueError: From ``fit``, for settings that would break the plan, or a checkpoint of
            another plan or another order of the data.

    Example:
        >>> from thalweg.batching import Plan
        >>> callback = PlanCallback(PlanSampler(Plan([32, 64]), 1000, micro_batch_size=32))
    """

    def __init__(self, sampler: PlanSampler) -> None:
        if not isinstance(sampler, PlanSampler):
            raise InputError(f"sampler must be a PlanSampler, got {type(sampler).__name__}.")
        self.sampler = sampler
        self._scale = 1.0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Raise on settings that would break the plan, before any data is read."""
        if stage != "fit":
            return
        shards = replaces_samplers(trainer) and trainer.world_size > 1
        rivals = any(isinstance(c, GradientAccumulationScheduler) for c in trainer.callbacks)
        _refuse(
            {
                "Trainer(max_epochs=1): the plan is one epoch": trainer.max_epochs != 1,
                "Trainer(use_distributed_sampler=False): the sampler shards by itself": shards,
                "to control accumulation: drop accumulate_grad_batches and its scheduler": (
                    rivals or trainer.accumulate_grad_batches != 1
                ),
                "a strategy other than DeepSpeed, whose accumulation is fixed": (
                    trainer.strategy.handles_gradient_accumulation
                ),
                "automatic optimization. For a manual one, use sampler.steps": (
                    not pl_module.automatic_optimization
                ),
                "a sampler with this process's rank and world_size: leave both None": (
                    (self.sampler.rank, self.sampler.world_size)
                    != (trainer.global_rank, trainer.world_size)
                ),
            }
        )
        self.sampler.start_step = 0
        self._firsts = np.append(0, np.cumsum(count_passes(self.sampler))).tolist()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Check the loader, and set the first step's learning rates."""
        cut = trainer.num_training_batches != self._firsts[-1] and not trainer.fast_dev_run
        loader = trainer.train_dataloader
        _refuse(
            {
                "one DataLoader, with batch_sampler=sampler": not hasattr(loader, "batch_sampler"),
                "no second scheduler: the plan sets the learning rate": (
                    trainer.lr_scheduler_configs
                ),
                "ckpt_path= to carry on from an earlier fit": (
                    trainer.global_step != self.sampler.start_step
                ),
            }
        )
        check_loader(self.sampler, loader)
        _refuse({"all batches: drop limit_train_batches, and use max_steps": cut})
        # The initial learning rates are kept in the parameter groups, and so in the checkpoint.
        self._scheduler = self.sampler.plan.lr_scheduler(trainer.optimizers[0])
        self._scheduler.seek(trainer.global_step)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        """At a step's first micro-batch, tell the trainer how many belong to it."""
        step = trainer.global_step
        first, end = self._firsts[step : step + 2]
        if not first <= batch_idx < end:
            raise InputError(
                f"Batch {batch_idx} is not of the plan's step {step + 1}. Something has skipped a "
                "batch or a step, such as a collator that returned None."
            )
        if batch_idx == first:
            trainer.accumulate_grad_batches = window = _Window(end - first)
            window.first = first
            size = int(self.sampler.plan.batch_sizes[step])
            self._weights = loss_weights(size, end - first, trainer.global_rank, trainer.world_size)
        self._scale = self._weights[batch_idx - first] * (end - first)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        """Weight the last step's unequal micro-batches by size; Lightning weights them equally."""
        if abs((scale := self._scale) - 1) > 1e-12:
            loss.register_hook(lambda gradient: gradient * scale)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Set the next step's learning rates, before any other callback can log them."""
        if self._scheduler.last_epoch != trainer.global_step:
            self._scheduler.seek(trainer.global_step)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Reset the trainer's ``accumulate_grad_batches``."""
        if isinstance(trainer.accumulate_grad_batches, _Window):
            trainer.accumulate_grad_batches = 1

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Reset the trainer here too, since Lightning does not tear down after an error."""
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        """Return what must be the same for a checkpoint's step to mean the same data."""
        sampler = self.sampler
        order = {"dataset_size": sampler.dataset_size, "seed": sampler.seed}
        order["shuffle"] = bool(sampler.shuffle)
        return {"version": VERSION, "plan": digest(sampler.plan), "order": order}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Move the sampler and Lightning's counters to the end of the last finished step."""
        if trainer.state.fn != "fit":
            return
        saved, ours = checkpoint["callbacks"].get(self.state_key, {}), self.state_dict()
        check_same_plan(saved, ours["plan"], VERSION)
        if saved["order"] != ours["order"]:
            raise InputError(
                f"The checkpoint's sampler had {saved['order']}, and this one has {ours['order']}, "
                "so data would be repeated or left out. Resume with the same settings."
            )
        self.sampler.start_step = step = checkpoint["global_step"]
        if step < len(self.sampler.plan):
            rewind(checkpoint["loops"]["fit_loop"], step, self._firsts[step])
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")


def _refuse(needs: dict[str, object]) -> None:
    for need, broken in needs.items():
        if broken:
            raise InputError(f"PlanCallback needs {need}.")
