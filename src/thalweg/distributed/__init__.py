"""Distributed training with compressed gradients, and federated training in few rounds."""

from thalweg.distributed._clients import LeastSquaresClient, SmoothClient
from thalweg.distributed._compressors import RandK, ScaledSign, TopK
from thalweg.distributed._econtrol import EControl
from thalweg.distributed._fedexprox import FedExProx
from thalweg.distributed._gamma import GammaPlan, plan_gamma
from thalweg.distributed._hook import GradientCompression
from thalweg.distributed._prox import L1, Ball, Box, GroupLasso
from thalweg.distributed._vote import majority_vote

__all__ = [
    "L1",
    "Ball",
    "Box",
    "EControl",
    "FedExProx",
    "GammaPlan",
    "GradientCompression",
    "GroupLasso",
    "LeastSquaresClient",
    "RandK",
    "ScaledSign",
    "SmoothClient",
    "TopK",
    "majority_vote",
    "plan_gamma",
]
