"""``thalweg neighbors``."""

from typing import Annotated, Any

from typer import Argument, Option

from thalweg._plaintext import columns
from thalweg.cli import _tables as table
from thalweg.cli._options import AsJson, Encoding, Replace, option
from thalweg.cli._progress import progress_display
from thalweg.cli._terminal import OUT, print_json, running, safe

_TRUST = {
    "recoverable": "yes",
    "partial": "in part",
    "unrecoverable": "no",
}


def command(
    data: Annotated[str, Argument(help="A table or a .npy file, with a row for each item.")],
    out: Annotated[str, Argument(help="The CSV to write: query,rank,neighbor,distance.")],
    *,
    queries: Annotated[
        str | None,
        option(
            "A file of query rows. [default: each row of DATA, searched among the others]", "FILE"
        ),
    ] = None,
    k: Annotated[
        int,
        Option("-k", "--neighbors", help="The number of neighbours for each query.", metavar="N"),
    ] = 5,
    id_column: table.IdColumn = None,
    rank: Annotated[
        int | None, option("The number of principal directions to keep. [default: estimated]", "N")
    ] = None,
    noise: Annotated[
        float | None,
        option("The standard deviation of the noise; 0 for clean data. [default: estimated]", "X"),
    ] = None,
    method: Annotated[
        str, option("The denoising method: shrink, project or split.", "NAME")
    ] = "shrink",
    seed: Annotated[
        int, option("The random seed for the diagnosis and for --method split.", "N")
    ] = 0,
    text_column: table.TextColumns = None,
    header: table.Header = None,
    separator: table.Separator = None,
    decimal: table.Decimal = None,
    encoding: Encoding = None,
    force: Replace = False,
    as_json: AsJson = False,
) -> None:
    """Find each row's nearest neighbours in noisy data, and whether they can be trusted.

    The noise must be about equal in all columns. Rows are numbered from 0, unless --id-column
    labels them. A .npy file may be larger than RAM.

    \b
    Example:
      thalweg neighbors spectra.csv neighbors.csv --id-column sample -k 10
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    from thalweg._io.arrays import Reading
    from thalweg.neighbors.internal import search_file

    given = {"n_neighbors": k, "rank": rank, "noise": noise, "method": method, "random_state": seed}
    with running(resumes=False), progress_display(table.describe_stage) as show:
        result = search_file(
            data,
            out,
            queries=queries,
            options={name: value for name, value in given.items() if value is not None},
            reading=Reading(id_column, tuple(text_column or ()), header, separator, decimal),
            encoding=encoding,
            force=force,
            on_step=show,
        )
    if as_json:
        print_json(result)
    else:
        OUT.print(safe(_summary(result)))


def _summary(result: dict[str, Any]) -> str:
    if result["expected_recall"] is None:
        noise, trust = "none found", "as far as the data is clean (no_noise_floor)"
    else:
        noise = f"{result['noise']:.3g} in each cell"
        trust = (
            f"{_TRUST[result['regime']]} ({result['regime']}): about "
            f"{result['expected_recall']:.0%} of the first answers are the clean data's nearest"
        )
    return columns(
        [
            ("Data", f"{result['rows']:,} rows, {result['columns']:,} columns"),
            ("Rank", result["rank"]),
            ("Noise", noise),
            ("Trust", trust),
            ("Wrote", f"{result['out']}: {result['k']} for each of {result['queries']:,} queries"),
        ]
    )
