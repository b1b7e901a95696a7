"""Estimate a run's memory from the model's shapes."""

from dataclasses import dataclass

from thalweg.finetune._optimizers._spec import OptimizerMemory
from thalweg.finetune._planner._shapes import ModelShapes

# A layer's backward pass takes about this share of what the layer saved, on top of that.
_WORKING = 0.5


@dataclass(frozen=True)
class MemoryEstimate:
    """A run's memory in bytes, for one optimizer and one weight dtype.

    Attributes:
        shapes: The model's shapes.
        optimizer: The memory of the optimizer's state and of its update.
        weights: What the weights take at the peak.
        held: The bytes of one weight in memory.
        computed: The bytes of one activation.
        layer_saved: What a layer saves for backward, for each token.
        full_logits: Whether the model needs its own loss, which forms all the logits.
        head_tile: How many logits of each token exist at once otherwise.
    """

    shapes: ModelShapes
    optimizer: OptimizerMemory
    weights: int
    held: int
    computed: int
    layer_saved: int
    full_logits: bool
    head_tile: int

    @property
    def resident(self) -> int:
        """What stays from step to step: the weights and the optimizer's state."""
        return self.weights + self.optimizer.state

    def of_pass(self, tokens: int, at_once: int, keep_layers: int, keep_logits: bool) -> int:
        """Return the peak of a forward and backward pass, on top of :attr:`resident`.

        Args:
            tokens: In the whole pass.
            at_once: The tokens of the largest micro-batch, which a checkpointed layer recomputes.
            keep_layers: How many layers run without gradient checkpointing.
            keep_logits: Whether the logits are kept for the head's gradient.
        """
        shapes, recomputed = self.shapes, self.shapes.layers - keep_layers
        # These are each checkpointed layer's input, and the few other live hidden states.
        inputs = (recomputed + 4) * shapes.width * self.computed
        tiles = 2 * min(self.head_tile, shapes.vocabulary) + 3 * shapes.width
        head = 4 * (3 * shapes.vocabulary if self.full_logits else tiles)
        working = _WORKING * self.layer_saved if keep_layers else 0
        # The kept layers are on top, so they are freed before any is recomputed.
        top = tokens * (keep_layers * self.layer_saved + max(head, working))
        below = at_once * (1 + _WORKING) * self.layer_saved if recomputed else 0
        if recomputed and at_once < tokens:
            below += shapes.largest_layer * self.held
        logits = shapes.vocabulary * self.computed if keep_logits else 0
        own = self.optimizer.transient + (keep_layers + 1) * self.optimizer.each_layer
        return int(tokens * (inputs + logits) + max(top, below)) + own
