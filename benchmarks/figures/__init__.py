"""The manual's figures, as Markdown made from the files in ``benchmarks/results/``.

There is one module for each method. Its ``result()`` stands on the method's page, and its other
functions in docs/measurements.md. Pages call them from cog blocks, which ``make figures`` fills.
Nothing here measures, or imports torch.
"""

from ._claims import claims, paper
from ._markdown import block, number, pick, ratio, relabel, span, spread, table
from ._saved import load

__all__ = [
    "block",
    "claims",
    "load",
    "number",
    "paper",
    "pick",
    "ratio",
    "relabel",
    "span",
    "spread",
    "table",
]
