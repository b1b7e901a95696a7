"""Optimizers: memory-efficient, sharpness-aware, and regularized for embedding tables."""

from thalweg.optim._absignsgd import ABSignSGD
from thalweg.optim._align_sam import AlignSAM
from thalweg.optim._layerwise import LayerwiseSignSGD
from thalweg.optim._regularized import AdagradAR, AdamAR
from thalweg.optim._signum import Signum
from thalweg.optim._spectral import SpectralAdafactor

__all__ = [
    "ABSignSGD",
    "AdagradAR",
    "AdamAR",
    "AlignSAM",
    "LayerwiseSignSGD",
    "Signum",
    "SpectralAdafactor",
]
