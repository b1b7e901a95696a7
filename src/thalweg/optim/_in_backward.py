"""Moving each parameter inside backward, as soon as its gradient is complete."""

import abc
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from thalweg._torch._compat import backward_id
from thalweg._torch._protocols import DeferredGradient
from thalweg.optim._blocks import split_blocks
from thalweg.optim._hooked import HookedOptimizer, take_over
from thalweg.optim._ready_order import ReadyOrder
from thalweg.optim._update import Gradient

_SECOND_BACKWARD = (
    "{} moves weights inside backward, so it cannot accumulate gradients: call step() after each "
    "backward(), and split the batch by causal_lm_loss(micro_batch_size=) or use ABSignSGD. "
    "Reentrant checkpointing of a shared weight counts as a second backward; pass "
    "use_reentrant=False."
)
_NO_SCALER = (
    "{} moves weights inside backward, where a GradScaler cannot see their gradients. Train "
    "without one: use bf16 in place of fp16, or multiply a float16 loss by a constant such as 128, "
    "which the step ignores."
)


class InBackwardOptimizer(HookedOptimizer, abc.ABC):
    """Decides when a parameter moves, and leaves how to the subclass."""

    # So that a GradScaler calls step(), which explains itself, and does not fail an assertion.
    _step_supports_amp_scaling = True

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
        reduce: str = "vote",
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
            reduce=reduce,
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
        backward = backward_id()
        if self._backward not in (None, backward):
            raise RuntimeError(_SECOND_BACKWARD.format(type(self).__name__))
        self._backward = backward
        super().defer(parameter, gradient)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients that backward left, and end the step."""
        if vars(self).pop("found_inf", None) is not None:
            raise RuntimeError(_NO_SCALER.format(type(self).__name__))
        loss = self._begin_step(closure)
        for index, parameter in enumerate(self._parameters):
            if index in self._deferred or parameter.grad is not None:
                self._complete(index)
        while self._order is not None and not self._order.over:
            self._move_due(self._order.call())
        self._steps += 1
        self._reset()
        return loss

    def flush(self) -> None:
        """Apply the gradients that are complete, and wait for the rest of their layer."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state, or raise ``RuntimeError`` between ``backward()`` and ``step()``."""
        if self._offered or self._deferred:
            raise RuntimeError("Some weights have moved and some have not: call step() first.")
        return super().state_dict()

    def _reset(self) -> None:
        self._offered: set[int] = set()
        self._waiting: dict[int, Gradient] = {}
        self._backward = None
        device = self._parameters[0].device
        self._order = ReadyOrder(self._group, device) if self._ranks > 1 else None

    def _gradient_ready(self, index: int) -> None:
        if index not in self._deferred:
            self._complete(index)

    def _complete(self, index: int) -> None:
        gradient = self._take_gradient(index)
        if index in self._offered:
            raise RuntimeError(_SECOND_BACKWARD.format(type(self).__name__))
        self._offered.add(index)
        self._offer(index, gradient, gradient.is_finite(self._parameters[index].device))

    def _offer(self, index: int, gradient: Gradient, finite: Tensor) -> None:
        """Move a parameter whose gradient is complete, once all ranks are ready for it."""
        self._waiting[index] = gradient
        if self._order is None:
            self._move_due([(index, bool(finite))])
        else:
            self._move_due(self._order.call(index, finite=bool(finite)))

    def _move_due(self, due: list[tuple[int, bool]]) -> None:
        for index, finite in due:
            gradient = self._waiting.pop(index, Gradient(None, []))
            if finite:
                self._move(index, gradient)
            else:
                self._skip()

    def _skip(self) -> None:
        self._skipped = self._skipped + 1
        warnings.warn(f"{type(self).__name__} skipped a non-finite gradient.", stacklevel=2)

    @abc.abstractmethod
    def _move(self, index: int, gradient: Gradient) -> None:
        """Apply a finite gradient. Every rank calls this for the same parameters in turn."""

    def _progress(self) -> dict[str, Any]:
        return {"skipped_tensors": self.skipped_tensors}

    def _restore(self, own: dict[str, Any]) -> None:
        self._skipped = own["skipped_tensors"]
        self._deferred.clear()
        self._reset()
