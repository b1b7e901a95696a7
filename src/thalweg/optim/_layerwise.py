"""SignSGD on every parameter, applied during the backward pass."""

import torch
import torch.distributed as dist
from torch import Tensor

from thalweg.optim._in_backward import InBackwardOptimizer
from thalweg.optim._update import Gradient


class LayerwiseSignSGD(InBackwardOptimizer):
    """Sign descent that updates each parameter as soon as its gradient is complete.

    ``w <- (1 - lr * weight_decay) * w - lr * sign(g)``

    Each gradient is freed once it is used, so the gradients are never all in memory. This is
    thalweg's variant of :class:`ABSignSGD`, fused into the backward pass as LOMO fuses SGD (Lv et
    al., 2023, arXiv:2306.09782), and is not in the ABSignSGD paper. Stochastic rounding and the
    majority vote work as in :class:`ABSignSGD`. A shared weight is updated once, after its last
    use. :meth:`step` applies the deferred gradient of the vocabulary matrix and ends the step.

    A second ``backward()`` before ``step()`` raises an error. For gradient accumulation, use the
    ``micro_batch_size`` of ``thalweg.lm.causal_lm_loss``. A tensor whose gradient is not finite on
    any rank is skipped and counted. With that loss function, a loss that is not finite skips every
    tensor. Save checkpoints only between steps.

    Args:
        model: Any module that is not wrapped in DDP. Parameters that are frozen now stay frozen.
        lr: The learning rate, which is how far each weight moves in a step.
        embeddings: Whether to train the parameters outside the largest ``nn.ModuleList``: the
            embeddings, the final norm and the output head.
        weight_decay: Decoupled weight decay, as in AdamW.
        process_group: The process group. None means the default group, if one is initialised.
        seed: The seed of stochastic rounding. Use the same on all ranks.
        lr_scales: A learning rate multiplier for each parameter that it names.
        reduce: ``"vote"`` takes a majority vote of the ranks' signs, which sends one or two bits
            per weight. ``"mean"`` takes the sign of the mean gradient, which matches a single
            process that sees the whole batch.

    Raises:
        ValueError: If an option is out of range, or nothing is trainable.
        TypeError: If ``model`` is not a module, or is wrapped in DDP.

    Example:
        >>> from torch import nn
        >>> model = nn.Linear(2, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> optimizer = LayerwiseSignSGD(model, lr=0.5)
        >>> model(torch.tensor([3.0, -0.1])).sum().backward()
        >>> optimizer.step()
        >>> model.weight.tolist()
        [[-0.5, 0.5]]
    """

    def _move(self, index: int, gradient: Gradient) -> None:
        self._sign_step(index, gradient)

    def _move_together(self, gradients: dict[int, Gradient]) -> list[Tensor | int]:
        devices = [self._parameters[index].device for index in gradients]
        finite = [
            g.is_finite(d).to(devices[0]) for g, d in zip(gradients.values(), devices, strict=True)
        ]
        broken = self._shards[next(iter(gradients))].sum_((~torch.stack(finite)).int())
        if self._ranks > 1:
            dist.all_reduce(broken, group=self._group)
        self._reduce_together(gradients)
        for index, sound, device in zip(gradients, broken == 0, devices, strict=True):
            self._sign_step(index, gradients[index], sound.to(device))
        return [broken > 0]
