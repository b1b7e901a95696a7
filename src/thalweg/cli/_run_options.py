"""The flags of a fine-tuning run, made from its declared options."""

import inspect
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Context, Option

from thalweg.errors import InputError
from thalweg.finetune.options import FIELDS, flag, spell_out

_Command = TypeVar("_Command", bound=Callable[..., None])
# Without these, evaluate could read other columns than the run trained on.
_READING = ("prompt_column", "completion_column", "text_column", "encoding")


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
        # A list is given with commas.
        kind = str | None if "several" in field.metadata else kind
        return parameter.replace(annotation=Annotated[kind, option])

    def decorate(command: _Command) -> _Command:
        signature = spell_out(command, names)
        parameters = [declare(parameter) for parameter in signature.parameters.values()]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def with_config_file(context: Context, path: str | None, values: dict[str, Any]) -> dict[str, Any]:
    """Return a command's options, with those of a YAML file in place of the defaults."""
    if path is not None:
        from thalweg.finetune.internal import with_file

        sources = {name: context.get_parameter_source(name) for name in values}
        typed = [name for name, source in sources.items() if source and source.name != "DEFAULT"]
        flags = {name: values[name] for name in typed if values[name] is not None}
        unset = dict.fromkeys(("model", "data"))
        values = values | unset | with_file(Path(path).expanduser(), flags)
    if values["model"] is None:
        raise InputError("Give MODEL, a hub name or a folder; or model: in the file of --config.")
    return values


def as_argument(path: str) -> str:
    """Return the path with ``./`` in front if a command would mistake it for an option."""
    return f"./{path}" if path.startswith("-") else path


def next_commands(config: Mapping[str, Any], out: Path) -> dict[str, str]:
    """Return the commands to suggest after training, keyed by their purpose."""
    folder = as_argument(str(out))
    held_out = config["eval_data"] or "TEST_DATA"
    baseline = ["--baseline", as_argument(config["model"])] if not config.get("revision") else []
    reading = [word for name in _READING if config[name] for word in (flag(name), config[name])]
    reading += ["--plain-dpo"] if config["plain_dpo"] else []
    gguf = as_argument(str(out / f"{out.resolve().name}.gguf"))
    commands = {
        "Talk to it": ["chat", folder],
        "Score it": ["evaluate", folder, as_argument(held_out), *baseline, *reading],
        "Serve it": ["export", folder, gguf, "--quantize", "q8_0"],
    }
    return {name: shlex.join(["thalweg", *words]) for name, words in commands.items()}
