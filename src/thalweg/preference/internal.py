"""The names that other thalweg packages import from this one. They are not public API."""

from thalweg.preference._census import Census, describe_counts, digest
from thalweg.preference._loss import DEFAULT_MARGIN, check_options
from thalweg.preference._pairs import NAMED, NUMBERED, Judged, judge, judge_row, layout_of

__all__ = [
    "DEFAULT_MARGIN",
    "NAMED",
    "NUMBERED",
    "Census",
    "Judged",
    "check_options",
    "describe_counts",
    "digest",
    "judge",
    "judge_row",
    "layout_of",
]
