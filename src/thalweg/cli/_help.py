"""Fixes for the plain help of typer 0.20 (the version that Flower pins) under click 8.5."""

import inspect
from typing import Any, get_args

from typer.core import TyperCommand


class Command(TyperCommand):
    """A command whose help keeps the arguments' text and does not escape brackets.

    Under those versions the arguments' help is dropped, and brackets are escaped for Rich markup
    even though that is switched off.
    """

    def get_help(self, ctx: Any) -> str:
        """Return the help."""
        declared = inspect.signature(self.callback).parameters  # type: ignore[arg-type]
        param: Any
        for param in self.params:
            if param.param_type_name == "argument" and param.help is None:
                param.help = get_args(declared[param.name].annotation)[1].help
        return super().get_help(ctx).replace("\\[", "[")

    def get_short_help_str(self, limit: int = 45) -> str:
        """Return the help's whole first line, which the list of commands would cut short."""
        return inspect.cleandoc(self.help or "").partition("\n")[0]

    def format_arguments(self, ctx: Any, formatter: Any) -> None:
        """Write nothing, since typer lists the arguments together with the options."""
