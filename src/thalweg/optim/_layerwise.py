"""A sign step on every parameter, taken inside backward."""

import torch
import torch.distributed as dist
from torch import Tensor

from thalweg.optim._in_backward import InBackwardOptimizer
from thalweg.optim._update import Gradient


class LayerwiseSignSGD(InBackwardOptimizer):
    """Sign descent on all parameters, each moved as soon as its gradient is complete.

    ``w <- (1 - lr * weight_decay) * w - lr * sign(g)``

    A gradient is freed once it is used, so they never exist together. This is thalweg's variant
    of :class:`ABSignSGD`, applied as LOMO applies SGD (Lv et al., 2023, arXiv:2306.09782), and is
    not in that method's paper. Rounding and voting are as there. A shared weight moves once, after
    its last use. :meth:`step` applies the deferred vocabulary gradient and ends the step.

    A second ``backward()`` before ``step()`` raises; to accumulate, use ``micro_batch_size`` of
    ``thalweg.lm.causal_lm_loss``. A tensor whose gradient is not finite on any rank is left alone
    and counted; under that function a loss that is not finite leaves every tensor alone. Save only
    between steps.

    Args:
        model: Any module, not wrapped in DDP. What is frozen now stays frozen.
        lr: How far each weight moves in a step.
        embeddings: Whether to train what lies outside the largest ``nn.ModuleList``: the
            embeddings, the final norm and the head.
        weight_decay: Decoupled decay.
        process_group: The ranks. None means the default group where one is initialised.
        seed: Seeds the rounding. Give every rank the same.
        lr_scales: A factor on the rate for each parameter that it names.
        reduce: ``"vote"`` takes the majority of the ranks' signs, and sends a bit or two a weight.
            ``"mean"`` takes the sign of their mean gradient, as one process with all the rows does.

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
