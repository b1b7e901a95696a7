"""The options that are shared by the commands that read a table."""

from collections import deque
from typing import Annotated, Any

from typer import Option

from thalweg.cli._options import option

IdColumn = Annotated[str | None, option("A column of row labels, which is kept as text.", "NAME")]
TextColumns = Annotated[
    list[str] | None,
    option("A column to treat as text and not as data; repeatable.", "NAME"),
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether the file has a header row. [default: detected]"),
]
Separator = Annotated[
    str | None, option("The column separator: one of , ; | tab space. [default: detected]", "MARK")
]
Decimal = Annotated[str | None, option("The decimal mark: . or , [default: detected]", "MARK")]


def describe_stage(recent: deque[dict[str, Any]]) -> str:
    """Return the name of the current stage."""
    return recent[-1]["stage"]
