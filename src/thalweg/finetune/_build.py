"""Load a run's model, and build the strategy (resident, streamed or sharded) that trains it."""

import contextlib
from typing import Any

import torch

from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._prepare import Prepared
from thalweg.finetune._model._load import ModelInfo, load_model
from thalweg.finetune._model._mapped import load_into_file, meta_model
from thalweg.finetune._model._tokens import separate_untrained_tokens
from thalweg.finetune._notices import Notices
from thalweg.finetune._output._identity import weights_hash
from thalweg.finetune._planner._hardware import Hardware
from thalweg.finetune._planner._placement import Placement
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._strategies._distributed import DistContext, world_size
from thalweg.finetune._strategies._resident import Resident
from thalweg.finetune._strategies._sharded import Sharded
from thalweg.finetune._strategies._streamed import Streamed

_STRATEGIES = {"resident": Resident, "streamed": Streamed, "sharded": Sharded}


def resolve(
    config: FinetuneConfig, info: ModelInfo, data: Prepared, hardware: Hardware
) -> tuple[Recipe, Placement]:
    """Return the recipe (batches and steps) and the placement (memory layout) for this machine."""
    weights = sum(parameter.numel() for parameter in info.skeleton.parameters())
    recipe = Recipe.of(config, data.train, world_size(), weights)
    return recipe, Placement.choose(recipe.config, hardware, recipe.workload(info, world_size()))


def load_placed(
    placement: Placement,
    info: ModelInfo,
    device: torch.device,
    notify: Notices,
    held: contextlib.ExitStack,
    *,
    towers: bool = False,
) -> Any:
    """Return the model as it is stored, with its weights where the strategy wants them."""
    if placement.in_file:
        return load_into_file(placement.config, info, notify, held, towers=towers)
    place = torch.device("cpu") if placement.moves_layers else device
    return load_model(placement.config, info, place, notify, towers=towers)


def load_source(
    placement: Placement,
    info: ModelInfo,
    data: Prepared,
    device: torch.device,
    version: int,
    dist: DistContext,
    notify: Notices,
    held: contextlib.ExitStack,
) -> tuple[Any, str]:
    """Return the initial model for a plan of this version, and the hash of the source weights."""
    config, towers, models = placement.config, version == 1, []

    def load() -> tuple[str, torch.dtype]:
        model = load_placed(placement, info, device, notify, held, towers=towers)
        source = weights_hash(model, version)
        if version > 1:
            separate_untrained_tokens(model, info.tokenizer, data.trained_ids(), notify)
        models.append(model)
        return source, model.dtype

    # For the sharded strategy, only rank 0 loads the weights.
    source, dtype = dist.run_on_main(load) if placement.strategy == "sharded" else load()
    model = models.pop() if models else meta_model(config, info, dtype, notify, towers=towers)
    return model, source


def build_strategy(
    model: Any,
    device: torch.device,
    placement: Placement,
    dist: DistContext,
    notify: Notices,
    held: contextlib.ExitStack,
) -> Strategy:
    """Return the strategy for a loaded model. ``held`` undoes its hooks when the run ends."""
    return _STRATEGIES[placement.strategy](model, device, placement, dist, notify, held)
