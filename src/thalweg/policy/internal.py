"""What thalweg's other packages use of this one. It is no part of the public API."""

from thalweg.policy._history import money
from thalweg.policy._page import figure
from thalweg.policy._providers import connect, worded_errors
from thalweg.policy._selection import fittest

__all__ = ["connect", "figure", "fittest", "money", "worded_errors"]
