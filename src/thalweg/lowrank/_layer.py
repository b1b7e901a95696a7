"""A layer that INSTANT has converted: which modules qualify, and their forward pass."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._torch import FORWARD_METHODS, is_conv1d
from thalweg.lowrank._products import LowRankConv, Recipe, low_rank_linear, on_channels, project
from thalweg.lowrank._side import Rule, Side

STATE = "_thalweg_instant"
_NARROWEST = 32


@dataclass
class Phase:
    """The mode and flags that all converted layers of one model share."""

    exact_input: bool
    calibrating: bool = True
    bypassed: bool = False
    used: bool = False
    # Whether a layer has trained on an input of another shape, and whether any has used a basis.
    passed_over: bool = False
    compressed: bool = False
    # The handle, which must live as long as the layers do.
    owner: object = None
    # The last input that a layer was first called on, and that layer's side.
    newest: tuple[Any, Side] | None = None


def kind_of(module: nn.Module) -> type | None:
    """Return the class that makes a module a candidate: Linear, Conv2d or transformers' Conv1D."""
    for kind in type(module).__mro__:
        if is_conv1d(kind) or kind in (nn.Linear, nn.Conv2d):
            return kind
    return None


def reason_to_skip(module: Any, kind: Any) -> str | None:
    """Return why a candidate layer must stay exact, or None if it can be converted."""
    methods = [name for name in FORWARD_METHODS if hasattr(kind, name)]
    if any(
        name in vars(module) or getattr(type(module), name) is not getattr(kind, name)
        for name in methods
    ):
        return "it has a forward of its own"
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if type(weight) is not nn.Parameter or not weight.is_floating_point():
        return "its weight is lazy, quantised, sharded or parametrised"
    if kind is nn.Conv2d and (module.groups > 1 or _padding(module) is None):
        return "it is grouped, or its padding is not of zeros and even"
    return f"it is under {_NARROWEST} wide" if min(weight.shape[:2]) < _NARROWEST else None


def _padding(conv: Any) -> tuple[int, ...] | None:
    if conv.padding_mode != "zeros":
        return None
    if not isinstance(conv.padding, str):
        return conv.padding
    totals = [
        d * (k - 1) * (conv.padding == "same")
        for d, k in zip(conv.dilation, conv.kernel_size, strict=True)
    ]
    return None if any(total % 2 for total in totals) else tuple(total // 2 for total in totals)


class Layer:
    """Converts a module in place, and holds the bases of its input and its output's gradient."""

    def __init__(self, module: Any, kind: type, rule: Rule, phase: Phase) -> None:
        self.phase, self.passes_on = phase, False
        self.plain: Any = module.__class__
        self._transposed = kind not in (nn.Linear, nn.Conv2d)
        self._padding = _padding(module) if kind is nn.Conv2d else None
        tokens = None if self._padding is None else False
        self.x, self.g = Side(rule, tokens=tokens), Side(rule, tokens=tokens)
        vars(module)[STATE], module.__class__ = self, _converted(self.plain)

    def takes(self, module: Any, x: Tensor) -> bool:
        """Whether this call should be compressed."""
        shaped = x.ndim == 4 if self._padding is not None else x.ndim > 2 and not x.is_nested
        learns = torch.is_grad_enabled() and (x.requires_grad or module.weight.requires_grad)
        on = module.training and not self.phase.bypassed and self.x.rule.energy < 1
        if on and learns and not shaped:
            self.phase.passed_over = True
        return on and learns and shaped and x.numel() > 0

    def __call__(self, module: Any, source: Tensor) -> Tensor:
        """Return the module's exact output, on a graph whose backward pass is compressed."""
        x, weight, bias = _cast(source, module.weight, module.bias)
        conv, trains, phase = self._padding is not None, weight.requires_grad, self.phase
        values = x.flatten(2).mT if conv else x.reshape(len(x), -1, x.shape[-1])
        phase.used = True
        if phase.calibrating or (trains and not self.x.fitted):
            self._calibrate(source, values, trains)
        p = self.x.basis(values.shape[1], x) if trains else None
        kept = None
        if trains and p is None:
            kept = x if conv else values
        elif p is not None and ((kept := self.x.recall(source)) is None or kept.dtype != x.dtype):
            kept = on_channels(p.rows, x.detach()) if conv else project(values.detach(), p)
            self.x.remember(source, kept)
        lossy = x.requires_grad and not phase.exact_input
        q = self.g.basis(values.shape[1], x) if lossy and not phase.calibrating else None
        if p is not None or q is not None:
            phase.compressed = True
        recipe = Recipe(p, q, self.g.observe if lossy and phase.calibrating else None)
        linear, convolution = _CALIBRATING if phase.calibrating else _COMPRESSING
        if conv:
            geometry = module.stride, self._padding, module.dilation
            return convolution(x, weight, bias, kept, recipe, geometry)
        out = linear(values, weight.T if self._transposed else weight, bias, kept, recipe)
        return out.view(*x.shape[:-1], out.shape[1])

    @torch.compiler.disable
    def _calibrate(self, source: Tensor, values: Tensor, trains: bool) -> None:
        self.passes_on = source.requires_grad
        if not trains:
            return
        if not self.x.fitted and self._padding is None:
            reference, side = self.phase.newest or (lambda: None, self.x)
            if reference() is source:
                self.x = side
            self.phase.newest = weakref.ref(source), self.x
        if self.x.recall(source) is None:
            self.x.observe(values)
        if not self.x.fitted:
            self.x.fit()
            self.x.sums = self.x.sums if self.phase.calibrating else None


def _convolution(*arguments: Any) -> Tensor:
    return LowRankConv.apply(*arguments)


_COMPRESSING = low_rank_linear, _convolution
# A calibrating backward pass adds to the sums, which a compiled graph cannot do.
_CALIBRATING = torch.compiler.disable(low_rank_linear), torch.compiler.disable(_convolution)


def _cast(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Do what autocast would, outside the custom function, so that its backward sees one type."""
    if not torch.is_autocast_enabled(x.device.type) or x.dtype == torch.float64:
        return x, weight, bias
    dtype = torch.get_autocast_dtype(x.device.type)
    return x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)


@functools.cache
def _converted(plain: Any) -> type:
    """Return the subclass that a module of this class becomes."""

    def forward(self: Any, input: Tensor) -> Tensor:
        layer = getattr(self, STATE)
        return layer(self, input) if layer.takes(self, input) else plain.forward(self, input)

    def as_plain(self: Any, protocol: int) -> tuple[Any, ...]:
        # A copy has no handle to count its steps, and a pickle should load without thalweg.
        state = {name: value for name, value in self.__getstate__().items() if name != STATE}
        return object.__new__, (plain,), state

    methods = {"forward": forward, "__reduce_ex__": as_plain, "__module__": __name__}
    return type(f"Instant{plain.__name__}", (plain,), methods)
