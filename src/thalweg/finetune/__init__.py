"""Train every weight of a language model in about the memory that 16-bit inference takes."""

from thalweg.finetune._api import finetune, preview
from thalweg.finetune._compare._api import compare_optimizers

__all__ = ["compare_optimizers", "finetune", "preview"]
