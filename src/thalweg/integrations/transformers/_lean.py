"""The memory-efficient loss of ``thalweg.lm`` in ``Trainer``."""

from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from thalweg._torch import bare_if_voting
from thalweg.errors import InputError
from thalweg.lm import causal_lm_loss
from thalweg.optim import LayerwiseSignSGD, SpectralAdafactor

_IN_BACKWARD = (LayerwiseSignSGD, SpectralAdafactor)
_USED = {"input_ids", "labels", "attention_mask", "position_ids"}
# A packed batch has these keys for attention kernels. position_ids holds the same information.
_BOUNDARIES = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_IGNORED = -100


class LeanLossMixin:
    """Makes a ``Trainer`` compute its loss through :func:`thalweg.lm.causal_lm_loss`.

    List it before ``Trainer`` among the bases, and pass the optimizer as
    ``optimizers=(optimizer, None)``. It works with any optimizer, and with gradient accumulation,
    checkpointing and resuming. Under ``torchrun``, a sign optimizer combines gradients by majority
    vote, and the trainer's DDP wrapper is bypassed.

    It accepts the packed and the padding-free batches of TRL and of ``DataCollatorWithFlattening``.
    No sequence attends to another, whatever the model's attention implementation.

    Evaluation also avoids the logits when it needs only the loss. With ``compute_metrics``, it runs
    the standard forward pass and returns its logits. Label smoothing, ``compute_loss_func`` and
    inputs other than tokens need the logits or the standard pass, and raise ``ValueError`` in
    training.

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
        sequences = _sequences(inputs)
        _check(self, sequences or inputs)
        # Otherwise the trainer divides by the accumulation steps, and expects a mean.
        total = num_items_in_batch if self.model_accepts_loss_kwargs else None
        batch = {name: value for name, value in (sequences or inputs).items() if name in _USED}
        speed: dict[str, Any] = {"pack": sequences is not None, "bf16_products": self.args.bf16}
        # The trainer applies autocast inside the model's forward, where causal_lm_loss cannot see
        # it, and would mistake its rounding for a head that the tiled loss does not reproduce.
        with self.accelerator.autocast():
            loss = causal_lm_loss(bare_if_voting(model), **batch, num_items=total, **speed)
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
            return self.compute_loss(model, send_to_device(inputs, self.args.device)), None, None


def _sequences(inputs: dict[str, Any]) -> dict[str, Any] | None:
    """Return a packed batch with a row for each of its sequences; None for any other batch."""
    positions, labels = inputs.get("position_ids"), inputs.get("labels")
    if positions is None or labels is None or inputs.get("attention_mask") is not None:
        return None
    starts = positions == 0
    counts_up = (starts[..., 1:] | (positions.diff() == 1)).all() and starts[..., 0].all()
    # A label on a sequence's first token would be predicted from the sequence before it.
    if positions.shape != labels.shape or not counts_up:
        return None
    if (labels[:, 1:][starts[:, 1:]] != _IGNORED).any():
        return None
    cuts = starts.flatten().nonzero()[1:, 0].tolist()
    rows = {name: value for name, value in inputs.items() if name not in _BOUNDARIES}
    for name, padding in (("input_ids", 0), ("labels", _IGNORED)):
        parts = list(inputs[name].flatten().tensor_split(cuts))
        rows[name] = pad_sequence(parts, batch_first=True, padding_value=padding)
    return rows | {"position_ids": None}


def _check(trainer: Any, inputs: dict[str, Any]) -> None:
    if getattr(trainer.args, "loss_type", "nll") != "nll":
        raise InputError(
            f"LeanLossMixin computes the usual loss, and not loss_type={trainer.args.loss_type!r}. "
            "Drop that, or use the standard trainer."
        )
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    scaler = trainer.accelerator.scaler
    if scaler is not None and scaler.is_enabled() and isinstance(optimizer, _IN_BACKWARD):
        raise InputError(
            f"{type(optimizer).__name__} updates weights during the backward pass, before the "
            "GradScaler of fp16=True can check or unscale their gradients. Use bf16=True, or "
            "neither."
        )
    if trainer.label_smoother is not None or trainer.compute_loss_func is not None:
        raise InputError(
            "LeanLossMixin forms no logits, so it cannot use label_smoothing_factor or "
            "compute_loss_func. Drop them, or use the standard Trainer."
        )
    if "labels" not in inputs:
        raise InputError("LeanLossMixin needs labels in each batch: use a collator that adds them.")
    if other := sorted(name for name in inputs.keys() - _USED if inputs[name] is not None):
        raise InputError(
            f"LeanLossMixin passes only {', '.join(sorted(_USED))} to the model, but the batch "
            f"also has {', '.join(other)}. Remove them, or use the standard Trainer."
        )
