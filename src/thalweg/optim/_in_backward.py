"""Updating each parameter during the backward pass, as soon as its gradient is complete.

On a CPU, parameters are updated one at a time. On an accelerator, and under sharding, a layer's
parameters are updated together: their small operations share kernel launches, their gradients share
one collective, and the check for finite values needs no host-device synchronisation.
"""

import abc
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thalweg._torch import DeferredGradient, backward_id
from thalweg.optim._blocks import split_blocks
from thalweg.optim._hooked import HookedOptimizer, take_over
from thalweg.optim._ready_order import ReadyOrder, cpu_group
from thalweg.optim._update import Gradient

_SECOND_BACKWARD = (
    "{} updates weights during the backward pass, so it cannot accumulate gradients: call step() "
    "after each backward(), and split the batch with causal_lm_loss(micro_batch_size=) or use "
    "ABSignSGD. Reentrant checkpointing of a shared weight counts as a second backward; pass "
    "use_reentrant=False."
)
_NO_SCALER = (
    "{} updates weights during the backward pass, where a GradScaler cannot see their gradients. "
    "Train without one: use bf16 in place of fp16, or multiply a float16 loss by a constant such "
    "as 128, which does not change the update."
)
_TABLES = (nn.Embedding, nn.EmbeddingBag)
# A majority vote needs several bytes of scratch memory per element.
_VOTED_AT_ONCE = 2**26


class InBackwardOptimizer(HookedOptimizer, abc.ABC):
    """Decides when each parameter is updated. The subclass defines the update."""

    # With this, a GradScaler calls step(), which raises a clear error, not an AssertionError.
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
        head = getattr(model, "get_output_embeddings", lambda: None)()
        owners = (m for m in model.modules() if m is head or isinstance(m, _TABLES))
        weights = {id(getattr(module, "weight", None)) for module in owners}
        self._tables = {
            i for i, p in enumerate(self._parameters) if id(p) in weights and p.ndim == 2
        }
        places = {name: index for index, name in enumerate(self._names)}
        layers = [[places[n] for n in block] for block in split_blocks(model, embeddings=False)]
        self._layers = {index: layer for layer in layers for index in layer}
        self._cpu_group = cpu_group(process_group) if self._ranks > 1 else None
        self._skipped = 0
        # These hold, per device, this step's skip flags and a count that the CPU has not read yet.
        self._flags: dict[torch.device, list[Tensor]] = {}
        self._unread: dict[torch.device, Tensor] = {}
        self._backward: int | None = None
        self._held: list[int] = []
        self._reset()

    @property
    def skipped_tensors(self) -> int:
        """How many times a tensor's update was skipped because its gradient was not finite.

        On an accelerator, reading this after a step synchronises with the device, and it is what
        issues the warning.
        """
        self._count_flags()
        while self._unread:
            self._skip(int(self._unread.popitem()[1]))
        return self._skipped

    def _count_flags(self) -> None:
        while self._flags:
            device, flags = self._flags.popitem()
            self._unread[device] = torch.cat(flags).sum() + self._unread.get(device, 0)

    def _read(self, loss: Tensor) -> float:
        """Return a loss as a float, and fetch :attr:`skipped_tensors` in the same device sync."""
        if (unread := self._unread.pop(loss.device, None)) is None:
            return float(loss)
        value, skipped = torch.stack([loss.detach().float(), unread.float()]).tolist()
        self._skip(int(skipped))
        return value

    def defer(self, parameter: Tensor, gradient: DeferredGradient) -> None:
        """Store a gradient that ``thalweg.lm`` did not materialise, until :meth:`step`."""
        backward = backward_id()
        if self._backward not in (None, backward):
            raise RuntimeError(_SECOND_BACKWARD.format(type(self).__name__))
        self._backward = backward
        super().defer(parameter, gradient)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients that the backward pass has not applied, and end the step."""
        if vars(self).pop("found_inf", None) is not None:
            raise RuntimeError(_NO_SCALER.format(type(self).__name__))
        loss = self._begin_step(closure)
        for index, parameter in enumerate(self._parameters):
            if index in self._deferred or parameter.grad is not None:
                self._complete(index)
        self.flush()
        while self._order is not None and not self._order.over:
            self._move_due(self._order.call({}))
        self._count_flags()
        self._steps += 1
        self._reset()
        return loss

    def flush(self) -> None:
        """Apply the complete gradients that are still waiting for the rest of their layer.

        This happens automatically at a layer's last gradient, at the next layer's first, and in
        :meth:`step`. Call it before you offload a layer that may have an unused parameter.
        """
        held, self._held = self._held, []
        if held:
            self._offer(dict.fromkeys(held, True))

    def state_dict(self) -> dict[str, Any]:
        """Return the state, or raise ``RuntimeError`` between ``backward()`` and ``step()``."""
        if self._offered or self._deferred:
            raise RuntimeError("Some weights have moved and some have not: call step() first.")
        return super().state_dict()

    def _reset(self) -> None:
        self._offered: set[int] = set()
        self._held = []
        self._waiting: dict[int, Gradient] = {}
        self._backward = None
        self._order = ReadyOrder(self._cpu_group, len(self._names)) if self._ranks > 1 else None

    def _gradient_ready(self, index: int) -> None:
        if index not in self._deferred:
            self._complete(index)

    def _goes_alone(self, index: int) -> bool:
        return self._parameters[index].is_cpu and not self._sharded

    def _complete(self, index: int) -> None:
        gradient = self._take_gradient(index)
        if index in self._offered:
            raise RuntimeError(_SECOND_BACKWARD.format(type(self).__name__))
        self._offered.add(index)
        self._waiting[index] = gradient
        if self._goes_alone(index):
            self._offer({index: bool(gradient.is_finite(torch.device("cpu")))})
            return
        del gradient
        layer = self._layers.get(index, [index])
        if self._held and self._held[0] not in layer:
            self.flush()
        self._held.append(index)
        if all(i in self._offered or not self._parameters[i].requires_grad for i in layer):
            self.flush()

    def _offer(self, finished: dict[int, bool]) -> None:
        """Update the parameters whose gradients are complete, once all ranks are ready for them."""
        self._move_due(finished if self._order is None else self._order.call(finished))

    @torch.no_grad()
    def _move_due(self, due: dict[int, bool]) -> None:
        together = {}
        for index, finite in due.items():
            gradient = self._waiting.pop(index, Gradient(None, []))
            if not self._goes_alone(index):
                together[index] = gradient
            elif finite:
                self._move(index, gradient)
            else:
                self._skip()
        if together:
            with torch.autocast(self._parameters[next(iter(together))].device.type, enabled=False):
                for flags in self._move_together(dict(sorted(together.items()))):
                    self._skip(flags)

    def _reduce_together(self, gradients: dict[int, Gradient]) -> None:
        """Reduce all but the tables' gradients over the ranks, in one collective per dtype."""

        def kind(index: int) -> tuple[torch.device, torch.dtype]:
            return self._parameters[index].device, self._parameters[index].dtype

        own = [i for i, g in gradients.items() if not g.reduced and i not in self._tables]
        for (_, dtype), group in itertools.groupby(own, kind):
            likes = {index: torch.atleast_1d(self._parameters[index]) for index in group}
            flat = torch.cat(
                [gradients[i].rows(p, 0).to(dtype).flatten() for i, p in likes.items()]
            )
            parts = flat.split([like.numel() for like in likes.values()])
            for (index, like), part in zip(likes.items(), parts, strict=True):
                gradients[index] = Gradient(part.view(like.shape), [], reduced=True)
            if self._votes:
                for part in flat.split(_VOTED_AT_ONCE):
                    part.copy_(self._reduced(part))
            else:
                dist.all_reduce(flat.div_(self._ranks), group=self._group)

    def _skip(self, flags: Tensor | int = 1) -> None:
        if isinstance(flags, Tensor) and not flags.is_cpu:
            self._flags.setdefault(flags.device, []).append(flags.flatten())
        elif count := int(flags.sum() if isinstance(flags, Tensor) else flags):
            self._skipped += count
            warnings.warn(f"{type(self).__name__} skipped a non-finite gradient.", stacklevel=2)

    @abc.abstractmethod
    def _move(self, index: int, gradient: Gradient) -> None:
        """Apply a finite gradient. Every rank calls this for the same parameters in turn."""

    @abc.abstractmethod
    def _move_together(self, gradients: dict[int, Gradient]) -> list[Tensor | int]:
        """Apply a layer's finite gradients, and return flags that mark the skipped ones."""

    def _progress(self) -> dict[str, Any]:
        return {"skipped_tensors": self.skipped_tensors}

    def _restore(self, own: dict[str, Any]) -> None:
        self._skipped, self._flags, self._unread = own["skipped_tensors"], {}, {}
        self._deferred.clear()
        self._reset()
