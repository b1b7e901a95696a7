"""The strategy that offloads the weights to CPU memory or a file, and loads a layer at a time.

A CPU computes directly on the file's pages, so there the next layer is only prefetched. An
accelerator gets a copy of each layer during the forward pass. In the backward pass it gets another
copy, recomputes the activations, updates the weights and sends them back. The embeddings and the LM
head stay on the accelerator.
"""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._torch import find_layers
from thalweg.errors import InputError
from thalweg.finetune._notices import Notices
from thalweg.finetune._output._checkpoint import TrainerState
from thalweg.finetune._planner._placement import Placement
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._strategies._base import StepResult
from thalweg.finetune._strategies._distributed import DistContext
from thalweg.finetune._strategies._resident import Resident
from thalweg.lm import batching_of

# Touching one byte in so many makes the system read them all.
_READ_AHEAD_STRIDE = 2**16


class Streamed(Resident):
    """A :class:`Strategy` for a model that does not fit. Its weights are loaded on the host."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        placement: Placement,
        dist: DistContext,
        notify: Notices,
        held: contextlib.ExitStack,
    ) -> None:
        self._layers = layers = list(find_layers(model) or [])
        worker = held.enter_context(ThreadPoolExecutor(1, "thalweg-layers"))
        self._offloader = _LayerOffloader(layers, device, worker)
        for tensor in (*model.parameters(), *model.buffers()):
            if not self._offloader.carries(tensor):
                tensor.data = tensor.data.to(device)
        for number, layer in enumerate(layers):
            held.enter_context(
                layer.register_forward_pre_hook(functools.partial(self._enter, number))
            )
            held.enter_context(layer.register_forward_hook(functools.partial(self._exit, number)))
        if placement.moves_layers:
            _check_streams(model, placement.config.model)
        super().__init__(model, device, placement, dist, notify, held)

    def start(self, recipe: Recipe, *, fresh: bool) -> None:
        """Build the optimizer. The adapters that it may add stay on the device."""
        self._offloader.rest()
        super().start(recipe, fresh=fresh)
        self._move_adapters(self.device)

    def train_step(self, step: int, rows: list[Any], lr: float) -> StepResult:
        """Train on a batch of rows or pairs, and leave every layer on the host."""
        result = super().train_step(step, rows, lr)
        self._offloader.rest()
        return result

    def save(self, path: Path, state: TrainerState) -> None:
        """Write a checkpoint to its own file, since a kill can corrupt the working file."""
        self._offloader.rest()
        super().save(path, state)

    def restore(self, path: Path) -> TrainerState:
        """Continue from a checkpoint, whatever placement wrote it."""
        self._offloader.rest()
        return super().restore(path)

    def finish(self) -> None:
        """Free the optimizer, and merge any adapters on the host."""
        self._offloader.rest()
        self._move_adapters(torch.device("cpu"))
        super().finish()

    def _move_adapters(self, device: torch.device) -> None:
        for weight in (p for layer in self._layers for p in layer.parameters()):
            if not self._offloader.carries(weight):
                weight.data = weight.data.to(device)

    def _enter(self, number: int, *_: Any) -> None:
        self._offloader.bring(number, then=number + 1, to_change=False)

    def _exit(self, number: int, layer: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(functools.partial(self._enter_backward, number))

    def _enter_backward(self, number: int, _: Tensor) -> None:
        # Autograd runs later operations first, so the layer above has all its gradients by now.
        if self._spec.in_backward:
            self._optimizer.flush()  # type: ignore[attr-defined]
        self._offloader.bring(number, then=number - 1, to_change=True)


class _LayerOffloader:
    """Moves layers between CPU memory and the device, on its own thread and CUDA stream."""

    def __init__(
        self, layers: list[nn.Module], device: torch.device, worker: ThreadPoolExecutor
    ) -> None:
        self._weights = [list(layer.parameters()) for layer in layers]
        self._homes = {id(p): p.data for weights in self._weights for p in weights}
        self._device, self._worker = device, worker
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._here: int | None = None
        self._changed = False
        self._arriving: tuple[int, Future[list[Tensor]]] | None = None
        self._leaving: Future[None] | None = None

    def carries(self, tensor: Tensor) -> bool:
        """Whether a tensor is one of the layers' own weights."""
        return id(tensor) in self._homes

    def bring(self, number: int, then: int, *, to_change: bool) -> None:
        """Put layer ``number`` on the device in place of the last one, and prefetch ``then``."""
        if self._device.type != "cpu" and number != self._here:
            self._send_back()
            copies = self._send_for(number).result()
            for weight, copy in zip(self._weights[number], copies, strict=True):
                if self._stream is not None:
                    copy.record_stream(torch.cuda.current_stream(self._device))
                weight.data = copy
            self._here, self._arriving = number, None
        self._changed |= to_change and self._here is not None
        if 0 <= then < len(self._weights):
            self._send_for(then)

    def rest(self) -> None:
        """Wait until every layer is back on the CPU, with no prefetch that could go stale."""
        self._send_back()
        for pending in (self._leaving, self._arriving and self._arriving[1]):
            if pending:
                pending.result()
        self._arriving = self._leaving = None

    def _send_for(self, number: int) -> Future[list[Tensor]]:
        if self._arriving is None or self._arriving[0] != number:
            self._arriving = (number, self._worker.submit(self._fetch, number))
        return self._arriving[1]

    def _send_back(self) -> None:
        if self._here is None:
            return
        weights = self._weights[self._here]
        changed = [(self._homes[id(p)], p.data) for p in weights if p.requires_grad]
        for weight in weights:
            weight.data = self._homes[id(weight)]
        if self._changed and changed:
            if self._leaving is not None:
                self._leaving.result()
            done = self._stream and torch.cuda.current_stream(self._device).record_event()
            self._leaving = self._worker.submit(self._store, changed, done)
        self._here, self._changed = None, False

    def _fetch(self, number: int) -> list[Tensor]:
        homes = [self._homes[id(weight)] for weight in self._weights[number]]
        if self._device.type == "cpu":
            for home in homes:
                home.view(-1).view(torch.uint8).numpy()[::_READ_AHEAD_STRIDE].max(initial=0)
            return homes
        with self._aside():
            if self._stream is None:
                return [home.to(self._device) for home in homes]
            return [home.pin_memory().to(self._device, non_blocking=True) for home in homes]

    def _store(self, changed: list[tuple[Tensor, Tensor]], done: Any) -> None:
        with self._aside():
            if self._stream is not None:
                self._stream.wait_event(done)
            # To a CUDA host this goes through pinned memory, and is complete once the stream is.
            pinned = self._stream is not None
            staged = [copy.to("cpu", non_blocking=pinned) for _, copy in changed]
        for (home, _), values in zip(changed, staged, strict=True):
            home.copy_(values)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Work on the side stream, and wait for it. Only the worker's thread waits."""
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            yield
        if self._stream is not None:
            self._stream.synchronize()


def _check_streams(model: Any, name: str) -> None:
    """Refuse a model whose layers cannot be recomputed, or whose weights are used out of turn."""
    weights = [id(p) for layer in find_layers(model) or [] for p in layer.parameters()]
    try:
        able = len(set(weights)) == len(weights) and not batching_of(model).full_logits
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        able = False
    if not able:
        raise InputError(
            f"{name}: {type(model).__name__} cannot be streamed to a device, since its layers do "
            "not run one at a time with weights of their own. Give it more --memory."
        )
