"""What thalweg's other packages use of this one. It is no part of the public API."""

from thalweg.compare._ledger import JOURNAL, Ledger
from thalweg.compare._protocol import Protocol
from thalweg.compare._space import describe
from thalweg.compare._statistics import draw_seeds, paired_interval
from thalweg.compare._view import View

__all__ = ["JOURNAL", "Ledger", "Protocol", "View", "describe", "draw_seeds", "paired_interval"]
