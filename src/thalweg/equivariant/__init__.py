"""Networks that are exactly equivariant to a permutation group, and what they can tell apart."""

from thalweg.equivariant._action import Action
from thalweg.equivariant._linear import EquivariantLinear
from thalweg.equivariant._network import EquivariantMLP
from thalweg.equivariant._separation import Separation, separation

__all__ = ["Action", "EquivariantLinear", "EquivariantMLP", "Separation", "separation"]
