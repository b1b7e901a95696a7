"""The public API as text: `python -m tests.api.listing` writes public.txt anew."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import typer

import thalweg
from thalweg.cli._app import app

SAVED = Path(__file__).with_name("public.txt")


def packages():
    found = (module.name for module in pkgutil.walk_packages(thalweg.__path__, "thalweg."))
    public = (name for name in found if not re.search(r"\._|\.(internal|options)$", name))
    return [thalweg, *map(importlib.import_module, public)]


def exports():
    for package in packages():
        for name in getattr(package, "__all__", ()):
            yield f"{package.__name__}.{name}", getattr(package, name)


def signature(function):
    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and (
            inspect.isclass(default) or inspect.isfunction(default)
        ):
            default = default.__name__
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(one) for one in parameters if one.name != "self"]))


def is_ours(kind):
    return kind.__module__.startswith("thalweg")


def class_lines(name, kind):
    hosts = [base for base in kind.__mro__ if not is_ours(base)]
    nearest = [base for base in hosts if not any(base in other.__mro__[1:] for other in hosts)]
    yield f"class {name}({', '.join(base.__name__ for base in nearest)})"
    # What a host library lends is the host's to keep.
    members = {k: v for base in kind.__mro__[::-1] if is_ours(base) for k, v in vars(base).items()}
    if dataclasses.is_dataclass(kind):
        members |= {field.name: None for field in dataclasses.fields(kind)}
    for key, member in sorted(members.items()):
        if key.startswith("_") and key not in ("__init__", "__call__"):
            continue
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield f"{name}.{key}{signature(getattr(kind, key))}"
        elif not callable(member):
            yield f"{name}.{key}"


def commands(command=None, name="thalweg"):
    command = command or typer.main.get_command(app)
    yield name, command
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(inner, f"{name} {word}")


def command_lines(name, command):
    for one in command.params:
        spelling = "/".join(one.opts + one.secondary_opts)
        kind = one.type.name + f" x{one.nargs}" * (one.nargs != 1) + " repeatable" * one.multiple
        yield f"{name} {spelling}: {kind}, {'required' if one.required else repr(one.default)}"


def lines():
    for name, value in exports():
        if inspect.isclass(value):
            yield from class_lines(name, value)
        else:
            yield name + (signature(value) if callable(value) else "")
    for name, command in commands():
        yield from command_lines(name, command)


if __name__ == "__main__":
    SAVED.write_text("".join(f"{line}\n" for line in lines()))
