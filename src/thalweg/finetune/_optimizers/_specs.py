"""The optimizers of ``--optimizer``. Nothing else in a run tests an optimizer's name."""

from typing import Any

from thalweg.finetune._config import DEFAULT_OPTIMIZER, FinetuneConfig
from thalweg.finetune._model._lora import add_adapters, import_peft, merge_adapters
from thalweg.finetune._notices import Notices
from thalweg.finetune._optimizers._adamw import RoundedAdamW
from thalweg.finetune._optimizers._rates import depth_shares, vocabulary_matrices, vocabulary_shares
from thalweg.finetune._optimizers._spec import Attached, OptimizerMemory, OptimizerSpec
from thalweg.finetune._planner._shapes import ModelShapes
from thalweg.optim import ABSignSGD, LayerwiseSignSGD, SpectralAdafactor
from thalweg.optim.internal import RANK, Schedule, split_blocks

# Under layerwise, the embeddings and the LM head are updated once in this many steps. Rebuilding
# their gradient takes a tenth of a step, and updating them every time does not lower the held-out
# loss.
_VOCABULARY_PERIOD = 4
_DEPTH_BIAS = 10.0


def _shared(config: FinetuneConfig) -> dict[str, Any]:
    """Return the options that all the optimizers of ``thalweg.optim`` take."""
    return {name: getattr(config, name) for name in ("embeddings", "weight_decay", "seed")}


def _spectral(model: Any, config: FinetuneConfig, version: int) -> Attached:
    optimizer = SpectralAdafactor(model, **_shared(config))
    return Attached(optimizer, finish=optimizer.close)


def _spectral_memory(shapes: ModelShapes, config: FinetuneConfig, held: int) -> OptimizerMemory:
    state = 4 * (shapes.matrix_sides + 2 * shapes.vocabulary) + 2 * RANK * shapes.short_sides
    transient = 3 * 4 * shapes.largest_matrix
    return OptimizerMemory(state, transient, shapes.parameters * held + state)


def _layerwise(model: Any, config: FinetuneConfig, version: int) -> Attached:
    shares = vocabulary_shares(model) | depth_shares(model)
    optimizer = LayerwiseSignSGD(model, lr_scales=shares, reduce=config.reduce, **_shared(config))
    rare = list(vocabulary_matrices(model).values()) if config.embeddings else []

    def before_step(step: int) -> None:
        for matrix in rare:
            matrix.requires_grad_(step % _VOCABULARY_PERIOD == 0)

    return Attached(optimizer, before_step, optimizer.close)


def _layerwise_memory(shapes: ModelShapes, config: FinetuneConfig, held: int) -> OptimizerMemory:
    return OptimizerMemory(0, 3 * 4 * shapes.largest_matrix, shapes.parameters * held)


def _absignsgd(model: Any, config: FinetuneConfig, version: int) -> Attached:
    optimizer = ABSignSGD(
        model,
        order=config.order,
        depth_bias=_DEPTH_BIAS,
        lr_scales=vocabulary_shares(model),
        reduce=config.reduce,
        **_shared(config),
    )
    return Attached(optimizer, finish=optimizer.close)


def _absignsgd_memory(shapes: ModelShapes, config: FinetuneConfig, held: int) -> OptimizerMemory:
    transient = 3 * 4 * shapes.largest_matrix + shapes.largest_layer * held
    return OptimizerMemory(0, transient, shapes.parameters * held)


def _resolve_order(
    config: FinetuneConfig, model: Any, steps: int, notify: Notices
) -> dict[str, Any]:
    """Take the cyclic order if the run is too short for the depth order to reach every block."""
    blocks, order = len(split_blocks(model, embeddings=config.embeddings)), config.order
    schedule, needed = Schedule(blocks, "depth", _DEPTH_BIAS, config.seed), 1
    while schedule.advance() != 0:
        needed += 1
    if order == "depth" and steps < needed:
        notify(f"Using --order cyclic: depth needs {needed} steps to reach all {blocks} blocks.")
        order = "cyclic"
    if steps < blocks:
        notify(f"A step trains one of {blocks} blocks, so {steps} steps leave some untrained.")
    return {"order": order}


def _trainable_by_adamw(model: Any, config: FinetuneConfig) -> RoundedAdamW:
    trainable = (p for p in model.parameters() if p.requires_grad)
    return RoundedAdamW(trainable, 0.0, seed=config.seed, weight_decay=config.weight_decay)


def _adamw(model: Any, config: FinetuneConfig, version: int) -> Attached:
    trained = {
        name for block in split_blocks(model, embeddings=config.embeddings) for name in block
    }
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trained)
    return Attached(_trainable_by_adamw(model, config))


def _adamw_memory(shapes: ModelShapes, config: FinetuneConfig, held: int) -> OptimizerMemory:
    # In memory these are the gradients and two moments; in a checkpoint, the weights and the
    # moments.
    state = shapes.parameters * (held + 8)
    grams = 4 * shapes.squared_sides if config.instant else 0
    return OptimizerMemory(state + grams, 2 * 4 * shapes.vocabulary * shapes.width, state)


def _lora(model: Any, config: FinetuneConfig, version: int) -> Attached:
    # Version 1 left stacked experts frozen, and its checkpoints have no adapters for them.
    rank, alpha = config.lora_rank, config.lora_alpha
    wrapper = add_adapters(model, rank, config.seed, alpha=alpha, experts=version > 1)
    optimizer = _trainable_by_adamw(model, config)
    return Attached(optimizer, finish=lambda: merge_adapters(wrapper, config.seed))


def _lora_memory(shapes: ModelShapes, config: FinetuneConfig, held: int) -> OptimizerMemory:
    adapters = config.lora_rank * shapes.adapters
    # A layer computes with a copy of its experts, to which their adapters are added.
    experts = shapes.stacked * held
    # A 4-bit matrix is unpacked for each product, and for the result also has its adapter added.
    transient = (12 if config.load_in_4bit else 4) * shapes.largest_matrix
    return OptimizerMemory(16 * adapters, transient, 12 * adapters, experts)


# docs/finetune.md says where the learning rates come from, and docs/measurements.md those for
# pairs: the highest that leave general text nearly unharmed.
SPECS = {
    "spectral": OptimizerSpec(
        _spectral,
        _spectral_memory,
        in_backward=True,
        needs_ddp=False,
        clips=False,
        takes_signs=False,
        trains_embeddings=True,
        step_cost=3.3,
        rate=(1.5e-3, 100),
        rate_for_pairs=(1.6e-3, 16),
        rate_width=768,
        boosts=True,
        strategies=("resident", "streamed", "sharded"),
    ),
    "layerwise": OptimizerSpec(
        _layerwise,
        _layerwise_memory,
        in_backward=True,
        needs_ddp=False,
        clips=False,
        takes_signs=True,
        trains_embeddings=True,
        step_cost=2.9,
        rate=(7e-4, 100),
        rate_for_pairs=(7.8e-4, 16),
    ),
    "absignsgd": OptimizerSpec(
        _absignsgd,
        _absignsgd_memory,
        in_backward=False,
        needs_ddp=False,
        clips=False,
        takes_signs=True,
        trains_embeddings=True,
        step_cost=1.5,
        rate=(7e-3, 100),
        rate_for_pairs=(2.3e-3, 16),
        resolve=_resolve_order,
    ),
    "lora": OptimizerSpec(
        _lora,
        _lora_memory,
        in_backward=False,
        needs_ddp=True,
        clips=True,
        takes_signs=False,
        trains_embeddings=False,
        step_cost=2.3,
        rate=(8.5e-3, 150),
        rate_for_pairs=(1e-2, 16),
        moves_weights=False,
        strategies=("resident", "streamed"),
        require=import_peft,
    ),
    "adamw": OptimizerSpec(
        _adamw,
        _adamw_memory,
        in_backward=False,
        needs_ddp=True,
        clips=True,
        takes_signs=False,
        trains_embeddings=True,
        step_cost=3.1,
        rate=(7e-4, 50),
        rate_for_pairs=(4.7e-4, 16),
    ),
}


def spec_of(config: FinetuneConfig) -> OptimizerSpec:
    """Return the optimizer that a run asks for."""
    return SPECS[config.optimizer or DEFAULT_OPTIMIZER]
