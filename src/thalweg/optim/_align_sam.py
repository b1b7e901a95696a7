"""Align-SAM and SAM around any optimizer (Nguyen et al., ICLR 2026; Foret et al., ICLR 2021)."""

import contextlib
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from thalweg._checks import check_number
from thalweg._torch import foreach_mul_, is_flattened, version_of
from thalweg.errors import InputError
from thalweg.optim._ascent import Gradients, ascend, take_gradients
from thalweg.optim._hooked import HookedOptimizer
from thalweg.optim._norms import total_norm
from thalweg.optim._passes import (
    RandomState,
    RunningStatistics,
    fill_for_ddp,
    propagate_overflow,
    unsynchronised,
)
from thalweg.optim._state import check_stamp, stamp

STATE_VERSION = 1
Closure = Callable[[], Any]
_SAVED = ("rho", "ratio", "adaptive", "max_grad_norm", "skipped_steps")


def _shared(name: str) -> Any:
    """Return a property that forwards to the wrapped optimizer, as loading replaces its values."""
    return property(
        lambda self: getattr(self.base_optimizer, name),
        lambda self, value: setattr(self.base_optimizer, name, value),
    )


class AlignSAM(Optimizer):
    """Sharpness-aware minimization: updates ``w`` with the gradient at a perturbed ``w + e``.

    The perturbation is ``e = rho * (ratio * g / |g| - a / |a|)``. ``g`` is the gradient of the main
    batch, and ``a`` is the gradient of a smaller, auxiliary batch from the same training set. Each
    norm is taken over all trained parameters. Without an auxiliary batch, this is SAM with the
    radius ``ratio * rho``. A term whose norm is zero or not finite is dropped. If the gradient at
    ``w + e`` is not finite, the step is skipped.

    Args:
        optimizer: The optimizer that applies the updates. The wrapper shares its ``param_groups``
            and ``state``, so a scheduler works on either. A group may set its own ``"rho"``. That
            key is ``"sam_rho"`` if the optimizer already has a ``rho``, as Adadelta does.
        rho: The radius of the perturbation. If it is too large, training collapses.
        ratio: The weight of the main batch. With 1 and no other batch, this is textbook SAM.
        adaptive: Use ASAM's perturbation, ``w**2 * g / |(|w| + 0.01) * g|``, for tensors of two or
            more dimensions. It needs a radius about ten times as large.
        model: If given, BatchNorm's running statistics are updated only once per step. If it is or
            contains a ``DistributedDataParallel``, each rank computes its own ``e``, and only the
            last pass all-reduces gradients.
        scaler: A ``GradScaler``. Closures must then call ``scaler.scale(loss).backward()``, and
            :meth:`step` unscales, steps and updates the scaler. An overflow in any pass skips the
            step and lowers the scale.
        max_grad_norm: Clip the gradient at ``w + e`` to this norm.

    Attributes:
        base_optimizer: The wrapped optimizer.
        skipped_steps: How many steps were skipped.

    Raises:
        ValueError: If an option is out of range, or the optimizer cannot be wrapped.

    Example:
        >>> weight = nn.Parameter(torch.tensor(1.0))
        >>> optimizer = AlignSAM(torch.optim.SGD([weight], lr=0.25), rho=0.5, ratio=1)
        >>> def closure():
        ...     (loss := weight**2).backward()
        ...     return loss
        >>> optimizer.step(closure).item(), weight.item()  # the gradient at 1.5 is 3
        (1.0, 0.25)
    """

    param_groups, state, defaults = map(_shared, ("param_groups", "state", "defaults"))

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        rho: float = 0.05,
        ratio: float = 2.0,
        adaptive: bool = False,
        model: nn.Module | None = None,
        scaler: torch.amp.GradScaler | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        _check_parts(optimizer, model)
        check_number("rho", rho)
        check_number("ratio", ratio)
        if max_grad_norm is not None:
            check_number("max_grad_norm", max_grad_norm, positive=True)
        self.base_optimizer, self.model, self.scaler = optimizer, model, scaler
        self.rho, self.ratio, self.adaptive = float(rho), float(ratio), bool(adaptive)
        self.max_grad_norm = None if max_grad_norm is None else float(max_grad_norm)
        self.skipped_steps = 0
        self._alignment: Tensor | None = None
        self._left: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}
        # Optimizer.__init__ is not called, since it would create separate groups and state.
        self.__setstate__({})
        self._radii()

    @property
    def alignment(self) -> float | None:
        """The last cosine of ``g`` and ``a``; 0 if a term was dropped, None without ``a``."""
        return None if self._alignment is None else float(self._alignment)

    def step(self, closure: Closure | None = None, aux_closure: Closure | None = None) -> Any:
        """Call ``closure``, ``aux_closure`` and ``closure`` again, and take one step.

        Gradients are cleared before each call, so do any gradient accumulation inside the closures.
        Both calls of ``closure`` get the same random numbers, and must use the same data. If a
        closure raises, the weights and the running statistics are restored.

        Args:
            closure: Runs forward and backward on the main batch, and returns the loss.
            aux_closure: The same for the auxiliary batch, which is about a quarter as large.

        Returns:
            What ``closure`` returned the first time.
        """
        if closure is None:
            raise InputError(
                "AlignSAM.step needs a closure that runs forward and backward. For a GradScaler, "
                "pass scaler= and do not call scaler.step; in Lightning, use AlignSAMMixin."
            )
        radii, before = self._radii(), RunningStatistics(self.model)
        self._clear_gradients()
        try:
            with torch.enable_grad():
                loss = self._passes(radii, closure, aux_closure)
        except BaseException:
            before.restore()
            self.zero_grad()
            raise
        if not self._descend(list(radii)):
            # The batch may have put NaN into the running statistics.
            before.restore()
        grads = {p: p.grad for p in radii if p.grad is not None}
        self._left = {p: (weakref.ref(grad), version_of(grad)) for p, grad in grads.items()}
        return loss

    def _radii(self) -> dict[Tensor, float]:
        """Return each trained parameter's radius."""
        key, radii = "sam_rho" if "rho" in self.defaults else "rho", dict[Tensor, float]()
        for group in self.param_groups:
            check_number(key, rho := group.get(key, self.rho))
            radii |= {p: float(rho) for p in group["params"] if p.requires_grad}
        return radii

    def _clear_gradients(self) -> None:
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if (grad := parameter.grad) is None:
                continue
            left, version = self._left.get(parameter, (lambda: None, 0))
            if (version != version_of(grad) or left() is not grad) and total_norm([grad]) != 0:
                warnings.warn(
                    "AlignSAM.step drops the gradients of any backward pass outside its closures. "
                    "To accumulate, loop over the micro-batches inside them.",
                    stacklevel=4,
                )
                break
        self.zero_grad()

    def _passes(self, radii: dict[Tensor, float], closure: Closure, aux: Closure | None) -> Any:
        """Leave the gradient at ``w + e`` in ``.grad``, and the rest as the first pass left it."""
        first, others = RandomState(radii), None
        with contextlib.ExitStack() as undo:
            with unsynchronised(self.model):
                loss = closure()
                main: Gradients = take_gradients(radii)
                undo.callback(RunningStatistics(self.model).restore)
                if aux is not None:
                    aux()
                    others = take_gradients(radii)
            only_aux = [p for p in others or () if p not in main]
            dense = [p for p, grad in main.items() if not grad.is_sparse]
            # Autocast caches its casts of the weights until its outermost block ends.
            undo.callback(torch.clear_autocast_cache)
            self._alignment, norm = ascend(
                main, others, radii, undo, ratio=self.ratio, adaptive=self.adaptive
            )
            torch.clear_autocast_cache()
            fill_for_ddp(self.model, only_aux)
            if self._active_scaler() is not None:
                propagate_overflow(dense, norm)
            undo.callback(RandomState(radii).restore)
            first.restore()
            closure()
        return loss

    def _active_scaler(self) -> torch.amp.GradScaler | None:
        return self.scaler if self.scaler is not None and self.scaler.is_enabled() else None

    @torch.no_grad()
    def _descend(self, parameters: list[Tensor]) -> bool:
        """Unscale, clip and step. Return False if the gradient was not finite."""
        scaler = self._active_scaler()
        if all(p.grad is None for p in parameters):
            warnings.warn("AlignSAM's closure left no gradient: call backward in it.", stacklevel=5)
            return True
        if scaler is not None:
            scaler.unscale_(self.base_optimizer)
        grads = [p.grad for p in parameters if p.grad is not None]
        norm = total_norm(grads)
        # This is the step's only host-device synchronisation.
        if finite := bool(norm.isfinite()):
            if self.max_grad_norm is not None and float(norm) > self.max_grad_norm:
                foreach_mul_(grads, self.max_grad_norm / (float(norm) + 1e-6))
            if scaler is None:
                self.base_optimizer.step()
            else:
                scaler.step(self.base_optimizer)
        else:
            self.skipped_steps += 1
            if scaler is None:
                warnings.warn("AlignSAM skipped a step: its gradient is not finite.", stacklevel=5)
        if scaler is not None:
            scaler.update()
        return finite

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. :meth:`step` does so by itself."""
        self.base_optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the wrapped optimizer."""
        self.base_optimizer.add_param_group(param_group)

    def _stamp(self) -> dict[str, Any]:
        return stamp(self, f"AlignSAM around {type(self.base_optimizer).__name__}", STATE_VERSION)

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state and the options. Save the scaler separately."""
        state = self.base_optimizer.state_dict()
        own = {name: getattr(self, name) for name in _SAVED} | {"wrapped": state.get("thalweg")}
        return state | {"thalweg": self._stamp() | own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a :meth:`state_dict`. Raises ``ValueError`` if another optimizer saved it."""
        hint = " To go on from the wrapped optimizer's own state, load it into base_optimizer."
        check_stamp(state_dict, self._stamp(), hint)
        own = (state := dict(state_dict)).pop("thalweg")
        wrapped = {} if own["wrapped"] is None else {"thalweg": own["wrapped"]}
        self.base_optimizer.load_state_dict(state | wrapped)
        vars(self).update({name: own[name] for name in _SAVED})

    def __getstate__(self) -> dict[str, Any]:
        kept = (*_SAVED, "base_optimizer", "model", "scaler", "_alignment")
        return {name: getattr(self, name) for name in kept} | {"_left": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # The wrapped optimizer does the saving and loading, so it runs the hooks on them.
        theirs = vars(self.base_optimizer).items()
        vars(self).update({k: v for k, v in theirs if "state_dict" in k and k.endswith("_hooks")})


def _check_parts(optimizer: object, model: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "AlignSAM wraps a built optimizer, such as torch.optim.SGD(model.parameters(), 0.1); "
            f"got {type(optimizer).__name__}."
        )
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}.")
    if isinstance(optimizer, AlignSAM | HookedOptimizer | torch.optim.LBFGS):
        raise InputError(
            f"AlignSAM cannot wrap {type(optimizer).__name__}, which does not simply step from "
            "the parameters' .grad."
        )
    if any(is_flattened(p) for g in optimizer.param_groups for p in g["params"]):
        raise InputError(
            "AlignSAM needs the norm of the whole gradient, but under FullyShardedDataParallel it "
            "sees only a shard: use torch.distributed.fsdp.fully_shard."
        )
