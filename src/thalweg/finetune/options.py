"""A run's options, for the commands. This loads no heavy library, and is not public API."""

from thalweg.finetune._compare._api import SHARED_OPTIONS
from thalweg.finetune._config import FIELDS, OPTIMIZERS, flag, spell_out
from thalweg.finetune._evaluate._api import EVALUATE_OPTIONS
from thalweg.finetune._serve._api import EXPORT_OPTIONS, model_config

__all__ = [
    "EVALUATE_OPTIONS",
    "EXPORT_OPTIONS",
    "FIELDS",
    "OPTIMIZERS",
    "SHARED_OPTIONS",
    "flag",
    "model_config",
    "spell_out",
]
