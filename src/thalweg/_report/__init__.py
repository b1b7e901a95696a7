"""Self-contained HTML pages with plots. All text is escaped, and nothing is fetched."""

from thalweg._report._page import (
    Badge,
    Block,
    Card,
    Code,
    Facts,
    Grid,
    Notes,
    Paragraph,
    Picture,
    Section,
    Table,
    drawn,
    write_page,
)
from thalweg._report._plots import Bars, Intervals, Lines, Series, check_picture, save_picture

__all__ = [
    "Badge",
    "Bars",
    "Block",
    "Card",
    "Code",
    "Facts",
    "Grid",
    "Intervals",
    "Lines",
    "Notes",
    "Paragraph",
    "Picture",
    "Section",
    "Series",
    "Table",
    "check_picture",
    "drawn",
    "save_picture",
    "write_page",
]
