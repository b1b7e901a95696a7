"""``thalweg verify``."""

import textwrap
from typing import Annotated, Any

from rich.text import Text
from typer import Argument, Exit, Option

from thalweg._plaintext import columns, duration
from thalweg.cli._options import AsJson, Replace, option
from thalweg.cli._terminal import OUT, print_json, running, safe
from thalweg.verify import list_papers, verify

_STYLES = {"holds": "bold blue", "not shown": "bold yellow", "not tested": "bold"}
_INDENT = 14


def command(
    names: Annotated[
        list[str] | None, Argument(help="The papers to check. [default: all]", metavar="[NAME]...")
    ] = None,
    *,
    only_list: Annotated[bool, Option("--list", help="List the papers, and run nothing.")] = False,
    as_json: AsJson = False,
    report: Annotated[
        str | None, option("Also write an HTML report that opens offline.", "FILE")
    ] = None,
    full: Annotated[
        bool, Option("--full", help="Use more seeds, full hyperparameter grids and longer runs.")
    ] = False,
    force: Replace = False,
) -> None:
    """Check the papers' claims on this machine, in about a minute a paper.

    Each claim gets the verdict "holds", "not shown" or "not tested", by a rule that is fixed
    beforehand. The exit code is 0 for all three. Real data sets are used if THALWEG_DATA names
    their folder, and built-in data otherwise.

    \b
    Example:
      thalweg verify absignsgd --report verify.html
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    if only_list:
        titles = list_papers()
        listed = {"papers": [{"name": name, "title": title} for name, title in titles.items()]}
        if as_json:
            print_json(listed)
        else:
            print(columns(list(titles.items())))
        return
    with running(resumes=False):
        show = None if as_json else _print_paper
        result = verify(names or None, full=full, report=report, force=force, on_paper=show)
    if as_json:
        print_json(result)
    if any(paper["error"] for paper in result["papers"]):
        raise Exit(1)


def _print_paper(paper: dict[str, Any]) -> None:
    def wrapped(text: str, indent: int) -> Text:
        lines = textwrap.wrap(text, max(30, min(OUT.width, 100) - indent))
        return safe(("\n" + " " * indent).join(lines))

    OUT.print(safe(f"{paper['name']} ({duration(paper['seconds'])})", "bold"))
    for claim in paper["claims"]:
        verdict = (f"  {claim['verdict']}".ljust(_INDENT), _STYLES[claim["verdict"]])
        OUT.print(Text.assemble(verdict, wrapped(claim["claim"], _INDENT)))
        for name in ("measured", "paper"):
            line = wrapped(f"{name.title()}: {claim[name]}", _INDENT)
            OUT.print(Text.assemble(" " * _INDENT, line, style="dim" if name == "paper" else ""))
    if paper["scale"]:
        OUT.print(Text.assemble("  Scale".ljust(_INDENT), wrapped(paper["scale"], _INDENT)))
    OUT.print()
