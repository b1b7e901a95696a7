"""The options that more than one command has."""

from typing import Annotated, Any

from typer import Argument, Option


def option(text: str, metavar: str | None = None) -> Any:
    """Return an option that is named after its parameter."""
    return Option(help=text, metavar=metavar)


AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Model = Annotated[str, Argument(help="A hub name or a folder.")]
MaxLength = Annotated[
    int | None, option("Tokens a row. [default: the longest row; text: 1024]", "N")
]
Embeddings = Annotated[bool, option("Train the embeddings, final norm and head.")]
LoraRank = Annotated[int, option("For lora: the adapters' rank.", "N")]
Dtype = Annotated[
    str | None, option("float32, bfloat16 or float16. [default: the checkpoint's]", "NAME")
]
Device = Annotated[str, option("Such as cpu or cuda:1.", "NAME")]
PromptColumn = Annotated[str | None, option("The column of prompts.", "NAME")]
CompletionColumn = Annotated[str | None, option("The column of answers.", "NAME")]
TextColumn = Annotated[str | None, option("A column of plain text.", "NAME")]
Encoding = Annotated[str | None, option("The data's encoding, such as cp1251.", "NAME")]
ChatTemplate = Annotated[
    str | None, option("A Jinja file, or plain, in place of the model's template.", "FILE")
]
Force = Annotated[bool, Option("--force", help="Start afresh in a folder in use.")]
Replace = Annotated[bool, Option("--force", help="Write over existing results.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the model's own Python files run.")
]
