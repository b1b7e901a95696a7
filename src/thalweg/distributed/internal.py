"""The names that other thalweg packages import from this one. They are not public API."""

from thalweg.distributed._extrapolation import Extrapolation, Replies, checked_alpha

__all__ = ["Extrapolation", "Replies", "checked_alpha"]
