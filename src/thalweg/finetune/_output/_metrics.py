"""``metrics.jsonl`` has a line for each step, and ``eval.jsonl`` one for each validation."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

from thalweg._io import atomic_write, storage_errors
from thalweg.errors import InputError

_KEYS = ("step", "loss", "lr", "batch_size", "tokens")
_FIRST_VALIDATION = b'{"step": 0, "eval_loss": '


class MetricsLog:
    """The two files in a folder. It is also the callback that appends a step's line."""

    def __init__(self, folder: Path) -> None:
        self.path, self.eval_path = folder / "metrics.jsonl", folder / "eval.jsonl"
        self.paths = [self.path, self.eval_path]

    def __call__(self, figures: dict[str, Any]) -> None:
        line = json.dumps({key: figures[key] for key in _KEYS}, allow_nan=False)
        with storage_errors(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def refuse_others_file(self) -> None:
        """Refuse an ``eval.jsonl`` that no run wrote. People give that name to their data, too."""
        if self.eval_path.exists():
            with storage_errors(self.eval_path), self.eval_path.open("rb") as file:
                start = file.read(len(_FIRST_VALIDATION))
            if start not in (b"", _FIRST_VALIDATION):
                raise InputError(
                    f"{self.eval_path}: was not written by a run, and is in the way. Move it."
                )

    def write_validations(self, lines: list[dict[str, Any]]) -> None:
        """Write all the validations so far."""
        with atomic_write(self.eval_path) as file:
            file.writelines(f"{json.dumps(line, allow_nan=False)}\n".encode() for line in lines)

    def rewind(self, step: int) -> None:
        """Truncate the log to a checkpoint's step."""
        with storage_errors(self.path), self.path.open("a+b") as file:
            file.seek(0)
            lines = itertools.islice(file, step)
            file.truncate(sum(len(line) for line in lines if line.endswith(b"\n")))

    def sync(self) -> None:
        """Get the lines onto the disk, so that no checkpoint is ahead of them."""
        with storage_errors(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def read(self) -> list[dict[str, Any]]:
        """Return all steps' lines."""
        with self.path.open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]
