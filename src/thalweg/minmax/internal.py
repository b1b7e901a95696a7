"""What thalweg's other packages use of this one. It is no part of the public API."""

from thalweg.minmax._solver import extrapolate

__all__ = ["extrapolate"]
