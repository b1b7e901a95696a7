"""``thalweg sparsify``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from thalweg._plaintext import columns as aligned
from thalweg.cli import _options as shared
from thalweg.cli import _tables as table
from thalweg.cli._options import option
from thalweg.cli._progress import progress_display
from thalweg.cli._terminal import OUT, print_json, running, safe

# For each pass: its label, and the start and length of its part of the progress bar.
_PASSES = {"labels": ("numbering the nodes", 0.0, 0.35), "edges": ("sparsifying", 0.35, 0.6)}
_SHOWN_LABELS = 10


def command(
    source: Annotated[
        Path,
        Argument(
            metavar="IN",
            help="The graph: SNAP, CSV, MatrixMarket, hMETIS or HIF, plain or compressed.",
        ),
    ],
    target: Annotated[
        Path,
        Argument(
            metavar="OUT",
            help="The file to write, in the same format; may end in .gz, .xz, .bz2 or .zst.",
        ),
    ],
    *,
    epsilon: Annotated[float | None, option("The error to aim for, such as 0.5.", "E")] = None,
    budget: Annotated[
        int | None, option("In place of --epsilon: the most edges to keep.", "B")
    ] = None,
    clusters: Annotated[
        int | None,
        option(
            "In place of --epsilon: the number of clusters to preserve, which sets the size.", "K"
        ),
    ] = None,
    window: Annotated[int | None, option("Use only the last W edges.", "W")] = None,
    min_cut: Annotated[bool, Option("--min-cut", help="Also find a graph's minimum cut.")] = False,
    seed: Annotated[int, option("The random seed for sampling edges.", "N")] = 0,
    as_json: shared.AsJson = False,
    force: shared.Replace = False,
    round_weights: Annotated[
        float | None, option("Write the weights times K, as whole numbers.", "K")
    ] = None,
    format: Annotated[
        str | None,
        option("The file format: snap, csv, mtx, hmetis or hif. [default: detected]", "NAME"),
    ] = None,
    encoding: shared.Encoding = None,
    separator: Annotated[
        str | None,
        option("The column separator: a character, tab or space. [default: detected]", "MARK"),
    ] = None,
    header: table.Header = None,
    columns: Annotated[
        str | None,
        option(
            "The columns of an edge's two nodes and any weight, by name or number from 1.",
            "U,V[,W]",
        ),
    ] = None,
    decimal: table.Decimal = None,
) -> None:
    """Shrink a graph or a hypergraph, and keep its cuts and its spectrum.

    It streams the file in fixed memory, and keeps 4 / E^2 edges for each node, so it helps where
    the mean degree is well above 30. The weights of repeated edges are summed, so a list that has
    each edge in both directions doubles every weight.

    \b
    Example:
      thalweg sparsify edges.txt.gz sparse.txt --epsilon 0.5
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    options: dict[str, Any] = {"epsilon": epsilon, "budget": budget, "window": window, "seed": seed}
    options |= {"format": format, "encoding": encoding, "separator": separator, "header": header}
    with running(resumes=False), progress_display(table.describe_stage) as show:
        from thalweg.sparsify.internal import sparsify_file

        def report(step: dict[str, Any]) -> None:
            words, begin, length = _PASSES[step["stage"]]
            show({"done": begin + length * step["done"], "stage": words})

        options |= {"clusters": clusters, "columns": columns, "decimal": decimal, "on_step": report}
        figures = sparsify_file(
            source, target, options, min_cut=min_cut, force=force, round_weights=round_weights
        )
        show({"done": 1.0, "stage": "written"})
    if as_json:
        print_json(figures)
    else:
        OUT.print(safe(_summary(figures)))


def _summary(figures: dict[str, Any]) -> str:
    rows = [
        (name.replace("_", " "), f"{figures[name]:,}")
        for name in ("nodes", "edges_in", "edges_out")
    ]
    rows.append(("estimated error", f"{figures['error_estimate']:.3g}"))
    if count := figures.get("resolved_clusters"):
        none = "none: for spectral clustering, pass --clusters K"
        rows.append(("clusters resolved", f"at least {count}" if count > 1 else none))
    if cut := figures.get("min_cut"):
        more = len(cut["side"]) - _SHOWN_LABELS
        side = ", ".join(map(str, cut["side"][:_SHOWN_LABELS]))
        rows.append(("min cut", f"{cut['value']:.6g}"))
        rows.append(
            ("its smaller side", f"{side} and {more:,} more (see --json)" if more > 0 else side)
        )
    return aligned(rows)
