"""What thalweg's other packages use of this one. It is no part of the public API."""

from thalweg.neighbors._files import search_file

__all__ = ["search_file"]
