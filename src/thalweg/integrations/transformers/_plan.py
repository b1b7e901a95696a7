"""A batch-size plan in ``Trainer``: one of its steps is one step of the plan."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, IterableDataset
from transformers import get_scheduler
from transformers.trainer_utils import seed_worker

from thalweg._torch import count_input_tokens, mark_scheduler_as_own
from thalweg.batching import Plan, PlanSampler, seesaw
from thalweg.batching.internal import check_loader, check_plan, count_passes, loss_weights
from thalweg.errors import InputError

_WORKERS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "in_order")


class PlanMixin:
    """Makes a ``Trainer``, or TRL's ``SFTTrainer``, follow a :class:`thalweg.batching.Plan`.

    List it before the trainer among the bases. The plan sets each step's batch size and learning
    rate, and the number of steps. The per-device batch size stays fixed, and gradient accumulation
    grows. The trainer sees one epoch, so ``state.epoch`` goes from 0 to 1. The trainer gets a copy
    of ``args`` in which ``gradient_accumulation_steps`` is 1.

    Args:
        plan: A plan, or ``"seesaw"`` to derive one from the learning rate schedule, batch size and
            length in the training arguments. That uses the linear scaling rule if the optimizer is
            SGD, and else the square root rule.
        grow_micro_batch: Run each step as one pass per device, without gradient accumulation. It is
            faster if memory allows.
        max_batch_size: The largest global batch size for ``"seesaw"``. The default is 4 times the
            initial one.

    Attributes:
        plan: The plan in use.

    Raises:
        ValueError: For what a plan cannot work with: DeepSpeed, model parallelism,
            ``auto_find_batch_size``, saving or evaluating by epoch, a second scheduler, streamed
            data, or resuming under another plan.

    Example:
        >>> from transformers import Trainer
        >>> class RampedTrainer(PlanMixin, Trainer):
        ...     pass
    """

    def __init__(
        self: Any,
        *args: Any,
        plan: Plan | str,
        grow_micro_batch: bool = False,
        max_batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        stock: Any = super()
        stock.__init__(*args, **kwargs)
        _check_trainer(self)
        if isinstance(plan, str) and plan == "seesaw":
            self.plan = _derive_seesaw(self, max_batch_size)
        else:
            _check_given_plan(self.args, plan, max_batch_size)
            self.plan = plan
        self._max_steps = len(self.plan)
        if isinstance(plan, Plan) and 0 < self.args.max_steps < len(plan):
            self._max_steps = self.args.max_steps
            message = f"max_steps ends the run before the plan's {len(plan)} steps."
            warnings.warn(message, stacklevel=2)
        self.args = copy.copy(self.args)
        self.args.gradient_accumulation_steps = 1
        self._micro_batch_size = None if grow_micro_batch else self.args.train_batch_size
        self._earlier: list[Any] = []
        self._use_sampler()

    def _use_sampler(self: Any) -> None:
        self._sampler = PlanSampler(
            self.plan,
            len(self.train_dataset),
            micro_batch_size=self._micro_batch_size,
            rank=self.args.process_index,
            world_size=self.args.world_size,
            shuffle=self.args.train_sampling_strategy == "random",
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
        )
        self._passes = count_passes(self._sampler)

    def get_train_dataloader(self: Any) -> DataLoader[Any]:
        """Return the trainer's data and collator with the plan's sampler, which shards them."""
        stock: Any = super()
        theirs, args = stock.get_train_dataloader(), self.args
        self._use_sampler()
        loader = DataLoader(
            theirs.dataset,
            batch_sampler=self._sampler,
            collate_fn=theirs.collate_fn,
            multiprocessing_context=theirs.multiprocessing_context,
            worker_init_fn=functools.partial(
                seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
            ),
            # Starting a loader draws a seed, which must not shift dropout after a resume.
            generator=torch.Generator().manual_seed(self._sampler.seed),
            **{name: getattr(args, f"dataloader_{name}") for name in _WORKERS},
        )
        check_loader(self._sampler, loader)
        return loader

    def set_initial_training_values(self: Any, args: Any, dataloader: Any) -> tuple[int, ...]:
        """Describe the run as one epoch, with one batch for each of the plan's steps."""
        steps, sizes = len(self.plan), self.plan.batch_sizes[: self._max_steps]
        rows = len(self.train_dataset)
        return 1, steps, rows, int(sizes.sum()), int(sizes[0]), steps, self._max_steps

    def create_scheduler(
        self: Any, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> Any:
        """Create the scheduler that applies the plan's learning rates."""
        self.lr_scheduler = self.plan.lr_scheduler(optimizer or self.optimizer)
        mark_scheduler_as_own(self)
        return self.lr_scheduler

    def get_resumed_dataloader(self: Any, dataloader: Any, num_batches: int) -> Any:
        """Start after the finished steps, without reading their data."""
        self._sampler.start_step = num_batches
        return dataloader

    def get_batch_samples(
        self: Any, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """Fetch the step's micro-batches, count their tokens together, and return the last."""
        step = self.state.global_step
        # After a float16 overflow the trainer counts the step, but does not step the scheduler.
        if self.lr_scheduler.last_epoch != step:
            self.lr_scheduler.seek(step)
        stock: Any = super()
        batches, items = stock.get_batch_samples(epoch_iterator, int(self._passes[step]), device)
        self._earlier = batches[:-1]
        return batches[-1:], items

    def training_step(
        self: Any, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        """Accumulate the gradients of the step's micro-batches, and return its loss."""
        stock: Any = super()
        args, state, gradients = self.args, self.state, self.accelerator.gradient_state
        batches, self._earlier = [*self._earlier, inputs], []
        size = int(self.plan.batch_sizes[state.global_step])
        weights = loss_weights(size, len(batches), args.process_index, args.world_size)
        losses = []
        for left, batch, weight in zip(range(len(batches))[::-1], batches, weights, strict=True):
            # The trainer divides a mean loss by this. A loss that counts tokens needs no weight.
            self.current_gradient_accumulation_steps = 1 / weight
            self.accelerator.sync_gradients = not left
            waits = left and not gradients.plugin_kwargs.get("sync_each_batch")
            with self.accelerator.no_sync(model) if waits else contextlib.nullcontext():
                losses.append(stock.training_step(model, batch, num_items_in_batch))
            if left:
                self.current_flos += float(self.floating_point_ops(batch))
                count_input_tokens(self, batch)
                self.control = self.callback_handler.on_substep_end(args, state, self.control)
        return functools.reduce(torch.add, losses)


def _check_trainer(trainer: Any) -> None:
    args, data = trainer.args, trainer.train_dataset
    whole = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    refusals = {
        "DeepSpeed, whose accumulation is fixed": trainer.is_deepspeed_enabled,
        "tensor, context or sequence parallelism": trainer.get_total_train_batch_size(args)
        != whole,
        "auto_find_batch_size. Set per_device_train_batch_size": args.auto_find_batch_size,
        "ignore_data_skip. Drop it: resuming reads no data twice": args.ignore_data_skip,
        "a second scheduler. Pass optimizers=(optimizer, None)": trainer.lr_scheduler is not None,
        'saving or evaluating by "epoch", since the plan is one. Use "steps"': (
            "epoch" in (args.save_strategy, args.eval_strategy)
        ),
        'a train_sampling_strategy other than "random" or "sequential"': (
            args.train_sampling_strategy not in ("random", "sequential")
        ),
        "streamed data, or none. Give a train_dataset with a length and an index": (
            isinstance(data, IterableDataset) or not isinstance(data, Sized)
        ),
    }
    for cause, found in refusals.items():
        if found:
            raise InputError(f"PlanMixin cannot work with {cause}.")


def _check_given_plan(args: Any, plan: object, max_batch_size: int | None) -> None:
    if isinstance(plan, str):
        raise InputError(f'plan must be "seesaw" or a Plan, such as Plan.from_csv({plan!r}).')
    check_plan(plan)
    if max_batch_size is not None:
        raise InputError('max_batch_size is for plan="seesaw"; a Plan has its own sizes.')
    # "linear" is the default, so it may well not have been asked for.
    if args.lr_scheduler_type not in ("linear", "constant") or args.get_warmup_steps(10**9):
        raise InputError(
            "The plan sets the learning rate, so lr_scheduler_type and warm-up would be a second "
            'scheduler. Drop them, or pass plan="seesaw" to derive the plan from them.'
        )


def _derive_seesaw(trainer: Any, max_batch_size: int | None) -> Plan:
    args = trainer.args
    unit = args.train_batch_size * args.world_size
    batch = unit * args.gradient_accumulation_steps
    by_epochs = max(1, round(args.num_train_epochs * len(trainer.train_dataset)))
    total = args.max_steps * batch if args.max_steps > 0 else by_epochs
    if args.train_batch_size == 1:
        # Else the last step would leave a device without a row.
        total += -total % unit
    steps = -(-total // batch)
    base = get_scheduler(
        args.lr_scheduler_type,
        torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate),
        num_warmup_steps=args.get_warmup_steps(steps),
        num_training_steps=steps,
        scheduler_specific_kwargs=args.lr_scheduler_kwargs,
    )
    if not isinstance(base, LambdaLR):
        raise InputError("Seesaw needs a schedule that is known beforehand, such as cosine.")
    given = type(trainer.optimizer) if trainer.optimizer is not None else None
    kind = given or (trainer.optimizer_cls_and_kwargs or [None])[0]
    is_sgd = args.optim == "sgd" if kind is None else issubclass(kind, torch.optim.SGD)
    return seesaw(
        base.lr_lambdas[0],
        batch_size=batch,
        total_samples=total,
        max_batch_size=max_batch_size,
        multiple_of=unit,
        rule="linear" if is_sgd else "sqrt",
    )
