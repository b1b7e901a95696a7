"""All that the rest of a run needs to know about an optimizer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._notices import Notices
from thalweg.finetune._planner._shapes import ModelShapes


@dataclass(frozen=True)
class OptimizerMemory:
    """An optimizer's memory, in bytes.

    Attributes:
        state: Held throughout, with any gradients that outlive their layer.
        transient: Held for a moment on top of that, by the update.
        checkpoint: Written by a save.
        each_layer: Held by each layer whose activations are alive.
    """

    state: int
    transient: int
    checkpoint: int
    each_layer: int = 0


def _nothing(*_: Any) -> None:
    """Do nothing."""


@dataclass(frozen=True)
class Attached:
    """An optimizer on a model, with what it does to that model.

    Attributes:
        optimizer: Every one of its parameter groups is scheduled, clipped and saved.
        before_step: Called with the number of the step that is next.
        finish: Leaves an ordinary model behind.
    """

    optimizer: torch.optim.Optimizer
    before_step: Callable[[int], None] = _nothing
    finish: Callable[[], None] = _nothing


@dataclass(frozen=True)
class OptimizerSpec:
    """One value of ``--optimizer``.

    Attributes:
        build: Makes the optimizer for a model, which it may wrap or freeze, and a plan's version.
        memory: Estimates its memory, given the bytes per weight.
        in_backward: Whether it updates weights during the backward pass. It then accumulates
            gradients a layer at a time, and cannot repeat a step that failed halfway.
        needs_ddp: Whether DDP must combine the processes' gradients. The others do that alone.
        clips: Whether the gradient's norm is clipped at 1.
        takes_signs: Whether its step ignores a gradient's size.
        trains_embeddings: Whether it can train the embeddings and the LM head.
        step_cost: About how many forward passes a step costs without gradient checkpointing.
        rate: The best learning rate divided by the weights' scale, and the number of steps at which
            it was found.
        rate_for_pairs: The same for preference data.
        rate_width: Above this hidden size, those learning rates fall in inverse proportion to it.
        boosts: Whether the automatic learning rate rises while its steps line up. With momentum,
            they always do.
        moves_weights: Whether it updates the model's own weights, and not float32 adapters.
        strategies: The strategies that it can train under.
        require: Raises if a package that it needs is missing.
        resolve: Fits its own options to a model and a number of steps.
    """

    build: Callable[[Any, FinetuneConfig, int], Attached]
    memory: Callable[[ModelShapes, FinetuneConfig, int], OptimizerMemory]
    in_backward: bool
    needs_ddp: bool
    clips: bool
    takes_signs: bool
    trains_embeddings: bool
    step_cost: float
    rate: tuple[float, int]
    rate_for_pairs: tuple[float, int]
    rate_width: float = math.inf
    boosts: bool = False
    moves_weights: bool = True
    strategies: tuple[str, ...] = ("resident",)
    require: Callable[[], Any] = _nothing
    resolve: Callable[[FinetuneConfig, Any, int, Notices], dict[str, Any] | None] = _nothing
