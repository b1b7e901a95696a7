"""The lean loss in ``Trainer``."""

from typing import Any

import torch
from torch import Tensor, nn

from thalweg._torch._voting import bare_if_voting
from thalweg.errors import InputError
from thalweg.lm import causal_lm_loss

_USED = {"input_ids", "labels", "attention_mask", "position_ids"}


class LeanLossMixin:
    """Makes a ``Trainer`` compute its loss through :func:`thalweg.lm.causal_lm_loss`.

    List it before ``Trainer``, and pass the optimizer as ``optimizers=(optimizer, None)``. It
    works with any optimizer, with accumulation, checkpointing and resuming. Under ``torchrun`` a
    sign optimizer votes, and the trainer's DDP wrapper is bypassed.

    Evaluation is lean too when it needs only the loss; with ``compute_metrics`` it gets the
    stock pass and its logits. Label smoothing, ``compute_loss_func`` and inputs other than tokens
    need the logits or the stock pass, and raise ``ValueError`` in training.

    Example:
        >>> from transformers import Trainer
        >>> class LeanTrainer(LeanLossMixin, Trainer):
        ...     pass
    """

    def compute_loss(
        self: Any,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """Return the loss, scaled as ``Trainer`` scales its own."""
        if return_outputs:
            stock: Any = super()
            return stock.compute_loss(model, inputs, True, num_items_in_batch)
        _check(self, inputs)
        # Otherwise the trainer divides by the accumulation steps, and expects a mean.
        total = num_items_in_batch if self.model_accepts_loss_kwargs else None
        batch = {name: value for name, value in inputs.items() if name in _USED}
        loss = causal_lm_loss(bare_if_voting(model), **batch, num_items=total)
        if total is not None and self.args.average_tokens_across_devices:
            return loss * self.accelerator.num_processes
        return loss

    def prediction_step(
        self: Any,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> Any:
        """Evaluate one batch, without logits where only the loss is wanted."""
        if not prediction_loss_only or "labels" not in inputs:
            stock: Any = super()
            return stock.prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, self._prepare_inputs(inputs)), None, None


def _check(trainer: Any, inputs: dict[str, Any]) -> None:
    if trainer.label_smoother is not None or trainer.compute_loss_func is not None:
        raise InputError(
            "LeanLossMixin forms no logits, so it cannot use label_smoothing_factor or "
            "compute_loss_func. Drop them, or use the stock Trainer."
        )
    if "labels" not in inputs:
        raise InputError("LeanLossMixin needs labels in each batch: use a collator that adds them.")
    if other := sorted(name for name in inputs.keys() - _USED if inputs[name] is not None):
        raise InputError(
            f"LeanLossMixin passes only {', '.join(sorted(_USED))} to the model, but the batch "
            f"also has {', '.join(other)}. Remove them, or use the stock Trainer."
        )
