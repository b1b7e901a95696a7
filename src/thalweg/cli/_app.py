"""The root of the ``thalweg`` command, which registers every subcommand."""

from typing import Annotated

import typer

from thalweg import __version__
from thalweg.cli import (
    _chat,
    _compare,
    _complete,
    _evaluate,
    _evolve,
    _export,
    _finetune,
    _neighbors,
    _plan,
    _sparsify,
    _verify,
)
from thalweg.cli._help import Command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("finetune", cls=Command, no_args_is_help=True)(_finetune.command)
app.command("evaluate", cls=Command, no_args_is_help=True)(_evaluate.command)
app.command("chat", cls=Command, no_args_is_help=True)(_chat.command)
app.command("export", cls=Command, no_args_is_help=True)(_export.command)
app.command("compare", cls=Command, no_args_is_help=True)(_compare.command)
app.command("verify", cls=Command)(_verify.command)
app.add_typer(_plan.app, name="plan")
app.command("sparsify", cls=Command, no_args_is_help=True)(_sparsify.command)
app.command("neighbors", cls=Command, no_args_is_help=True)(_neighbors.command)
app.command("complete", cls=Command, no_args_is_help=True)(_complete.command)
app.command("evolve", cls=Command, no_args_is_help=True)(_evolve.command)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"thalweg {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Train leaner, and know what helps.

    Example: thalweg finetune HuggingFaceTB/SmolLM2-135M-Instruct rows.jsonl --out tuned
    """


def main() -> None:
    """Run the command line."""
    app(prog_name="thalweg")
