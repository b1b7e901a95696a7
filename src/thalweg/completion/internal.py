"""What thalweg's other packages use of this one. It is no part of the public API."""

from thalweg.completion._files import complete_file

__all__ = ["complete_file"]
