"""Diffusion models on little data: adversarial samples (WILD-Diffusion), and copy metrics."""

from thalweg.diffusion._ascent import worst_case
from thalweg.diffusion._dataset import WildDataset
from thalweg.diffusion._loss import denoising_loss
from thalweg.diffusion._metrics import copy_rate, frechet_distance

__all__ = ["WildDataset", "copy_rate", "denoising_loss", "frechet_distance", "worst_case"]
