"""The run folder: its task, its lock, and the files that are derived from its journal."""

import contextlib
import dataclasses
import os
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from thalweg._io import Journal, claim_folder, storage_errors
from thalweg.errors import InputError
from thalweg.policy._evaluate import Evaluation, evaluate
from thalweg.policy._files import (
    JOURNAL,
    KIND,
    RESULTS,
    SUBFOLDERS,
    VERSION,
    OwnFiles,
    check_journal,
    narrow,
    picture_name,
    program_name,
)
from thalweg.policy._history import History
from thalweg.policy._identity import describe, passes_probe, take_probe
from thalweg.policy._messages import Candidate
from thalweg.policy._pictures import picture
from thalweg.policy._sandbox import Limits
from thalweg.policy._spaces import InvalidActionError, action_reader
from thalweg.policy._task import Episode, Task


def check_apart(folder: str | os.PathLike[str], source: Path) -> None:
    """Raise ``InputError`` if a run in the folder would overwrite this input file."""
    places = (Path(folder, name).expanduser() for name in (JOURNAL, *RESULTS, *SUBFOLDERS))
    if any(Path(os.path.realpath(source)).is_relative_to(os.path.realpath(one)) for one in places):
        raise InputError(f"{source}: would be written over. Give --out another folder.")


def _fixed(name: str, value: Any) -> Any:
    """Return the part of a setting that may not change on resume.

    Pictures may be switched on or off.
    """
    if name == "operators" and isinstance(value, list):
        return [str(operator).removesuffix("_m") for operator in value]
    return value


class RunFolder:
    """The folder of one task under fixed ``settings``.

    Attributes:
        history: The journal, as it was when the folder was last held.
        method: ``"search"`` or ``"tune"``.
        files: What the run wrote beside the journal. Use it only while the folder is held.
    """

    files: OwnFiles

    def __init__(self, path: str | os.PathLike[str], task: Task, settings: dict[str, Any]) -> None:
        self.path, self.task = Path(path).expanduser().absolute(), task
        try:
            self.path.stat()
        except FileNotFoundError:
            pass
        except OSError as error:
            raise InputError(f"{path}: cannot be a run folder ({error.strerror}).") from error
        self.history, self.method = History(), settings["method"]
        self._identity = describe(task) | settings
        self._held = False
        self._checked: dict[str, Any] | None = None
        self._modes: dict[str, int] = {}

    @property
    def begun(self) -> bool:
        """Whether it has a journal."""
        return os.path.lexists(self.path / JOURNAL)

    def keep_as_private_as(self, source: Path) -> None:
        """Make the run's files no more readable than an input file that they quote."""
        readers = source.stat().st_mode & 0o044
        self._modes[JOURNAL] = self._modes.get(JOURNAL, 0o777) & (readers | readers >> 1)

    @contextlib.contextmanager
    def held(self) -> Iterator[History]:
        """Lock the folder, and read or begin its journal. Blocks may be nested."""
        if self._held:
            yield self.history
            return
        with claim_folder(self.path, self.path / JOURNAL):
            self.history, self._held = History(self._open()), True
            try:
                yield self.history
            finally:
                self._held = False

    def _open(self) -> Journal:
        header = {"version": VERSION, "kind": KIND, "identity": self._identity}
        self.files = self._own_files()
        if not self.begun:
            self.files.check(self.files.present())
            self._checked = header = header | {"probe": take_probe(self.task)}
        journal = Journal(self.path / JOURNAL, header)
        if journal.header != self._checked:
            if other := self._difference(journal.header):
                raise InputError(
                    f"{self.path}: holds another run, with {other}. Give another folder, or pass "
                    "--force to start afresh."
                )
            self._checked = journal.header
        with storage_errors(journal.path):
            narrow(journal.path, self._modes.pop(JOURNAL, 0o777))
        return journal

    def _own_files(self) -> OwnFiles:
        if self.begun:
            check_journal(self.path / JOURNAL)
        return OwnFiles(self.path, self._modes)

    def check_free(self, results: Iterable[str]) -> None:
        """Raise before any work if a file that this run did not write has a name that it needs."""
        written = set(map(program_name, self.history.candidates))
        self.files.check(name for name in self.files.present(results) if name not in written)

    def _difference(self, header: dict[str, Any]) -> str | None:
        if not isinstance(then := header.get("identity"), dict):
            return "a damaged first line in its journal"
        for name, now in sorted(self._identity.items(), key=lambda item: item[0] != "method"):
            if _fixed(name, then.get(name)) != _fixed(name, now):
                if name == "initial":
                    return "other programs to start from"
                had = then.get(name)
                if name.endswith("_seeds") and isinstance(had, list) and len(had) != len(now):
                    return f"{len(had)} {name}, not {len(now)}"
                return f"{name} {reprlib.repr(had)}, not {reprlib.repr(now)}"
        try:
            same = passes_probe(self.task, header["probe"])
        except (KeyError, TypeError, ValueError):
            same = False
        return None if same else "a task whose environment or score answers differently"

    def record(self, candidate: Candidate, marks: dict[str, str], worst: Episode | None) -> None:
        """Save a candidate. ``worst`` is its worst episode, from which its picture is drawn."""
        if candidate.code:
            text = candidate.code.encode(errors="backslashreplace")
            self.files.write(program_name(candidate.id), text)
        self.files.remove(picture_name(candidate.id))
        self.history.add(candidate, marks, worst)

    def picture(self, id: int) -> bytes | None:
        """Return the picture of a candidate's worst episode, which is drawn once."""
        if (image := self.files.read(picture_name(id))) is not None:
            return image
        if (kept := self.history.worst.get(id)) is None:
            return None
        try:
            actions = list(map(action_reader(self.task.action_space), kept["actions"]))
        except InvalidActionError as error:
            raise InputError(
                f"{self.path / JOURNAL}: the line of candidate {id} is damaged. Delete the line, "
                "and its work is done again."
            ) from error
        image = picture(self.task, dataclasses.replace(Episode(**kept), actions=actions))
        self.files.write(picture_name(id), image)
        return image

    def test(self, candidate: Candidate, limits: Limits) -> Evaluation:
        """Return a candidate's evaluation on the test seeds; a score is measured once."""
        if (known := self.history.tests.get(candidate.id)) is None or known.score is None:
            seeds = self.task.test_seeds
            seconds = limits.seconds * max(1, len(seeds) / len(self.task.train_seeds))
            scaled = dataclasses.replace(limits, seconds=seconds)
            result = evaluate(candidate.code, self.task, seeds=seeds, limits=scaled)
            self.history.add_test(candidate.id, result)
        return self.history.tests[candidate.id]

    def clear(self) -> None:
        """Delete the files of an earlier run, and no others."""
        with claim_folder(self.path, self.path / JOURNAL):
            self._own_files().clear()
