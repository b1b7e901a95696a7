"""The run folder: what lies where, who may write to it, and what state it is in."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thalweg._io import LOCK, claim_folder, publish, read_versioned, storage_errors
from thalweg.errors import InputError, StorageError
from thalweg.finetune._config import ADDED, BY_CONTENT, flag

VERSION = 1
# Left from an earlier result, these would be loaded in place of the new one's, or beside them.
_STALE = ("model*.safetensors", "model.safetensors.index.json", "chat_template.jinja")


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Name what an earlier start of a run had otherwise than this one."""
    found = []
    then = ADDED | then
    for name in (name for name in then if now.get(name) != then[name]):
        if name in BY_CONTENT:
            found.append(f"other {name.replace('_', ' ')} files ({flag(name)})")
        else:
            was, asked = ("auto" if v is None else v for v in (then[name], now.get(name)))
            found.append(f"{name if name == 'processes' else flag(name)} {was}, not {asked}")
    return found


class RunFolder:
    """A run's files. ``run.json`` is written last, so it means that the run is finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.metrics = path / "metrics.jsonl"
        self.report = path / "report.html"
        self.work = path / "checkpoint"
        self.plan = self.work / "plan.json"
        self.state = self.work / "state.pt"
        self.result = self.work / "result"
        self.draft = path / ".draft"

    def check_apart(self, model: str, inputs: list[Path]) -> None:
        """Refuse a folder in which the run would write over what it reads."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: is a file. Give --out a folder.")
        root, work = self.path.resolve(), self.work.resolve()
        # A model's files would be replaced by the result's, and so could a file of any name.
        folders = [(path, path.resolve().parent) for path in inputs]
        folders += [(Path(model), Path(model).resolve())] if Path(model).is_dir() else []
        for path, folder in folders:
            if folder == root or folder.is_relative_to(work):
                raise InputError(f"{self.path}: holds the input {path}. Give --out another folder.")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder against other runs. A run that fails before it begins leaves nothing."""
        with claim_folder(self.path, self.work):
            try:
                yield
            finally:
                shutil.rmtree(self.draft, ignore_errors=True)

    def open_draft(self, *, force: bool) -> None:
        """Make the place where a new run is prepared. What the folder holds stays until then."""
        others = {path.name for path in self.path.iterdir()} - {LOCK, self.draft.name}
        # A plan without a checkpoint is a run that was killed before it had anything to lose.
        if others and not force and not self.plan.exists():
            raise InputError(
                f"{self.path}: is not empty (it holds {min(others)}), and is no run to resume. "
                "Give another --out, or pass --force to write into it."
            )
        if self.work.exists() and not self.plan.exists() and any(self.work.iterdir()):
            raise InputError(f"{self.work}: is not a run's, and is in the way. Move it.")
        with storage_errors(self.draft):
            shutil.rmtree(self.draft, ignore_errors=True)
            self.draft.mkdir()

    def adopt_draft(self) -> None:
        """Let the prepared run take the place of whatever run was here."""
        with storage_errors(self.path):
            self.clear_work()
            self.draft.replace(self.work)
            self.record.unlink(missing_ok=True)
            self.report.unlink(missing_ok=True)

    def read_record(self) -> dict[str, Any] | None:
        """Return ``run.json``, if the run is finished."""
        return read_versioned(self.record, VERSION) if self.record.exists() else None

    def read_plan(self) -> dict[str, Any] | None:
        """Return the plan, if there is a checkpoint to resume."""
        return read_versioned(self.plan, VERSION) if self.state.exists() else None

    def check_same(self, then: dict[str, Any], now: dict[str, Any]) -> None:
        """Refuse to carry on, or to report, a run that had other data or settings."""
        if changes := differences(then, now):
            raise InputError(
                f"{self.path}: holds a run with {'; '.join(changes)}. Repeat its command, give "
                "another --out, or pass --force to replace it."
            )

    def check_disk(self, checkpoint: int, result: int) -> None:
        """Refuse to begin if the checkpoints and the result will not fit."""
        # A new checkpoint, or the result, is written while the last checkpoint is still there.
        needed = checkpoint + max(checkpoint, result)
        needed -= sum(path.stat().st_size for path in self.work.glob("*state.pt*"))
        needed -= sum(path.stat().st_size for path in self.result.glob("*.safetensors"))
        if (free := shutil.disk_usage(self.path).free) < needed:
            raise StorageError(
                f"{self.path}: the checkpoints and the result need {needed / 2**20:,.0f} MiB of "
                f"disk space, and {free / 2**20:,.0f} MiB is free. Make room, or change --out."
            )

    def clear_work(self) -> None:
        """Remove the checkpoint and the tokens."""
        # The plan goes last: while it is there, the rest is known to be ours.
        if self.plan.exists():
            for path in sorted(
                self.work.iterdir(), key=lambda p: (p != self.state, p == self.plan)
            ):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            self.work.rmdir()

    def rewind_metrics(self, step: int) -> None:
        """Cut the metrics back to a checkpoint's step."""
        with storage_errors(self.metrics), self.metrics.open("a+b") as file:
            file.seek(0)
            lines = itertools.islice(file, step)
            file.truncate(sum(len(line) for line in lines if line.endswith(b"\n")))

    def log(self, metrics: dict[str, Any]) -> None:
        """Append one step's line."""
        with storage_errors(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")

    def sync_metrics(self) -> None:
        """Get the metrics onto the disk, so that no checkpoint is ahead of them."""
        with storage_errors(self.metrics), self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return all steps' lines."""
        with self.metrics.open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    def publish_result(self) -> None:
        """Move the finished model's files into the folder itself."""
        with storage_errors(self.path):
            for pattern in _STALE:
                for stale in self.path.glob(pattern):
                    stale.unlink()
            for path in sorted(self.result.rglob("*")):
                target = self.path / path.relative_to(self.result)
                if path.is_dir():
                    target.mkdir(exist_ok=True)
                else:
                    publish(path, target)
