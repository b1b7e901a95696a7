"""The run folder: its layout, its lock, and whether its run is finished or can resume."""

import contextlib
import shlex
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from thalweg._io import (
    LOCK,
    check_content,
    claim_folder,
    read_versioned,
    storage_errors,
    write_json,
)
from thalweg.errors import InputError, StorageError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._model._origin import Origins
from thalweg.finetune._output._files import (
    MARKER,
    WorkingFolder,
    ignore_in_git,
    read_ours,
    refuse_special,
    restore_gitignore,
)
from thalweg.finetune._output._identity import differences
from thalweg.finetune._output._metrics import MetricsLog
from thalweg.finetune._output._result import (
    ADAPTER,
    check_room,
    list_files,
    missing_file,
    publish_result,
    refuse_adapter,
    written_by,
)
from thalweg.finetune._planner._recipe import VERSION

_PRIVATE = (
    *("run.json", "run.yaml", "report.html", "checkpoint/", "tensorboard/", "wandb/"),
    *(".draft/", ".*.partial", LOCK),
)
_LENGTHS = ("--epochs ", "--max-steps ", "--minutes ")


def check_apart(out: Path, config: FinetuneConfig, inputs: list[Path]) -> None:
    """Refuse a folder in which a run would write over what it reads, even through a link."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file. Give --out a folder.")
    root, ours = out.resolve(), ("checkpoint", ".draft", ADAPTER)
    template = [] if config.chat_template in (None, "plain") else [Path(config.chat_template)]
    parts = [p for model in Origins.of(config).folders for p in model.iterdir() if p.is_file()]
    for path in (*inputs, *template, *parts):
        for folder in (path.resolve().parent, path.parent.resolve()):
            if folder == root or any(folder.is_relative_to(root / name) for name in ours):
                raise InputError(f"{out}: holds the input {path}. Give --out another folder.")


class RunFolder:
    """A run's files. ``run.json`` is written last, so it means that a run is finished.

    A new run leaves a finished one intact until its own result is ready to replace it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.report = path / "report.html"
        self.work = path / "checkpoint"
        self.plan = self.work / "plan.json"
        self.state = self.work / "state.pt"
        self.best = self.work / "best.pt"
        self.result = self.work / "result"
        self.draft = path / ".draft"
        self.metrics = MetricsLog(path)
        self._undo: Callable[[], None] | None = None

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the folder against other runs. A run that fails during setup leaves no files."""
        with claim_folder(self.path, self.work):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    WorkingFolder(self.draft).clear()
                if self._undo is not None:
                    self._undo()

    def read_record(self) -> dict[str, Any] | None:
        """Return ``run.json``, if a run of ours has finished here."""
        record = read_ours(self.record)
        if record is not None:
            check_content(self.record, record, VERSION)
        return record if record is not None and "settings" in record else None

    def read_plan(self) -> dict[str, Any] | None:
        """Return the plan, if there is a checkpoint to resume."""
        if not self.state.exists():
            return None
        if (self.work / "tokens.bin").exists():
            read_versioned(self.plan, VERSION)
        plan, record = read_ours(self.plan), self.read_record()
        # A kill after the record was written leaves the finished run's own checkpoint.
        done = plan is not None and record is not None and plan.get("id") == record.get("id")
        return None if done else plan

    def check_same(self, then: dict[str, Any], now: dict[str, Any], *, finished: bool) -> None:
        """Refuse to resume, or to report, a run that had other data or settings."""
        if changes := differences(then["identity"], now, finished=finished):
            if finished and all(change.startswith(_LENGTHS) for change in changes):
                source = shlex.quote(str(self.path))
                raise InputError(
                    f"{self.path}: holds a finished run with {'; '.join(changes)}, and its "
                    "learning rate schedule has ended. To train its result further, give that as "
                    f"MODEL: thalweg finetune {source} DATA --out NEW_DIR. To train from the start "
                    "at the new length, give another --out, or pass --force to replace it."
                )
            raise InputError(
                f"{self.path}: holds a run with {'; '.join(changes)}. Repeat its command, give "
                "another --out, or pass --force to replace it."
            )
        if finished and (name := missing_file(then, self.path)):
            raise InputError(
                f"{self.path}: holds a finished run, but its {name} is gone or has changed. "
                "Restore it, or pass --force to train again."
            )

    def open_draft(self, data: list[Path], *, force: bool) -> None:
        """Create the draft folder in which a new run is prepared. Existing results are kept."""
        others = {path.name for path in self.path.iterdir()} - {LOCK, MARKER, self.draft.name}
        # A plan without a checkpoint is a run that was killed before it had anything to lose.
        if others and not force and read_ours(self.plan) is None:
            raise InputError(
                f"{self.path}: is not empty (it holds {min(others)}), and has no run to resume. "
                "Give another --out, or pass --force to write into it."
            )
        refuse_adapter(self.path)
        refuse_special([self.record, self.report, *self.metrics.paths])
        self.metrics.refuse_others_file()
        WorkingFolder(self.work).check_free()
        before = ignore_in_git(self.path, _PRIVATE)
        self._undo = lambda: restore_gitignore(self.path, before)
        WorkingFolder(self.draft).create(data)

    def new_plan(self) -> dict[str, Any]:
        """Return the part of a new run's plan that is about this folder."""
        record, unfinished = self.read_record(), read_ours(self.plan) or {}
        ours = unfinished and not unfinished.get("metrics_staged") and record is None
        return {
            "version": VERSION,
            "id": uuid.uuid4().hex,
            "replaces": written_by(record, self.path) if record else unfinished.get("replaces", {}),
            "metrics_staged": any(path.exists() for path in self.metrics.paths) and not ours,
        }

    def adopt_draft(self, plan: dict[str, Any]) -> None:
        """Let the prepared run take the place of any unfinished one."""
        write_json(self.draft / self.plan.name, plan)
        with storage_errors(self.path):
            WorkingFolder(self.draft).restrict()
            WorkingFolder(self.work).clear()
            self.draft.replace(self.work)
        self._undo = None

    def follow(self, plan: dict[str, Any]) -> None:
        """Write metrics beside the checkpoint, if those in DIR belong to an earlier result."""
        if plan.get("metrics_staged"):
            self.metrics = MetricsLog(self.work)

    def check_disk(self, needed: int) -> None:
        """Refuse to begin if the checkpoints and the result will not fit."""
        needed -= sum(path.stat().st_size for path in self.work.glob("*.pt*"))
        needed -= sum(path.stat().st_size for path in self.work.rglob("*.safetensors"))
        if (free := shutil.disk_usage(self.path).free) < needed:
            raise StorageError(
                f"{self.path}: the checkpoints and the result need {needed / 2**20:,.0f} MiB of "
                f"disk space, and {free / 2**20:,.0f} MiB is free. Make room, or change --out."
            )

    def publish(self, plan: dict[str, Any]) -> dict[str, Any]:
        """Replace the earlier model with the finished one, and return the list of its files."""
        earlier = plan.get("replaces", {})
        check_room(self.path, self.result, earlier)
        refuse_special([self.record, self.report, *MetricsLog(self.path).paths])
        ignore_in_git(self.path, _PRIVATE)
        with storage_errors(self.path):
            files = list_files(self.result)
            if self.metrics.path.parent == self.work:
                for path in filter(Path.exists, self.metrics.paths):
                    shutil.copyfile(path, self.result / path.name)
            # The record is emptied and not removed, so that the new one keeps its permissions.
            # Until it is rewritten, it must not mark a mixture of two results as finished.
            if self.record.exists():
                write_json(self.record, {})
        publish_result(self.path, self.result, earlier)
        return files

    def clear_work(self) -> None:
        """Remove the checkpoint and the tokens."""
        with storage_errors(self.work):
            WorkingFolder(self.work).clear()
