"""A model's sizes, read from its modules with no weights loaded."""

from dataclasses import dataclass
from typing import Any

from thalweg._torch import find_layers
from thalweg.finetune._model._lora import count_adapter_weights


@dataclass(frozen=True)
class ModelShapes:
    """A model's sizes, in elements and not bytes. Each expert counts as a matrix of its own.

    Attributes:
        parameters: The number of parameters in the whole model.
        layers: The number of layers.
        width: The hidden size.
        vocabulary: The vocabulary size.
        largest_layer: The number of parameters in the largest layer.
        largest_matrix: The elements of the largest parameter of a layer.
        stacked: The most elements that a layer has in stacks of experts.
        heads: The attention heads of a layer.
        outside: The weights that lie outside the layers, such as the embeddings.
        linear: The weights of the layers' plain matrices, which can be held in 4 bits.
        matrix_sides: The sum of rows + columns over the layers' matrices.
        short_sides: The sum of min(rows, columns) over them.
        squared_sides: The sum of rows**2 + columns**2 over them.
        adapters: The weights that LoRA of rank 1 adds.
        saved: About how many values a layer saves for backward, for each token: one for each
            input and output of its matrices.
    """

    parameters: int
    layers: int
    width: int
    vocabulary: int
    heads: int
    outside: int
    linear: int
    largest_layer: int
    largest_matrix: int
    stacked: int
    matrix_sides: int
    short_sides: int
    squared_sides: int
    adapters: int
    saved: int

    @classmethod
    def of(cls, model: Any) -> "ModelShapes":
        """Read the sizes from a model, which may be on the ``meta`` device."""
        layers = list(find_layers(model) or [model])
        by_layer = [[p for p in layer.parameters() if p.ndim > 1] for layer in layers]
        matrices = [(p.shape[:-2].numel(), *p.shape[-2:]) for layer in by_layer for p in layer]
        # A token passes through this many of a mixture's stacked experts.
        config = model.config.get_text_config()
        chosen = getattr(config, "num_experts_per_tok", None)
        chosen = chosen if isinstance(chosen, int) else 1
        sides = (
            sum(sum(p.shape[-2:]) * (chosen if p.ndim == 3 else 1) for p in x) for x in by_layer
        )
        vocabulary, width = model.get_input_embeddings().weight.shape
        parameters = sum(p.numel() for p in model.parameters())
        return cls(
            parameters=parameters,
            layers=len(layers),
            width=width,
            vocabulary=vocabulary,
            heads=getattr(config, "num_attention_heads", None) or 0,
            outside=parameters - sum(p.numel() for layer in layers for p in layer.parameters()),
            linear=sum(p.numel() for layer in by_layer for p in layer if p.ndim == 2),
            largest_layer=max(sum(p.numel() for p in layer.parameters()) for layer in layers),
            largest_matrix=max((n * rows * columns for n, rows, columns in matrices), default=0),
            stacked=max(sum(p.numel() for p in layer if p.ndim == 3) for layer in by_layer),
            matrix_sides=sum(n * (rows + columns) for n, rows, columns in matrices),
            short_sides=sum(n * min(rows, columns) for n, rows, columns in matrices),
            squared_sides=sum(rows**2 + columns**2 for _, rows, columns in matrices),
            adapters=count_adapter_weights(model, 1),
            saved=max(sides),
        )
