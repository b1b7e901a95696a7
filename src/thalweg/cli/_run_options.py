"""The flags of a fine-tuning run, made from its declared options."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar

from typer import Option

from thalweg.finetune._config import FIELDS, flag, spell_out

_Command = TypeVar("_Command", bound=Callable[..., None])


def with_run_options(
    names: Iterable[str], helps: Mapping[str, str] | None = None
) -> Callable[[_Command], _Command]:
    """Give a command these options as flags, which it receives in its ``**options``."""

    def declare(parameter: inspect.Parameter) -> inspect.Parameter:
        if parameter.annotation is not parameter.empty:
            return parameter
        field = FIELDS[parameter.name]
        text = (helps or {}).get(field.name, field.metadata["help"])
        # A switch that is off by default needs no --no- form.
        spelling = [flag(field.name)] if field.default is False else []
        option = Option(*spelling, help=text, metavar=field.metadata["metavar"])
        kind: Any = str if "auto" in field.metadata else field.type
        return parameter.replace(annotation=Annotated[kind, option])

    def decorate(command: _Command) -> _Command:
        signature = spell_out(command, names)
        parameters = [declare(parameter) for parameter in signature.parameters.values()]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
