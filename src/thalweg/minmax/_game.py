"""Turning a loss over named tensors into an operator on a stack of flat points."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._torch import BatchNorm
from thalweg.errors import InputError
from thalweg.minmax._random import forked_rng, reseed

Operator = Callable[[Tensor, Tensor], Tensor]
Loss = Callable[[dict[str, Tensor], Tensor], Tensor]


class Game:
    """A loss, and the place of each named tensor in a flat point.

    Attributes:
        start: The given tensors as one point.
        layout: Each tensor's name and shape, and whether it is maximized.
    """

    def __init__(self, loss: Loss, params: Mapping[str, Tensor], maximize: Iterable[str]) -> None:
        ascending = [maximize] if isinstance(maximize, str) else list(maximize)
        _check(params, ascending)
        self._loss, self._sizes = loss, [tensor.numel() for tensor in params.values()]
        self.layout = [(name, tuple(t.shape), name in ascending) for name, t in params.items()]
        self.start = torch.cat([tensor.detach().flatten() for tensor in params.values()])
        signs = self.start.new_tensor([-1 if up else 1 for *_, up in self.layout])
        self._signs = signs.repeat_interleave(signs.new_tensor(self._sizes, dtype=torch.long))
        gradient = torch.func.grad(lambda x, rows: loss(self.named(x), rows))
        self._gradients = torch.func.vmap(gradient, in_dims=(0, None), randomness="same")

    def named(self, points: Tensor) -> dict[str, Tensor]:
        """Return views of a point, or of a stack of them, by name."""
        parts = zip(self.layout, points.split(self._sizes, -1), strict=True)
        return {name: part.view(points.shape[:-1] + shape) for (name, shape, _), part in parts}

    def operator(self, points: Tensor, rows: Tensor) -> Tensor:
        """Return each point's gradient, with the ascending entries' sign flipped."""
        return self._gradients(points, rows) * self._signs

    def check_loss(self, length: int) -> None:
        """Call the loss once, and raise unless it is a mean over independent samples."""
        hook = nn.modules.module.register_module_forward_pre_hook(_refuse_batch_statistics)
        point = self.start.clone().requires_grad_()
        with hook, torch.enable_grad(), forked_rng(point.device):
            value = self._loss(self.named(point), torch.arange(length, device=point.device))
        if not isinstance(value, Tensor) or value.ndim:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise InputError(f"loss must return the batch's mean as a scalar tensor, got {got}.")
        if (
            not value.requires_grad
            or torch.autograd.grad(value, point, allow_unused=True)[0] is None
        ):
            raise InputError(
                "loss does not depend on the tensors that it is given. For a module, call "
                "torch.func.functional_call(module, params, inputs)."
            )

    def traced(self, levels: int, n: int, lengths: Iterable[int]) -> Operator:
        """Return the operator traced once per batch size, or untraced if tracing fails."""
        try:
            with forked_rng(self.start.device), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                recordings = {length: self._record(levels, n, length) for length in lengths}
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            message = f"The loss could not be traced, so it runs untraced: {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            return self.operator

        def replay(points: Tensor, rows: Tensor) -> Tensor:
            # The optimising executor changes kernels after a few calls, and so the last bits.
            with torch.jit.optimized_execution(False), torch.inference_mode():
                return recordings[len(rows)](points, rows)

        return replay

    def _record(self, levels: int, n: int, length: int) -> Any:
        from torch.fx.experimental.proxy_tensor import make_fx

        device, points = self.start.device, self.start.repeat(levels, 1)
        rows = torch.arange(length, device=device)
        graph = make_fx(lambda x, idx: self.operator(x, idx))(points, rows)
        graph.graph.eliminate_dead_code()
        graph.recompile()
        traced = torch.jit.trace(graph.eval(), (points, rows), check_trace=False)
        recording = torch.jit.freeze(traced, optimize_numerics=False).forward
        # A value that leaves torch, such as idx.numpy(), is silently traced as a constant.
        reseed(device, 0)
        moved, others = points + 0.01 * torch.rand_like(points), torch.randint_like(rows, n)
        found = []
        for function in (self.operator, recording):
            reseed(device, 1)
            found.append(function(moved, others))
        tolerance = 1000 * torch.finfo(points.dtype).eps * float(found[0].nan_to_num().abs().max())
        if not torch.allclose(found[0], found[1], rtol=0, atol=tolerance, equal_nan=True):
            raise RuntimeError("the recording gives other gradients on another batch.")
        return recording


def _check(params: Mapping[str, Tensor], ascending: list[str]) -> None:
    if not isinstance(params, Mapping) or not params:
        raise InputError(
            "params must map names to tensors, as dict(model.named_parameters()) does."
        )
    first = next(iter(params.values()))
    for name, tensor in params.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"params[{name!r}] must be a tensor, got {type(tensor).__name__}.")
        if (tensor.dtype, tensor.device) != (first.dtype, first.device):
            raise InputError(
                f"params must have one type and device, but {name!r} is {tensor.dtype} on "
                f"{tensor.device}, and the first is {first.dtype} on {first.device}."
            )
    if unknown := [name for name in ascending if name not in params]:
        raise InputError(f"maximize names {unknown[0]!r}, but params has only {list(params)}.")


def _refuse_batch_statistics(module: nn.Module, inputs: Any) -> None:
    if isinstance(module, BatchNorm) and (module.training or module.running_mean is None):
        raise InputError(
            "BatchNorm with batch statistics makes a sample's loss depend on its batch, which the "
            "method does not allow. Call eval() on it, or use LayerNorm or GroupNorm."
        )
