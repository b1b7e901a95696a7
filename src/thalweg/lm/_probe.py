"""Checking, at a model's first use, which optimisations reproduce its own results."""

import contextlib
import functools
import math
import warnings
import weakref
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._torch import find_layers, own_class
from thalweg.lm._head import LogitTransform
from thalweg.lm._padding import Padding, plain_linear_layers, skipping
from thalweg.lm._passes import IGNORED, patched, tiled_forward
from thalweg.lm._products import float32_compute

_TOKENS = 8
# No model is likely to have this many heads or experts, so the shape identifies per-token inputs.
_PADDED_SHAPE = (2, 11)


@dataclass(frozen=True)
class Support:
    """The optimisations that passed the check on a model."""

    float32: bool = True
    cacheless: bool = True
    tiled: bool = True
    # The linear layers that may leave out padding.
    positionwise: Container[nn.Module] = ()


_KNOWN: "weakref.WeakKeyDictionary[nn.Module, tuple[object, Support]]" = weakref.WeakKeyDictionary()


def support_of(model: Any) -> Support:
    """Return the optimisations that a model supports, and warn once about each that it lacks."""
    head, transform = model.get_output_embeddings(), LogitTransform.from_config(model.config)
    balanced = bool(getattr(model.config, "output_router_logits", False))
    key = (own_class(head), transform, balanced, next(model.parameters()).dtype)
    if model not in _KNOWN or _KNOWN[model][0] != key:
        with evaluating(model):
            # An adapter on the head that starts at zero would pass any comparison, and an
            # auxiliary loss can be too small to show in one.
            support = _probe(model, transform, plain=own_class(head) is nn.Linear and not balanced)
        if support is None:
            return Support(tiled=own_class(head) is nn.Linear and not balanced)
        _KNOWN[model] = (key, support)
        _warn(type(model).__name__, support)
    return _KNOWN[model][1]


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout and gradients off for a while, without calling the modules' ``train``."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(patched(module, "training", False))
        yield


def tolerance_for(model: Any, float32: bool) -> float:
    """Return how far two passes may differ by rounding, as a fraction of the largest value."""
    table = model.get_input_embeddings().weight
    narrow = table.element_size() < 4 and not (table.is_cpu and float32)
    return 3e-2 if narrow or torch.is_autocast_enabled(table.device.type) else 1e-3


def _probe(model: Any, transform: LogitTransform, *, plain: bool) -> Support | None:
    """Compare with the standard pass on a few tokens. Return None if its loss is not finite."""
    table = model.get_input_embeddings().weight
    ids = (torch.arange(_TOKENS, device=table.device)[None] * 7 + 5) % len(table)

    def runs() -> bool:
        with float32_compute(model):
            return model(input_ids=ids, use_cache=False) is not None

    float32 = not table.is_cpu or holds(runs)
    with float32_compute(model) if float32 else contextlib.nullcontext():
        stock = model(input_ids=ids, labels=ids, use_cache=True, return_dict=True)
        if not stock.loss.isfinite():
            return None
        tolerance = tolerance_for(model, float32)

        def close(ours: Tensor, theirs: Tensor) -> bool:
            gap = (ours.float() - theirs.float()).abs().nan_to_num(0.0).max()
            return bool(gap <= tolerance * theirs.nan_to_num(0.0, 0.0, 0.0).abs().max())

        def same_head() -> bool:
            head = model.get_output_embeddings()
            targets = nn.functional.pad(ids[:, 1:], (0, 1), value=IGNORED)
            ours = tiled_forward(model, head, transform, {"input_ids": ids}, targets).mean()
            # Soft-capping hardly changes small logits, so the check also feeds in large ones.
            wide = torch.linspace(-100, 100, head.out_features).to(stock.logits)[None, None]
            with patched(head, "forward", lambda hidden: wide.clone()):
                ends = model(input_ids=ids, use_cache=False, return_dict=True).logits
            return close(ours, stock.loss) and close(transform.apply_(wide), ends)

        cacheless = close(model(ids, use_cache=False, return_dict=True).logits, stock.logits)
        tiled = cacheless and plain and holds(same_head)
        able: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        skips = tiled and table.is_cpu and holds(lambda: _ignores_padding(model, able, close))
        return Support(float32, cacheless, tiled, able if skips else ())


def _ignores_padding(
    model: Any, able: "weakref.WeakSet[nn.Module]", close: Callable[[Tensor, Tensor], bool]
) -> bool:
    """Add the per-token linear layers to ``able``, and return whether they may skip padding."""
    ids = torch.arange(math.prod(_PADDED_SHAPE)).view(_PADDED_SHAPE) * 7 + 5
    ids %= len(model.get_input_embeddings().weight)
    targets = ids.clone()
    targets[0, 2:] = IGNORED
    layers, padding = find_layers(model), Padding.of(targets)
    if layers is None or padding is None:
        return False

    def note(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args and args[0].shape[:-1] == _PADDED_SHAPE:
            able.add(module)
        return forward(*args, **kwargs)

    def last_states() -> Tensor:
        # The head returns its input, since these logits would be the step's largest tensor.
        with patched(model.get_output_embeddings(), "forward", lambda hidden: hidden):
            return model(input_ids=ids, use_cache=False, return_dict=True).logits

    with contextlib.ExitStack() as stack:
        for module in plain_linear_layers(layers):
            noting = functools.partial(note, module, module.forward)
            stack.enter_context(patched(module, "forward", noting))
        stock = last_states()
    with skipping(model, padding, able):
        lean = last_states()
    live = targets != IGNORED
    return bool(lean.isfinite().all()) and close(lean[live], stock[live])


def holds(check: Callable[[], bool]) -> bool:
    """Run a check. If the model raises under a patch, it does not support that patch."""
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, LookupError, TypeError, ValueError, AttributeError):
        return False


def _warn(name: str, support: Support) -> None:
    problems = []
    if not support.float32:
        problems.append("cannot upcast its bf16 or fp16 weights, so it computes in their dtype")
    if not support.cacheless:
        problems.append(
            "gives other logits without its key-value cache, so it falls back to its standard "
            "forward pass, which stores every layer's activations and the full logits"
        )
    elif not support.tiled:
        problems.append(
            "has a head or a loss that the tiled loss does not reproduce, so it falls back to its "
            "own loss, which forms the full logits"
        )
    for problem in problems:
        warnings.warn(f"{name} {problem}.", stacklevel=6)
