"""Align-SAM in ``Trainer``, whose loop has no closures and one backward pass for each batch."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._checks import check_number
from thalweg._torch import sink_of
from thalweg.errors import InputError
from thalweg.optim import AlignSAM

Batch = Mapping[str, Any]
# One row in this many is auxiliary.
_SHARE = 5


class _LeaveGradients(torch.optim.Optimizer):
    """Stands in for the trainer's optimizer, which steps once the trainer has clipped."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Do nothing."""


class AlignSAMMixin:
    """Makes a ``Trainer`` step with the gradient that :class:`thalweg.optim.AlignSAM` finds.

    List it before ``Trainer`` among the bases. The trainer keeps its own optimizer, learning rate
    schedule, gradient clipping, mixed precision and checkpoints. One Align-SAM step covers all the
    batches of a gradient accumulation step.

    The last fifth of a step's rows is the auxiliary batch, which only steers the perturbation and
    is not trained on. So shuffle the data, and make batches a quarter larger than you would
    otherwise.

    Args:
        *args: Passed to the trainer.
        rho: The radius of the perturbation, as for ``AlignSAM``.
        ratio: The weight of the main batch.
        adaptive: Use ASAM's perturbation, which is scaled by the weights.
        **options: Passed to the trainer.

    Attributes:
        align_sam: The ``AlignSAM``, from the first step on. It holds the last ``alignment``.

    Example:
        >>> from transformers import Trainer
        >>> class FlatTrainer(AlignSAMMixin, Trainer):
        ...     pass
    """

    def __init__(
        self: Any,
        *args: Any,
        rho: float = 0.05,
        ratio: float = 2.0,
        adaptive: bool = False,
        **options: Any,
    ) -> None:
        check_number("rho", rho)
        check_number("ratio", ratio)
        super().__init__(*args, **options)
        self._sam_options = {"rho": rho, "ratio": ratio, "adaptive": adaptive}
        self.align_sam, self._waiting = None, list[Batch]()
        _check(self)

    def split_batches(self, batches: list[Batch]) -> tuple[list[Batch], list[Batch]]:
        """Return a step's main and auxiliary batches. Override it for other layouts or fractions.

        A step of under five rows, such as the last of an epoch, has no auxiliary ones.
        """
        sizes = [_rows(batch) for batch in batches]
        left, main, auxiliary = sum(sizes) - sum(sizes) // _SHARE, [], []
        for batch, size in zip(batches, sizes, strict=True):
            if left > 0:
                main.append(_cut(batch, slice(left)))
            if left < size:
                auxiliary.append(_cut(batch, slice(max(left, 0), None)))
            left -= size
        return main, auxiliary

    def training_step(
        self: Any, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None
    ) -> Tensor:
        """Collect a step's batches, and on the last one run its three passes over them."""
        self._waiting.append(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._waiting = self._waiting, []
        if self.align_sam is None or self.align_sam.model is not model:
            groups = [dict(group) for group in self.optimizer.param_groups]
            stand_in = _LeaveGradients(groups, self.optimizer.defaults)
            self.align_sam = AlignSAM(stand_in, model=model, **self._sam_options)
        parts = filter(None, self.split_batches(batches))
        return self.align_sam.step(*[self._closure(model, part) for part in parts])

    def _closure(self: Any, model: nn.Module, batches: list[Batch]) -> Callable[[], Tensor]:
        stock: Any = super()
        # Each part's loss is a mean over its own tokens.
        _, items = stock.get_batch_samples(iter(batches), len(batches), self.args.device)

        def closure() -> Tensor:
            self.current_gradient_accumulation_steps, losses = len(batches), []
            for batch in batches:
                last = batch is batches[-1]
                with contextlib.nullcontext() if last else self.accelerator.no_sync(model):
                    losses.append(stock.training_step(model, dict(batch), items))
            return torch.stack(losses).sum()

        return closure


def _check(trainer: Any) -> None:
    if isinstance(trainer.optimizer, AlignSAM):
        raise InputError("Give AlignSAMMixin the plain optimizer, and rho= among its own options.")
    hooked = any(sink_of(parameter) is not None for parameter in trainer.model.parameters())
    if hooked or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise InputError(
            "AlignSAMMixin needs whole gradients in .grad, which DeepSpeed, FSDP and optimizers "
            "that hook the model do not leave. Use DDP, and an ordinary optimizer."
        )
    rows = trainer.args.train_batch_size * trainer.args.gradient_accumulation_steps
    if rows < _SHARE and type(trainer).split_batches is AlignSAMMixin.split_batches:
        raise InputError(
            f"AlignSAMMixin takes a fifth of a step's rows as its auxiliary batch, and a step has "
            f"{rows}. Raise per_device_train_batch_size or gradient_accumulation_steps."
        )


def _is_column(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)


def _rows(batch: Batch) -> int:
    sizes = {len(value) for value in batch.values() if _is_column(value)}
    if len(sizes) != 1:
        raise InputError(
            f"Cannot split a batch whose parts have {sorted(sizes) or 'no'} rows, such as a packed "
            "one: override split_batches(batches), and return the main and the auxiliary ones."
        )
    return sizes.pop()


def _cut(batch: Batch, rows: slice) -> Batch:
    return {name: value[rows] if _is_column(value) else value for name, value in batch.items()}
