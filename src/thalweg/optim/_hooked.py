"""The base class of the optimizers that hook a whole model: gradients, step sizes and state."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from thalweg._checks import check_choice, check_integer, check_number
from thalweg._ranks import place_or_alone
from thalweg._torch import (
    NO_DDP,
    DeferredGradient,
    Shard,
    SparseRows,
    active_ddp,
    is_sharded,
    local,
    refuse_voting_under,
    register_sink,
    sharded_modules,
    sink_of,
    sparse_indices,
    sparse_values,
    unregister_sink,
)
from thalweg.distributed import majority_vote
from thalweg.errors import InputError
from thalweg.optim._kernels._chooser import passes_for
from thalweg.optim._residuals import Residual
from thalweg.optim._signs import sign_step
from thalweg.optim._state import load_uncast, own_part, state_dtype
from thalweg.optim._truncation import truncate_backward
from thalweg.optim._update import Gradient, StepSize

STATE_VERSION = 1


def take_over(model: nn.Module) -> None:
    """Check the model, and close an earlier hooked optimizer on it.

    If it stayed open, the earlier optimizer would keep stepping from its hooks, or its inactive
    blocks would be mistaken for parameters that the user froze.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Pass the model itself, not its parameters: need an nn.Module, got "
            f"{type(model).__name__}."
        )
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise TypeError(NO_DDP)
    # After a forward pass, FSDP2 may have left gathered copies in the parameters' places.
    for module in sharded_modules(model):
        module.reshard()
    for parameter in model.parameters():
        if (earlier := sink_of(parameter)) is not None:
            earlier.close()


def _refuse_later_wrapping(sharded: int, model: nn.Module, inputs: object = None) -> None:
    """Raise if the model was wrapped after the optimizer was built, as ``Trainer`` does."""
    refuse_voting_under(active_ddp())
    if len(sharded_modules(model)) != sharded:
        raise RuntimeError(
            "fully_shard replaced the parameters that this optimizer was built on, so it would "
            "update nothing. Build the optimizer after the last call to fully_shard."
        )


def _shards_of(named: Mapping[str, Tensor], *, votes: bool) -> list[Shard]:
    """Return each parameter's shard. Raises if the model is sharded in a way that cannot train."""
    if any(map(is_sharded, named.values())):
        if whole := [name for name, parameter in named.items() if not is_sharded(parameter)]:
            raise InputError(
                f"{whole[0]!r} is not sharded, so nothing would average its gradient. Call "
                "fully_shard on the whole model too, after its layers."
            )
        if votes:
            raise InputError(
                'FSDP2 averages the gradients, so the ranks cannot vote: pass reduce="mean".'
            )
    return [Shard.of(name, parameter) for name, parameter in named.items()]


class HookedOptimizer(torch.optim.Optimizer):
    """The base of the optimizers that take a model. They refer to its parameters by index."""

    def __init__(
        self,
        model: nn.Module,
        names: list[str],
        *,
        lr: float,
        weight_decay: float,
        lr_scales: Mapping[str, float] | None,
        process_group: dist.ProcessGroup | None,
        seed: int,
        reduce: str,
    ) -> None:
        check_choice("reduce", reduce, ("vote", "mean"))
        check_number("lr", lr)
        check_number("weight_decay", weight_decay)
        check_integer("seed", seed, least=0)
        known = dict(model.named_parameters(remove_duplicate=False))
        if not names:
            raise InputError("The model has no trainable parameter for this optimizer.")
        if odd := [name for name in names if not known[name].is_floating_point()]:
            raise InputError(f"Need real floats, but {odd[0]!r} is {known[odd[0]].dtype}.")
        self._names, self._parameters = names, [known[name] for name in names]
        self._scales = _scales_for(self._parameters, known, lr_scales or {})
        defaults = {"lr": float(lr), "weight_decay": float(weight_decay)}
        super().__init__(self._parameters, defaults)
        self._indices = {id(parameter): i for i, parameter in enumerate(self._parameters)}
        self._deferred: dict[int, list[DeferredGradient]] = {}
        self._residuals: dict[Tensor, Residual] = {}
        self._steps, self._seed, self._group = 0, int(seed), process_group
        self._votes = reduce == "vote"
        self._shards = _shards_of({name: known[name] for name in names}, votes=self._votes)
        self._sharded = self._shards[0].group is not None
        # This counts the ranks whose gradients the optimizer combines. FSDP2 combines its own.
        self._ranks = 1 if self._sharded else place_or_alone(process_group)[1]
        for parameter in self._parameters:
            passes_for(parameter)  # This checks the fused kernels now, and not during a step.
        if self._ranks > 1:
            # Weights are never synchronised again, so all ranks must start from the same ones.
            first = dist.get_process_group_ranks(process_group or dist.group.WORLD)[0]
            for parameter in model.parameters():
                dist.broadcast(parameter.detach(), first, group=process_group)
        self._attach(model)

    def _attach(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._refuse = functools.partial(_refuse_later_wrapping, len(sharded_modules(model)))
        handles = [*truncate_backward(model), model.register_forward_pre_hook(self._refuse)]
        # The reference is weak, so that dropping the optimizer frees it and unhooks the model.
        hook = functools.partial(_on_gradient, weakref.ref(self))
        handles += [p.register_post_accumulate_grad_hook(hook) for p in self._parameters]
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._release = weakref.finalize(self, _release, handles, trainable)
        for parameter in trainable:
            parameter.grad = None
            parameter.requires_grad_(id(parameter) in self._indices)
        register_sink(self, self._parameters)

    def close(self) -> None:
        """Remove the hooks and restore ``requires_grad``, as is needed to use another optimizer.

        This also happens when the optimizer is freed, or when another optimizer that hooks the
        model is built on it.
        """
        unregister_sink(self, self._parameters)
        self._deferred.clear()
        self._release()

    def defer(self, parameter: Tensor, gradient: DeferredGradient) -> None:
        """Store a gradient that ``thalweg.lm`` did not materialise, until :meth:`step`."""
        self._deferred.setdefault(self._indices[id(parameter)], []).append(gradient)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, including the deferred ones, which ``model.zero_grad`` misses."""
        self._deferred.clear()
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raise on a second parameter group, since the model fixes the parameters."""
        if self.param_groups:
            raise InputError(
                f"{type(self).__name__} has one group of parameters. For other learning rates, use "
                "lr_scales=."
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in plain types that load with ``weights_only=True``."""
        own = {"version": STATE_VERSION, "names": list(self._names), "scales": list(self._scales)}
        own |= {"steps": self._steps, "seed": self._seed, **self._progress()}
        return {**super().state_dict(), "thalweg": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a :meth:`state_dict`. Raises ``ValueError`` if another optimizer saved it."""
        own = own_part(state_dict, STATE_VERSION)
        ours = self._progress()
        if not {"names", *ours} <= own.keys() or own.get("kind") != ours.get("kind"):
            raise InputError(f"This is not the state of a {type(self).__name__}.")
        if own["names"] != self._names:
            raise InputError(
                "The state is for other parameters: build the optimizer with the same model, "
                "blocks, embeddings and frozen parameters as when the state was saved."
            )
        self._restore(own)
        load_uncast(self, {key: state_dict[key] for key in ("state", "param_groups")})
        self._steps, self._seed, self._scales = own["steps"], own["seed"], list(own["scales"])

    def _progress(self) -> dict[str, Any]:
        """Return the subclass's part of the state."""
        return {}

    def _restore(self, own: dict[str, Any]) -> None:
        """Restore the part of the state that :meth:`_progress` returned."""

    def _gradient_ready(self, index: int) -> None:
        """Handle a parameter whose ``.grad`` is complete. This runs during the backward pass."""

    def _begin_step(self, closure: Callable[[], Any] | None) -> Any:
        if not self._release.alive:
            raise RuntimeError("This optimizer was closed, or another one took over its model.")
        if (model := self._model()) is not None:
            self._refuse(model)
        with torch.enable_grad():
            return None if closure is None else closure()

    def _take_gradient(self, index: int) -> Gradient:
        """Return a parameter's gradient, and drop the optimizer's references to it."""
        parameter = self._parameters[index]
        dense, parameter.grad = parameter.grad, None
        if dense is not None and dense.is_sparse:
            dense = dense.to_dense()
        deferred, alone = self._deferred.pop(index, []), self._ranks == 1
        return Gradient(None if dense is None else local(dense), deferred, reduced=alone)

    def _step_size(self, index: int) -> StepSize:
        """Return a parameter's learning rate, weight decay and rounding key for this step."""
        group, key = self.param_groups[0], (self._seed, self._steps, index)
        lr = float(group["lr"]) * self._scales[index]
        residual = self._residuals.get(self._parameters[index])
        return StepSize(lr, group["weight_decay"], key, residual)

    def _reduced(self, values: Tensor) -> Tensor:
        """Return the ranks' majority vote or mean of these values. It may overwrite them."""
        if self._ranks == 1:
            return values
        if self._votes:
            return majority_vote(values, process_group=self._group)
        values = values.to(state_dtype(values)).contiguous()
        dist.all_reduce(values.div_(self._ranks), group=self._group)
        return values

    def _sign_step(self, index: int, gradient: Gradient, only_if: Tensor | None = None) -> None:
        size, reduce = self._step_size(index), None if gradient.reduced else self._reduced
        if start := self._shards[index].start:
            size = dataclasses.replace(size, key=(*size.key, start))
        sign_step(local(self._parameters[index]), gradient, size, reduce=reduce, only_if=only_if)


def _scales_for(
    parameters: list[nn.Parameter], known: dict[str, nn.Parameter], scales: Mapping[str, float]
) -> list[float]:
    by_parameter = {}
    for name, scale in scales.items():
        if name not in known:
            raise InputError(f"lr_scales names {name!r}, which is not a parameter of the model.")
        check_number(f"lr_scales[{name!r}]", scale)
        by_parameter[id(known[name])] = float(scale)
    return [by_parameter.get(id(parameter), 1.0) for parameter in parameters]


def _on_gradient(reference: "weakref.ref[HookedOptimizer]", parameter: Tensor) -> None:
    optimizer, grad = reference(), parameter.grad
    if optimizer is None or grad is None:
        return
    if grad.is_sparse and (grad.sparse_dim(), grad.dense_dim()) == (1, 1):
        # In .grad, gradient clipping would fail on it, or rescale half of a tied gradient.
        parameter.grad = None
        optimizer.defer(parameter, SparseRows(sparse_indices(grad)[0], sparse_values(grad)))
    else:
        optimizer._gradient_ready(optimizer._indices[id(parameter)])


def _release(handles: list[RemovableHandle], trainable: list[nn.Parameter]) -> None:
    for handle in handles:
        handle.remove()
    for parameter in trainable:
        parameter.requires_grad_(True)
