"""What thalweg's other packages use of this one. It is no part of the public API."""

from thalweg.lm._head import TILE

__all__ = ["TILE"]
