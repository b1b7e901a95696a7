"""Align-SAM in Lightning, whose automatic optimization has one batch and one closure a step."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from thalweg.errors import InputError
from thalweg.integrations.lightning._private import counted_step
from thalweg.optim import AlignSAM


class AlignSAMMixin:
    """Trains a ``LightningModule`` with :class:`thalweg.optim.AlignSAM`, by manual optimization.

    List it before the module's class among the bases. Define :meth:`training_loss`, or inherit a
    ``training_step`` that returns the loss, and return one ``AlignSAM`` from
    ``configure_optimizers``. The optimizer receives the trainer's DDP wrapper and loss scaler, and
    the schedulers step as they are configured. For gradient clipping, use the optimizer's
    ``max_grad_norm``.

    The last fifth of each batch is the auxiliary batch, which only steers the perturbation and is
    not trained on. So shuffle the data, and make batches a quarter larger than you would otherwise.

    Attributes:
        first_pass: Whether :meth:`training_loss` is in the first of a step's three calls.
            ``self.log`` records only in that call. Update metric objects only then.

    Example:
        >>> import torch
        >>> class Regressor(AlignSAMMixin, LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = torch.nn.Linear(4, 1)
        ...     def training_loss(self, batch, batch_idx):
        ...         return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        ...     def configure_optimizers(self):
        ...         return AlignSAM(torch.optim.SGD(self.parameters(), 0.1), rho=0.1)
        >>> [len(part) for part in Regressor().split_batch(torch.zeros(160, 4))]
        [128, 32]
    """

    automatic_optimization = False
    first_pass = True
    trainer: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.training_step is not AlignSAMMixin.training_step:
            raise TypeError(
                f"{cls.__name__} hides the training_step of AlignSAMMixin, so nothing would be "
                "trained. List the mixin first, and rename your method to training_loss."
            )

    def training_loss(self, batch: Any, batch_idx: int) -> Any:
        """Return the mean loss of a part of a batch, or a dict with it under ``"loss"``."""
        inherited = super().training_step  # type: ignore[misc]
        if inherited.__func__ is LightningModule.training_step:
            raise InputError("AlignSAMMixin needs a method training_loss(self, batch, batch_idx).")
        takes_index = inherited.__func__.__code__.co_argcount != 2
        return inherited(batch, batch_idx) if takes_index else inherited(batch)

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """Return the main and the auxiliary batch. Override it for other layouts or fractions.

        With fewer than ten rows the auxiliary batch is None, since BatchNorm needs two rows.
        """
        sizes = {len(column) for column in _columns(batch)}
        if len(sizes) != 1:
            raise InputError(
                f"Cannot split a batch whose parts have {sorted(sizes) or 'no'} rows: override "
                "split_batch(batch), and return the main and the auxiliary batch."
            )
        if (aux := sizes.pop() // 5) < 2:
            return batch, None
        return _cut(batch, slice(None, -aux)), _cut(batch, slice(-aux, None))

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        """Take one step, and return what :meth:`training_loss` gave the first time."""
        module: Any = self
        counted, (main, aux) = module.optimizers(), self.split_batch(batch)
        optimizer, plugin = getattr(counted, "optimizer", None), self.trainer.precision_plugin
        if not isinstance(optimizer, AlignSAM) or self.automatic_optimization:
            raise InputError(
                "AlignSAMMixin needs manual optimization, and one AlignSAM from "
                "configure_optimizers."
            )
        optimizer.model = self.trainer.strategy.model
        optimizer.scaler = getattr(plugin, "scaler", None)
        closures = [self._closure(part, batch_idx) for part in (main, aux) if part is not None]
        # Lightning's own step would run the scaler without our closures.
        try:
            with counted_step(self, optimizer):
                output = optimizer.step(*closures)
        finally:
            self.first_pass = True
        self.step_schedulers(batch_idx)
        return output

    def step_schedulers(self, batch_idx: int) -> None:
        """Step each scheduler by its ``interval`` and ``frequency``. Override it to take over."""
        trainer = self.trainer
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ReduceLROnPlateau):
                raise InputError(
                    "Under manual optimization Lightning drops the monitor of ReduceLROnPlateau: "
                    "override step_schedulers, and step it once its metric is known."
                )
            if config.interval == "step":
                due = (batch_idx + 1) % config.frequency == 0
            else:
                last = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
                due = last and (trainer.current_epoch + 1) % config.frequency == 0
            if due:
                self.lr_scheduler_step(config.scheduler, None)  # type: ignore[attr-defined]

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Log as Lightning does, except from a step's second and third pass."""
        if self.first_pass:
            super().log(*args, **kwargs)  # type: ignore[misc]

    def _closure(self, part: Any, batch_idx: int) -> Callable[[], Any]:
        def closure() -> Any:
            output = self.training_loss(part, batch_idx)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if not isinstance(loss, Tensor):
                raise InputError(f"training_loss must return the loss, got {type(loss).__name__}.")
            self.manual_backward(loss)  # type: ignore[attr-defined]
            self.first_pass = False
            detached = loss.detach()
            return {**output, "loss": detached} if isinstance(output, Mapping) else detached

        return closure


def _is_column(batch: Any) -> bool:
    """Return whether this has a row for each sample: a tensor, or text as a loader collates it."""
    if isinstance(batch, list | tuple):
        return bool(batch) and all(isinstance(entry, str | bytes) for entry in batch)
    return len(getattr(batch, "shape", ())) > 0


def _columns(batch: Any) -> Iterator[Any]:
    if _is_column(batch):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _columns(part)
    elif not isinstance(batch, Tensor | str | int | float | None):
        raise InputError(
            f"Cannot split a batch that holds a {type(batch).__name__}: override "
            "split_batch(batch), and return the main and the auxiliary batch."
        )


def _cut(batch: Any, rows: slice) -> Any:
    kind: Any = type(batch)
    if _is_column(batch):
        return batch[rows]
    if isinstance(batch, Mapping):
        return kind({name: _cut(part, rows) for name, part in batch.items()})
    if isinstance(batch, list | tuple):
        return getattr(kind, "_make", kind)(_cut(part, rows) for part in batch)
    return batch
