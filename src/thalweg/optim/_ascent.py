"""Align-SAM's perturbation of the weights from ``w`` to ``w + e``, and its exact reversal."""

import contextlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from thalweg._torch import sparse_indices, sparse_values, storage_users
from thalweg.optim._norms import inner, total, total_norm
from thalweg.optim._state import state_dtype

Gradients = dict[Tensor, Tensor]
# A gradient, and the scalar that it is multiplied by.
_Term = tuple[Tensor, Tensor]
_FLOOR = 0.01


def take_gradients(parameters: Iterable[Tensor]) -> Gradients:
    """Clear each ``.grad``, and return it as a tensor that the caller owns and may overwrite."""
    taken = {}
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            parameter.grad, grad = None, grad.detach() if grad.requires_grad else grad
            if grad.layout != torch.strided:
                taken[parameter] = grad.to_sparse_coo().coalesce()
            else:
                # It may be a view of DDP's bucket, which the next pass fills again.
                taken[parameter] = grad if _has_own_storage(grad) else grad.clone()
    return taken


@torch.no_grad()
def ascend(
    main: Gradients,
    aux: Gradients | None,
    radii: Mapping[Tensor, float],
    undo: contextlib.ExitStack,
    *,
    ratio: float,
    adaptive: bool,
) -> tuple[Tensor | None, Tensor]:
    """Move the parameters by ``rho * (ratio * main / |main| - aux / |aux|)``.

    Args:
        main: The main batch's gradients. They are consumed, like those of ``aux``.
        aux: The auxiliary batch's gradients, if there is such a batch.
        radii: Each parameter's ``rho``.
        undo: Receives the callbacks that restore each parameter.
        ratio: The weight of ``main``.
        adaptive: Rescale by the weights, as ASAM does.

    Returns:
        The cosine of the two gradients, or None without ``aux``; and the sum of their norms.
    """
    sides = [(main, ratio)] + ([] if aux is None else [(aux, -1.0)])
    norms = [total_norm(grads.values()) for grads, _ in sides] if aux or not adaptive else []
    cosine = None
    if aux is not None:
        cosine = total([inner(grad, aux[p]) for p, grad in main.items() if p in aux])
        cosine = (cosine / norms[0] / norms[1]).nan_to_num(0, 0, 0).clamp(-1, 1) if aux else cosine
    if adaptive:
        norms = [_adaptive_norm(grads) for grads, _ in sides]
    scales = []
    for (grads, weight), norm in zip(sides, norms, strict=True):
        scales.append((weight / norm).nan_to_num(0, 0, 0))
        # Zero times infinity is NaN. Checking the norm first avoids a sync only on a CPU.
        if not norm.is_cpu or not norm.isfinite():
            for grad in grads.values():
                (sparse_values(grad) if grad.is_sparse else grad).nan_to_num_(0, 0, 0)
    for parameter, rho in radii.items():
        terms = [
            (grads.pop(parameter), rho * scale.to(parameter.device))
            for (grads, _), scale in zip(sides, scales, strict=True)
            if parameter in grads
        ]
        if terms and rho:
            move = _move_entries if all(grad.is_sparse for grad, _ in terms) else _move_whole
            move(parameter, terms, adaptive and parameter.ndim > 1, undo)
    return cosine, total(norms)


def _adaptive_norm(grads: Gradients) -> Tensor:
    def rescaled(parameter: Tensor, grad: Tensor) -> Tensor:
        if parameter.ndim < 2:
            return grad
        if grad.is_sparse:
            parameter, grad = parameter[tuple(sparse_indices(grad))], sparse_values(grad)
        return parameter.to(state_dtype(parameter)).abs().add_(_FLOOR) * grad

    # The tensors are rescaled one at a time, so that no third copy of the gradient exists.
    return total([total_norm([rescaled(*pair)]).square() for pair in grads.items()]).sqrt()


def _move_whole(
    parameter: Tensor, terms: list[_Term], rescale: bool, undo: contextlib.ExitStack
) -> None:
    """Build ``w + e`` inside the first gradient, and make that the parameter's value."""
    (grad, scale), *others = [(grad.to_dense() if grad.is_sparse else grad, s) for grad, s in terms]
    # In bf16 or fp16 a scale may overflow, and rounding twice would lose most of e.
    moved = grad.to(state_dtype(parameter))
    if rescale:
        moved.mul_(scale)
    else:
        torch.addcmul(parameter, moved, scale, out=moved)
    for other, other_scale in others:
        moved.addcmul_(other.to(moved.dtype), other_scale)
    if rescale:
        moved.mul_(parameter.to(moved.dtype).abs().square_()).add_(parameter)
    if _may_move(parameter) and grad.stride() == parameter.stride():
        undo.callback(setattr, parameter, "data", parameter.data)
        parameter.data = moved.to(parameter.dtype)
    else:
        undo.callback(parameter.detach().copy_, parameter.detach().clone())
        parameter.copy_(moved)


def _move_entries(
    parameter: Tensor, terms: list[_Term], rescale: bool, undo: contextlib.ExitStack
) -> None:
    """Perturb only the entries that the sparse gradients contain, in place."""
    first, *others = (grad.to(state_dtype(parameter)) * scale for grad, scale in terms)
    step = sum(others, first).coalesce()
    places, values = tuple(sparse_indices(step)), sparse_values(step)
    saved = parameter[places]
    if rescale:
        values = values * saved.to(values.dtype).abs().square_()
    undo.callback(parameter.detach().index_put_, places, saved)
    parameter.index_put_(places, (saved + values).to(parameter.dtype))


def _may_move(parameter: Tensor) -> bool:
    """Return whether the parameter's storage can safely be swapped for another.

    Flat RNN weights and sharded weights are read through other tensors on the same storage. A graph
    captured on an accelerator holds raw addresses, which cannot be detected, and copies are cheap
    there.
    """
    return parameter.is_cpu and _has_own_storage(parameter)


def _has_own_storage(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    storage = tensor.untyped_storage()
    # The two users are the tensor and the storage object just made.
    return storage.nbytes() == tensor.nbytes and storage_users(storage) <= 2
