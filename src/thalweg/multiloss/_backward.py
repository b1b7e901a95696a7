"""Computing the Jacobian of several losses, and writing the combined update to ``.grad``."""

import functools
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge

from thalweg._checks import check_integer
from thalweg._ranks import place_or_alone
from thalweg.errors import InputError
from thalweg.multiloss._harmonic import aggregate

# Where a loss's backward pass begins, and with what gradient.
Root = tuple[Tensor | GradientEdge, Tensor]
Losses = Sequence[Tensor] | Tensor


def backward(
    losses: Losses | Iterable[Losses],
    params: Iterable[Tensor],
    *,
    max_rays: int = 2000,
    retain_graph: bool = False,
    process_group: dist.ProcessGroup | None = None,
    micro_batches: bool = False,
) -> Tensor:
    """Add the update of :class:`Harmonic` to ``.grad``, in place of ``sum(losses).backward()``.

    It runs one backward pass per loss. The update is not the gradient of any fixed loss, so do not
    use it with a line search or L-BFGS. Calling it once per micro-batch sums the updates, which may
    raise a loss of the whole batch. For gradient accumulation, make one call with
    ``micro_batches=True``.

    Args:
        losses: Scalars, or a 1-D tensor. A constant is a loss whose gradient is 0.
        params: The parameters. Frozen ones are skipped, and an unused one keeps its ``.grad``.
        max_rays: As in :class:`Harmonic`.
        retain_graph: Keep the graph for another pass.
        process_group: The ranks whose Jacobians are averaged first, since these passes bypass
            DistributedDataParallel's hooks. None means the default group, if there is one.
        micro_batches: ``losses`` yields the losses of each micro-batch, and their Jacobians are
            summed. From a generator, only one micro-batch's graph exists at a time.

    Returns:
        The weight of each loss in the update: (m,) in float64, and NaN if a gradient is not finite.

    Raises:
        ValueError: If a loss is not a scalar, no parameter is trainable, or no loss reaches one.

    Example:
        >>> x = torch.zeros(2, requires_grad=True)
        >>> backward([x[0], 3 * x[1]], [x]).round(decimals=3).tolist(), x.grad
        ([2.0, 0.667], tensor([2., 2.]))
    """
    check_integer("max_rays", max_rays, least=1)
    trainable = _trainable(params)
    if micro_batches and (isinstance(losses, Tensor) or not isinstance(losses, Iterable)):
        got = type(losses).__name__
        raise InputError(f"With micro_batches, losses must yield a list for each, got a {got}.")
    jacobian, reached, roots = _jacobian(
        losses if micro_batches else [losses], trainable, retain_graph
    )
    if (ranks := place_or_alone(process_group)[1]) > 1:
        flags = jacobian.new_tensor(reached)
        dist.all_reduce(jacobian.div_(ranks), group=process_group)
        dist.all_reduce(flags, group=process_group)
        reached = flags.bool().tolist()
    if not all(reached):
        _refuse_reentrant(roots)
    if not any(reached):
        raise InputError(
            "No loss depends on any of params. Are they of this model, and were the losses "
            "computed with gradients on?"
        )
    update, weights = aggregate(jacobian, int(max_rays))
    if not weights.any() and jacobian.any():
        warnings.warn(
            "The update is 0, since no direction lowers one loss without raising another. If the "
            "losses are still high, training is stuck: start again with a lower learning rate.",
            RuntimeWarning,
            stacklevel=2,
        )
    parts = update.split([parameter.numel() for parameter in trainable])
    with torch.no_grad():
        for parameter, part, used in zip(trainable, parts, reached, strict=True):
            if used:
                _accumulate(parameter, part.view(parameter.shape))
    return weights


def _trainable(params: Any) -> list[Tensor]:
    if not isinstance(params, Iterable):
        raise InputError(
            f"params must be tensors, such as model.parameters(), got a {type(params).__name__}."
        )
    found = {}
    for parameter in [params] if isinstance(params, Tensor) else params:
        if not isinstance(parameter, Tensor):
            raise InputError(f"params must be tensors, got a {type(parameter).__name__}.")
        if parameter.requires_grad:
            if not parameter.is_leaf or parameter.is_complex():
                raise InputError("params must be real leaf tensors, as an optimizer's are.")
            found[id(parameter)] = parameter
    if not found:
        raise InputError(
            "params has no trainable tensor. If it is a generator, it may be used up: call "
            "model.parameters() anew at each step."
        )
    return list(found.values())


def _roots(losses: Any) -> list[Root | None]:
    """Return each loss's own root, or None for a constant."""
    if isinstance(losses, Tensor) and losses.ndim == 1 and len(losses):
        if not losses.requires_grad:
            return [None] * len(losses)
        # Starting from a stack would drive zeros through all the other losses' graphs.
        if losses.grad_fn is not None and losses.grad_fn.name() == "StackBackward0":
            one, edges = losses.new_ones(()), losses.grad_fn.next_functions
            return [None if node is None else (GradientEdge(node, at), one) for node, at in edges]
        picks = torch.eye(len(losses), dtype=losses.dtype, device=losses.device)
        return [(losses, pick) for pick in picks]
    if isinstance(losses, Tensor | Mapping) or not isinstance(losses, Iterable):
        got = (
            f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        )
        raise InputError(
            f"losses must be a list of scalars or a 1-D tensor, not their sum; got {got}."
        )
    roots: list[Root | None] = []
    for index, loss in enumerate(losses):
        if isinstance(loss, Tensor) and loss.numel() == 1:
            roots.append((loss, torch.ones_like(loss)) if loss.requires_grad else None)
        elif isinstance(loss, numbers.Real):
            roots.append(None)
        else:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"losses[{index}] must be a scalar, got {got}.")
    if not roots:
        raise InputError("losses is empty.")
    return roots


def _jacobian(
    batches: Iterable[Any], params: list[Tensor], retain_graph: bool
) -> tuple[Tensor, list[bool], list[Root | None]]:
    """Return the summed gradients as rows, which parameters they reach, and the last roots."""
    dtype = functools.reduce(torch.promote_types, {p.dtype for p in params}, torch.float32)
    jacobian, reached = None, [False] * len(params)
    for roots in map(_roots, batches):
        if jacobian is None:
            jacobian = params[0].new_zeros(len(roots), sum(map(torch.numel, params)), dtype=dtype)
        elif len(roots) != len(jacobian):
            raise InputError(
                f"Each micro-batch must have the same number of losses, got {len(jacobian)} and "
                f"then {len(roots)}. Pass 0.0 for one that it lacks."
            )
        _add_rows(jacobian, reached, roots, params, retain_graph)
    if jacobian is None:
        raise InputError("With micro_batches, losses must yield at least one list, got none.")
    return jacobian, reached, roots


def _add_rows(
    jacobian: Tensor,
    reached: list[bool],
    roots: list[Root | None],
    params: list[Tensor],
    retain_graph: bool,
) -> None:
    sizes = [parameter.numel() for parameter in params]
    live = [(row, root) for row, root in zip(jacobian, roots, strict=True) if root is not None]
    # The first loss is usually the largest, and only the last pass can free memory as it goes.
    for number, (row, (output, seed)) in enumerate(reversed(live), 1):
        keep = retain_graph or number < len(live)
        grads = torch.autograd.grad([output], params, [seed], keep, allow_unused=True)
        for place, (part, grad) in enumerate(zip(row.split(sizes), grads, strict=True)):
            if grad is not None:
                part.view(grad.shape).add_(grad.to_dense().to(part.device))
                reached[place] = True


def _refuse_reentrant(roots: list[Root | None]) -> None:
    """Raise on reentrant checkpointing, which hides parameters so that they would never train."""
    starts = [root[0] for root in roots if root is not None]
    waiting: list[Any] = [s.grad_fn if isinstance(s, Tensor) else s.node for s in starts]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            if node.name() == "CheckpointFunctionBackward":
                raise InputError(
                    "Reentrant checkpointing gives no gradient for a single loss. Pass "
                    "use_reentrant=False to torch.utils.checkpoint."
                )
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]


def _accumulate(parameter: Tensor, update: Tensor) -> None:
    if parameter.grad is None:
        # With the parameter's strides, on which the fused optimizers rely.
        parameter.grad = torch.empty_like(parameter).copy_(update)
    elif parameter.grad.is_sparse:
        parameter.grad = update.to(parameter) + parameter.grad
    else:
        parameter.grad.add_(update.to(parameter.device))
