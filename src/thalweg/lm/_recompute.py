"""Gradient checkpointing, a layer at a time over all micro-batches.

The model runs once on the whole batch, and each checkpointed layer splits its input. Autograd then
sums a weight's gradient over the micro-batches before it passes that on, so the backward pass holds
one layer's gradient and one micro-batch's activations. A layer's weights are needed in only one
interval of the forward pass and one of the backward pass.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from thalweg._torch import checkpoint_restores_generator, find_layers
from thalweg.lm._passes import patched

Context = contextlib.AbstractContextManager[Any]
Arguments = dict[int | str, Any]


def by_place_and_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Return a call's arguments in one dictionary."""
    return dict([*enumerate(args), *kwargs.items()])


@dataclass(frozen=True)
class MicroBatches:
    """How a layer's arguments are split: ``sizes`` counts rows, or tokens if they are packed.

    ``whole`` holds the positions and names of the arguments that have no batch dimension, whatever
    their shape.
    """

    sizes: list[int]
    packed: bool
    whole: Container[int | str] = ()

    def axis(self, value: Any) -> int | None:
        """Return the axis along which a value splits, if it has one."""
        if not isinstance(value, Tensor):
            return None
        shape, total = tuple(value.shape), sum(self.sizes)
        if not self.packed:
            return 0 if value.ndim > 1 and shape[0] == total else None
        if shape[:2] == (1, total):
            return 1
        return -1 if shape[-2:] in ((total,), (1, total)) else None

    def split(self, arguments: Arguments) -> list[Arguments]:
        """Return each micro-batch's arguments."""
        count = len(self.sizes)

        def parts(value: Any) -> Any:
            if isinstance(value, tuple) and value:
                return list(zip(*map(parts, value), strict=True))
            axis = self.axis(value)
            return [value] * count if axis is None else value.split(self.sizes, axis)

        found = {k: [v] * count if k in self.whole else parts(v) for k, v in arguments.items()}
        return [{key: values[n] for key, values in found.items()} for n in range(count)]

    def join(self, outputs: Any) -> Any:
        """Return a layer's output for the whole batch."""
        first = outputs[0]
        if isinstance(first, tuple | list):
            return type(first)(map(self.join, zip(*outputs, strict=True)))
        return None if first is None else torch.cat(outputs, int(self.packed))


class _Replay:
    """The context in which a checkpointed layer reruns. It is entered once per backward pass."""

    def __init__(self, swaps: Callable[[], Context], args: list[Any]) -> None:
        self._swaps, self._stack = swaps, contextlib.ExitStack()
        self._states = {}
        for device in {arg.device for arg in args if isinstance(arg, Tensor)}:
            if not checkpoint_restores_generator(device):
                self._states[device] = torch.get_device_module(device).get_rng_state(device)

    def __enter__(self) -> None:
        self._stack.enter_context(self._swaps())
        for device, state in self._states.items():
            module = torch.get_device_module(device)
            self._stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(state, device)

    def __exit__(self, *_: object) -> None:
        self._stack.close()


@contextlib.contextmanager
def recomputing(
    model: nn.Module,
    keep_layers: int,
    swaps: Callable[[nn.Module, int | None], Context],
    pieces: MicroBatches | None,
    switch: Callable[[int], Context],
) -> Iterator[None]:
    """Apply gradient checkpointing to all layers but the top ``keep_layers``.

    Args:
        model: Its layers are those of its largest ``nn.ModuleList``.
        keep_layers: How many top layers take the whole batch at once and keep their activations.
        swaps: Gives the context in which a layer is recomputed, for a micro-batch or for all.
        pieces: The micro-batches, if there are several.
        switch: Gives the context in which a micro-batch first runs.
    """

    def run(layer: nn.Module, forward: Any, arguments: Arguments, piece: int | None) -> Any:
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(
            functools.partial(forward, **kwargs),
            *args,
            use_reentrant=False,
            context_fn=lambda: (
                contextlib.nullcontext(),
                _Replay(functools.partial(swaps, layer, piece), args),
            ),
        )

    def call(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = by_place_and_name(args, kwargs)
        if pieces is None:
            return run(layer, forward, arguments, None)
        outputs = []
        for piece, part in enumerate(pieces.split(arguments)):
            with switch(piece):
                outputs.append(run(layer, forward, part, piece))
        return pieces.join(outputs)

    layers = list(find_layers(model) or []) if torch.is_grad_enabled() or pieces else []
    with contextlib.ExitStack() as stack:
        for layer in dict.fromkeys(layers[: max(0, len(layers) - keep_layers)]):
            lean = functools.partial(call, layer, layer.forward)
            stack.enter_context(patched(layer, "forward", lean))
        yield
