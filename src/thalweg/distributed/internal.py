"""What thalweg's other packages use of this one. It is no part of the public API."""

from thalweg.distributed._extrapolation import Extrapolation, Replies, checked_alpha

__all__ = ["Extrapolation", "Replies", "checked_alpha"]
