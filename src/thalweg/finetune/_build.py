"""Loading a run's model, and giving it the strategy that its placement names."""

import contextlib
from typing import Any

import torch

from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._prepare import Prepared
from thalweg.finetune._model._load import ModelInfo, load_model
from thalweg.finetune._model._tokens import separate_untrained_tokens
from thalweg.finetune._notices import Notices
from thalweg.finetune._output._identity import weights_hash
from thalweg.finetune._planner._hardware import Hardware
from thalweg.finetune._planner._placement import Placement
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._strategies._distributed import DistContext, world_size
from thalweg.finetune._strategies._resident import Resident

_STRATEGIES = {"resident": Resident}


def resolve(
    config: FinetuneConfig, info: ModelInfo, data: Prepared, hardware: Hardware
) -> tuple[Recipe, Placement]:
    """Return what the run does, and how it does that here."""
    recipe = Recipe.of(config, data.train, world_size())
    return recipe, Placement.choose(recipe.config, hardware, recipe.workload(info, world_size()))


def load_source(
    config: FinetuneConfig,
    info: ModelInfo,
    data: Prepared,
    device: torch.device,
    version: int,
    notify: Notices,
) -> tuple[Any, str]:
    """Return the model as a plan of this version begins with it, and the source weights' hash."""
    model = load_model(config, info, device, notify, towers=version == 1)
    source = weights_hash(model, version)
    if version > 1:
        separate_untrained_tokens(model, info.tokenizer, data.trained_ids(), notify)
    return model, source


def build_strategy(
    model: Any, placement: Placement, dist: DistContext, notify: Notices, held: contextlib.ExitStack
) -> Strategy:
    """Return the strategy for a loaded model. ``held`` undoes its hooks when the run ends."""
    return _STRATEGIES[placement.strategy](model, placement, dist, notify, held)
