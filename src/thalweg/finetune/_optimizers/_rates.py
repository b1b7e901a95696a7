"""The learning rate: a first guess, its course over a run, and its share for each weight."""

import math
from typing import Any

import torch

from thalweg._torch import find_layers
from thalweg.finetune._model._quantised import dense

_SHORT_RUN_GAIN = 2.0
_WSD_DECAY = 0.2
_VOCABULARY_SHARE = 0.3
_LAST_OVER_FIRST = 0.6


def weight_scale(model: Any) -> float:
    """Return the median root mean square of the layers' matrices."""
    named = (find_layers(model) or model).named_parameters()
    matrices = (dense(p) for name, p in named if p.ndim > 1 and ".lora_" not in name)
    samples = (matrix.flatten()[:: max(1, matrix.numel() // 2**14) | 1] for matrix in matrices)
    return float(torch.stack([s.float().square().mean().sqrt().cpu() for s in samples]).median())


def starting_rate(calibration: tuple[float, int], scale: float, steps: int) -> float:
    """Return a first guess at the peak: ``c * scale * sqrt(calibration steps / steps)``.

    These optimizers move each weight by about the rate, whatever its gradient. So the rate must
    follow the weights' scale, and since the noise of the steps adds up as a random walk, it must
    fall with the root of their number.
    """
    rate, calibrated = calibration
    return float(f"{rate * scale * min(math.sqrt(calibrated / steps), _SHORT_RUN_GAIN):.2g}")


def rate_factor(done: float, step: float, scheduler: str = "linear", warmup: float = 0.03) -> float:
    """Return the share of the peak learning rate: a warm-up, and then the scheduler's decay.

    Args:
        done: The share of the run that lies before this step.
        step: The share that one step takes.
        scheduler: ``linear`` and ``cosine`` fall to zero from the end of the warm-up, ``wsd`` in a
            line over the last fifth of the run, and ``constant`` not at all.
        warmup: A share of the run, or from 1 on a number of steps.

    Example:
        >>> [round(rate_factor(i / 100, 1 / 100), 2) for i in (0, 1, 2, 50, 99)]
        [0.33, 0.67, 1.0, 0.52, 0.01]
    """
    share = warmup if warmup < 1 else warmup * step
    left = min(1.0, (1 - done) / (1 - share)) if share < 1 else 1.0
    decays = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2}
    decays |= {"wsd": (1 - done) / _WSD_DECAY, "constant": 1.0}
    return max(0.0, min(1.0, (done + step) / share if share else 1.0, decays[scheduler]))


def vocabulary_matrices(model: Any) -> dict[str, torch.nn.Parameter]:
    """Return the input embedding and the head by name; a tied pair counts once."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = {id(module.weight) for module in ends if module is not None}
    return {name: p for name, p in model.named_parameters() if id(p) in tables}


def vocabulary_shares(model: Any) -> dict[str, float]:
    """Return a sign optimizer's ``lr_scales`` for the vocabulary matrices.

    They get less: the head's gradient for a token that the data never uses is tiny, but a sign
    step is full size, and has the same sign step after step.
    """
    return dict.fromkeys(vocabulary_matrices(model), _VOCABULARY_SHARE)


def depth_shares(model: Any) -> dict[str, float]:
    """Return ``lr_scales`` that fall from the first layer to the last, which lowers the loss."""
    layers = list(find_layers(model) or [])
    heights = {
        id(parameter): (number + 0.5) / len(layers)
        for number, layer in enumerate(layers)
        for parameter in layer.parameters()
    }
    inside = ((name, heights[id(p)]) for name, p in model.named_parameters() if id(p) in heights)
    return {name: _LAST_OVER_FIRST ** (height - 0.5) for name, height in inside}
