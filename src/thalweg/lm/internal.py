"""The names that other thalweg packages import from this one. They are not public API."""

from thalweg.lm._head import TILE

__all__ = ["TILE"]
