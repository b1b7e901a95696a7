"""Train every weight of a language model, as fast as its memory budget allows."""

from thalweg.finetune._api import finetune, preview
from thalweg.finetune._compare._api import compare_optimizers

__all__ = ["compare_optimizers", "finetune", "preview"]
