"""The interface between the training loop and a model, wherever its weights are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from thalweg.finetune._output._checkpoint import TrainerState
from thalweg.finetune._planner._placement import Placement
from thalweg.finetune._planner._recipe import Recipe


@dataclass(frozen=True)
class StepResult:
    """This process's share of a step's loss, and how many gradients were left out of the step."""

    loss: float
    skipped_tensors: int


class Strategy(Protocol):
    """Holds the weights, and owns the whole step. Every process calls every method, in turn.

    Attributes:
        model: The modules. A strategy need not keep their weights in them between calls.
        device: Where this process computes.
        placement: The placement, as corrected after the weights were loaded.
    """

    model: Any
    device: torch.device
    placement: Placement

    def start(self, recipe: Recipe, *, fresh: bool) -> None:
        """Build the optimizer for a complete recipe; ``fresh`` is false if a restore follows."""

    def train_step(self, step: int, rows: list[Any], lr: float) -> StepResult:
        """Train on a batch of rows or pairs, of which this process takes its share."""

    def forward(self, rows: list[Any]) -> float:
        """Run a batch forward as a step would, and return this process's share of its loss."""

    def sample_weights(self) -> np.ndarray:
        """Return the same few weights of every layer's matrices each time, on every process."""

    def score(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Return each row's log-probability of its trained tokens."""

    def predict(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Return how many of each row's trained tokens are the model's top prediction."""

    def generate(self, ids: Tensor, mask: Tensor, settings: Any) -> Tensor:
        """Continue prompts that are padded on the left, by a ``GenerationConfig``."""

    def save(self, path: Path, state: TrainerState) -> None:
        """Write a checkpoint."""

    def restore(self, path: Path) -> TrainerState:
        """Continue from a checkpoint, whatever placement wrote it."""

    def finish(self) -> None:
        """Free the optimizer, and leave the weights as the result will hold them."""

    def export(self, folder: Path) -> None:
        """Write the weights, a tensor at a time."""
