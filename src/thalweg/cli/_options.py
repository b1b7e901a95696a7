"""The options that more than one command has."""

from typing import Annotated, Any

from typer import Argument, Option


def option(text: str, metavar: str | None = None) -> Any:
    """Return an option that is named after its parameter."""
    return Option(help=text, metavar=metavar)


AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Model = Annotated[str, Argument(help="A model's name on the Hugging Face Hub, or its folder.")]
Encoding = Annotated[str | None, option("The data's text encoding, such as cp1251.", "NAME")]
Force = Annotated[
    bool, Option("--force", help="Start a new run even if the output folder is not empty.")
]
Replace = Annotated[bool, Option("--force", help="Write over existing results.")]
