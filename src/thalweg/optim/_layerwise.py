"""A sign step on every parameter, taken inside backward."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thalweg._torch._protocols import DeferredGradient
from thalweg.optim._blocks import split_blocks
from thalweg.optim._roll_call import RollCall
from thalweg.optim._sign import SignOptimizer, take_over
from thalweg.optim._update import Gradient

_SECOND_BACKWARD = (
    "LayerwiseSignSGD moves weights inside backward, so it cannot accumulate gradients: call "
    "step() after each backward(), or use ABSignSGD. Reentrant checkpointing of a shared weight "
    "counts as a second backward; pass use_reentrant=False."
)


class LayerwiseSignSGD(SignOptimizer):
    """Sign descent on all parameters, each moved as soon as its gradient is complete.

    ``w <- (1 - lr * weight_decay) * w - lr * sign(g)``

    A gradient is freed once it is used, so they never exist together. This is thalweg's variant
    of :class:`ABSignSGD`, applied as LOMO applies SGD (Lv et al., 2023, arXiv:2306.09782), and is
    not in that method's paper. Rounding and voting are as there. A shared weight moves once, after
    its last use. :meth:`step` applies the deferred vocabulary gradient and ends the step.

    It cannot accumulate: a second ``backward()`` before ``step()`` raises. A tensor whose gradient
    is not finite on any rank is left alone and counted; under ``thalweg.lm.causal_lm_loss`` a loss
    that is not finite leaves every tensor alone. Save only between steps.

    Args:
        model: Any module, not wrapped in DDP. What is frozen now stays frozen.
        lr: How far each weight moves in a step.
        embeddings: Whether to train what lies outside the largest ``nn.ModuleList``: the
            embeddings, the final norm and the head.
        weight_decay: Decoupled decay.
        process_group: The voters. None means the default group where one is initialised.
        seed: Seeds the rounding. Give every rank the same.
        lr_scales: A factor on the rate for each parameter that it names.

    Raises:
        ValueError: If an option is out of range, or nothing is trainable.
        TypeError: If ``model`` is not a module, or is wrapped in DDP.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> optimizer = LayerwiseSignSGD(model, lr=0.5)
        >>> model(torch.tensor([3.0, -0.1])).sum().backward()
        >>> optimizer.step()
        >>> model.weight.tolist()
        [[-0.5, 0.5]]
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-4,
        *,
        embeddings: bool = True,
        weight_decay: float = 0.0,
        process_group: dist.ProcessGroup | None = None,
        seed: int = 0,
        lr_scales: Mapping[str, float] | None = None,
    ) -> None:
        take_over(model)
        super().__init__(
            model,
            [name for block in split_blocks(model, embeddings=embeddings) for name in block],
            lr=lr,
            weight_decay=weight_decay,
            lr_scales=lr_scales,
            process_group=process_group,
            seed=seed,
        )
        self._skipped: Tensor | int = 0
        self._backward: int | None = None
        self._reset()

    @property
    def skipped_tensors(self) -> int:
        """How many times a tensor was left alone because its gradient was not finite."""
        return int(self._skipped)

    def defer(self, parameter: Tensor, gradient: DeferredGradient) -> None:
        """Keep a gradient that ``thalweg.lm`` did not form, until :meth:`step`."""
        backward = torch._C._current_graph_task_id()
        if self._backward not in (None, backward):
            raise RuntimeError(_SECOND_BACKWARD)
        self._backward = backward
        super().defer(parameter, gradient)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients that backward left, and end the step."""
        loss = self._begin_step(closure)
        for index, parameter in enumerate(self._parameters):
            if index in self._deferred or parameter.grad is not None:
                self._offer(index)
        while self._roll is not None and not self._roll.over:
            self._settle(self._roll.call())
        self._steps += 1
        self._reset()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the state, or raise ``RuntimeError`` between ``backward()`` and ``step()``."""
        if self._offered or self._deferred:
            raise RuntimeError("Some weights have moved and some have not: call step() first.")
        return super().state_dict()

    def _reset(self) -> None:
        self._offered: set[int] = set()
        self._waiting: dict[int, Gradient] = {}
        self._backward = None
        self._roll = RollCall(self._group, self._parameters[0].device) if self._ranks > 1 else None

    def _gradient_ready(self, index: int) -> None:
        if index not in self._deferred:
            self._offer(index)

    def _offer(self, index: int) -> None:
        """Move a parameter whose gradient is complete, once all ranks are ready for it."""
        gradient = self._take_gradient(index)
        if index in self._offered:
            raise RuntimeError(_SECOND_BACKWARD)
        self._offered.add(index)
        finite = gradient.is_finite(self._parameters[index].device)
        if self._roll is None and not finite.is_cpu:
            # Reading the flag would stall the device once a tensor.
            self._skipped = self._skipped + (~finite).to(self._parameters[0].device)
            self._move(index, gradient, only_if=finite)
            return
        self._waiting[index] = gradient
        if self._roll is None:
            self._settle([(index, bool(finite))])
        else:
            self._settle(self._roll.call(index, finite=bool(finite)))

    def _settle(self, due: list[tuple[int, bool]]) -> None:
        for index, finite in due:
            gradient = self._waiting.pop(index, Gradient(None, []))
            if finite:
                self._move(index, gradient)
            else:
                self._skipped = self._skipped + 1
                warnings.warn("LayerwiseSignSGD skipped a non-finite gradient.", stacklevel=2)

    def _progress(self) -> dict[str, Any]:
        return {"skipped_tensors": self.skipped_tensors}

    def _restore(self, own: dict[str, Any]) -> None:
        self._skipped = own["skipped_tensors"]
        self._deferred.clear()
        self._reset()
