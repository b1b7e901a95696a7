"""Train every weight of a language model as fast as its memory allows, then score and export it."""

from thalweg.finetune._api import finetune, preview
from thalweg.finetune._compare._api import compare_optimizers
from thalweg.finetune._evaluate._api import evaluate
from thalweg.finetune._serve._api import export

__all__ = ["compare_optimizers", "evaluate", "export", "finetune", "preview"]
