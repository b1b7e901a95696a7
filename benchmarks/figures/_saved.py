"""A saved result, and the caption that says where it came from."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "results"


class Saved(dict[str, Any]):
    """A file's contents, and the command that writes it."""

    def __init__(self, name: str, command: str) -> None:
        super().__init__(json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8")))
        self.command = command

    def named(self) -> dict[str, dict[str, Any]]:
        """Return a part's rows by their name, which is in the column without a heading."""
        return {row[""]: row for row in self["rows"]}

    def caption(self, text: str = "", *packages: str, beside: Iterable["Saved"] = ()) -> str:
        """Return the command, the hardware, these packages' versions, and then the text.

        ``beside`` are the script's other parts that the same table shows.
        """
        commands: dict[str, str] = {}
        for one in (self, *beside):
            if (setting := one._setting(packages)) in commands:
                commands[setting] += " " + one.command.split()[-1]
            else:
                commands[setting] = one.command
        sources = " and ".join(f"`{command}` ({setting})" for setting, command in commands.items())
        return f"{sources}. {text}".strip()

    def _setting(self, packages: Iterable[str]) -> str:
        hardware = self["hardware"]
        cores = "1 core" if hardware["cores"] == 1 else f"{hardware['cores']} cores"
        versions = [f"{name} {self['versions'][name]}" for name in packages]
        return "; ".join([f"{hardware['cpu']}, {cores}", *versions])


def load(script: str, part: str = "") -> Saved:
    """Return what ``benchmarks/SCRIPT.py`` saved, or one of its named parts."""
    name = f"{script}/{part}" if part else script
    return Saved(name, f"python benchmarks/{script}.py {part}".strip())
