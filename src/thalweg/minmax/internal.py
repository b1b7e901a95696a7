"""The names that other thalweg packages import from this one. They are not public API."""

from thalweg.minmax._solver import extrapolate

__all__ = ["extrapolate"]
