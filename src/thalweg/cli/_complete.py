"""``thalweg complete``."""

from typing import Annotated, Any

from typer import Argument

from thalweg._plaintext import columns
from thalweg.cli import _tables as table
from thalweg.cli._options import AsJson, Encoding, Replace, option
from thalweg.cli._progress import progress_display
from thalweg.cli._terminal import OUT, print_json, running, safe

_SHOWN = 20


def command(
    data: Annotated[
        str, Argument(help="A table or a .npy file with missing values.", metavar="IN")
    ],
    out: Annotated[str, Argument(help="The file to write, in the same format.")],
    *,
    id_column: table.IdColumn = None,
    depth: Annotated[
        int, option("The number of matrix factors; 2 gives the nuclear norm.", "N")
    ] = 3,
    max_rank: Annotated[int, option("The highest rank to fit.", "N")] = 30,
    seed: Annotated[int, option("The random seed, which picks the held-out cells.", "N")] = 0,
    missing: Annotated[
        list[str] | None,
        option("Another marker of a missing value, such as ? or -999; repeatable.", "TEXT"),
    ] = None,
    text_column: table.TextColumns = None,
    header: table.Header = None,
    separator: table.Separator = None,
    decimal: table.Decimal = None,
    encoding: Encoding = None,
    force: Replace = False,
    as_json: AsJson = False,
) -> None:
    """Fill the missing values in a table of numbers and categories, and measure the error.

    A missing value is an empty cell, NA, NaN or null. Columns may be in any units. Ids, free text,
    any --text-column and every cell that has a value are written unchanged.

    \b
    Example:
      thalweg complete survey.csv filled.csv --id-column respondent
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    from thalweg._io.arrays import Reading
    from thalweg.completion.internal import complete_file

    texts, gaps = tuple(text_column or ()), tuple(missing or ())
    with running(resumes=False), progress_display(table.describe_stage) as show:
        result = complete_file(
            data,
            out,
            options={"depth": depth, "max_rank": max_rank, "random_state": seed},
            reading=Reading(id_column, texts, header, separator, decimal, gaps),
            encoding=encoding,
            force=force,
            on_step=show,
        )
    if as_json:
        print_json(result)
    else:
        OUT.print(safe(_summary(result)))


def _summary(result: dict[str, Any]) -> str:
    error = "not measured: too few cells to hold any out"
    if result["held_out"]:
        error = (
            f"{result['error']:.3g} on {result['held_out']:,} held-out cells, against "
            f"{result['mean_error']:.3g} for column means (RMSE, in column deviations)"
        )
        if result["error"] >= result["mean_error"]:
            error += ": no better"
    kinds = [one["kind"] for one in result["columns"]]
    data = f"{result['rows']:,} rows, {kinds.count('number'):,} columns of numbers"
    if "category" in kinds:
        data += f" and {kinds.count('category'):,} of categories"
    facts = [
        ("Data", data),
        *([("Text", ", ".join(result["text_columns"][:_SHOWN]))] if result["text_columns"] else []),
        ("Rank", result["rank"]),
        ("Error", error),
        ("Wrote", f"{result['out']}: {result['filled']:,} gaps filled"),
    ]
    rows = [
        (one["name"][:40], f"{one['filled']:,}", _figure(one, "error"), _figure(one, "mean_error"))
        for one in result["columns"]
        if one["filled"]
    ]
    header = ("column", "filled", "held-out RMSE", "with its mean or mode")
    detail = f"\n\n{columns([header, *rows])}" if 0 < len(rows) <= _SHOWN else ""
    return columns(facts) + detail


def _figure(column: dict[str, Any], name: str) -> str:
    if (value := column[name]) is None:
        return "-"
    return f"{value:.0%} wrong" if column["kind"] == "category" else f"{value:.4g}"
