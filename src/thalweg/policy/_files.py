"""The files that a run wrote. No other file of its folder is replaced, deleted or read."""

import contextlib
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from thalweg._io import Journal, atomic_write, check_content, storage_errors
from thalweg.errors import InputError
from thalweg.policy._export import bare
from thalweg.policy._messages import find_code

VERSION, KIND = 1, "policy"
JOURNAL, LIST = "journal.jsonl", ".thalweg-files.jsonl"
POLICY, REPORT, ANIMATION, RESULT = "policy.py", "report.html", "animation.gif", "result.json"
RESULTS = (POLICY, REPORT, ANIMATION, RESULT)
SUBFOLDERS = ("programs", "pictures")
_NUMBERED = re.compile(r"programs/\d{4,}\.py|pictures/\d{4,}\.png")
_LONGEST_HEADER = 2**26


def program_name(id: int) -> str:
    """Return the name of a candidate's source file."""
    return f"programs/{id:04}.py"


def picture_name(id: int) -> str:
    """Return the name of a candidate's picture."""
    return f"pictures/{id:04}.png"


def check_journal(path: Path) -> None:
    """Raise ``InputError`` unless the file is the journal of a search or a tuning run."""
    header = None
    if _is_plain_file(path):
        with storage_errors(path), path.open("rb") as file:
            header = _parse(file.readline(_LONGEST_HEADER))
    if not header or header.get("kind") != KIND:
        raise InputError(
            f"{path}: is a link, is damaged in its first line, or is not a journal of thalweg "
            "evolve. It is left alone, also with --force. Move it, or give another folder."
        )
    check_content(path, header, VERSION)


class OwnFiles:
    """Writes and deletes files in a locked folder, tracking each file's name and SHA-256 digest.

    A digest is listed before its file is written, so a kill cannot leave an unlisted file of ours.
    A folder that has a journal and no list gets one, of the files that the journal accounts for.

    Args:
        path: The folder.
        modes: By name, the permissions of files that were deleted. A new file of that name gets no
            more than those, and no more than the journal has.
    """

    def __init__(self, path: Path, modes: dict[str, int]) -> None:
        self._path, self._modes = path, modes
        self._list: Journal | None = None
        self._listed: set[tuple[str, str]] = set()
        for name in SUBFOLDERS:
            if os.path.lexists(path / name) and not (path / name).is_dir():
                raise InputError(f"{path / name}: is not a folder. Move it, or give another --out.")
        if os.path.lexists(path / LIST):
            if not _is_plain_file(path / LIST):
                raise _foreign_file_error(path / LIST)
            entries = self._opened().entries.values()
            self._listed = {(str(one.get("name")), str(one.get("sha256"))) for one in entries}
        elif os.path.lexists(path / JOURNAL):
            self._listed = set(self._accounted_for())

    def present(self, results: Iterable[str] = RESULTS) -> list[str]:
        """Return the names in the folder that a run may write, whoever wrote them."""
        found = [f"{sub}/{one.name}" for sub in SUBFOLDERS for one in (self._path / sub).glob("*")]
        names = [*results, *sorted(filter(_NUMBERED.fullmatch, found))]
        return [name for name in names if os.path.lexists(self._path / name)]

    def check(self, names: Iterable[str]) -> None:
        """Raise ``InputError`` unless each of these files is absent, or is as this run wrote it."""
        for name in names:
            self.read(name)

    def read(self, name: str) -> bytes | None:
        """Return a file of ours, or None if there is no file of that name."""
        if not os.path.lexists(self._path / name):
            return None
        if (content := self._content(name)) is None or (name, _digest(content)) not in self._listed:
            raise _foreign_file_error(self._path / name)
        return content

    def write(self, name: str, content: bytes) -> None:
        """Write a file atomically. Raise if a file that this run did not write has the name."""
        if self.read(name) == content:
            return
        path, journal = self._path / name, self._opened()
        journal.append({"name": name, "sha256": _digest(content)})
        self._listed.add((name, _digest(content)))
        with storage_errors(path):
            path.parent.mkdir(exist_ok=True)
        with atomic_write(path, no_wider_than=[self._path / JOURNAL]) as file:
            narrow(file.fileno(), self._modes.get(name, 0o777))
            file.write(content)

    def remove(self, *names: str) -> None:
        """Delete files that this run wrote.

        If it did not write one of them, raise and delete none.
        """
        self.check(names)
        self._opened()
        self._unlink(names)

    def clear(self) -> None:
        """Delete the run. The journal goes last, so a kill leaves a folder that opens."""
        self.check(names := self.present())
        self._unlink([*names, LIST, JOURNAL])
        for name in SUBFOLDERS:
            # Only an empty folder goes, and never a link.
            with contextlib.suppress(OSError):
                (self._path / name).rmdir()

    def _unlink(self, names: Iterable[str]) -> None:
        for name in names:
            with storage_errors(path := self._path / name), contextlib.suppress(FileNotFoundError):
                self._modes[name] = path.stat().st_mode
                path.unlink()

    def _opened(self) -> Journal:
        if self._list is None:
            header = {"version": VERSION, "kind": "files"}
            if not os.path.lexists(self._path / LIST):
                entries = [{"name": name, "sha256": sha} for name, sha in sorted(self._listed)]
                with atomic_write(self._path / LIST) as file:
                    file.writelines(f"{json.dumps(one)}\n".encode() for one in [header, *entries])
            self._list = Journal(self._path / LIST, header)
        return self._list

    def _content(self, name: str) -> bytes | None:
        if not _is_plain_file(path := self._path / name):
            return None
        with storage_errors(path):
            return path.read_bytes()

    def _accounted_for(self) -> Iterator[tuple[str, str]]:
        """Yield the name and digest of each file whose content the journal explains."""
        programs, pictured = {}, set()
        # Line by line, so that --force also clears a run whose journal is damaged.
        for line in (self._content(JOURNAL) or b"").splitlines():
            match _parse(line):
                # A kill may come between a program's file and its own line.
                case {"event": "reply", "id": int(id), "text": str(reply)}:
                    programs[program_name(id)] = find_code(reply)
                case {"event": "candidate", "id": int(id), "code": str(code), "worst": worst}:
                    programs[program_name(id)] = code
                    pictured |= {picture_name(id)} if worst else set()
        result = _parse(self._content(RESULT) or b"") or {}
        finished = "thalweg" in result and result.get("method") in ("search", "tune")
        for name in self.present():
            if (content := self._content(name)) is None:
                continue
            text = content.decode(errors="replace")
            if name in programs:
                ours = content == programs[name].encode(errors="backslashreplace")
            elif name == POLICY:
                said = re.match(r"# thalweg: Program (\d{1,9}) ", text)
                best = programs.get(program_name(int(said[1]))) if said else None
                ours = best is not None and bare(text) == bare(best)
            elif name == REPORT:
                ours = "<title>A control program for " in text
            elif name in (RESULT, ANIMATION):
                ours = finished and (name == RESULT or result.get("animation") == name)
            else:
                ours = name in pictured and content.startswith(b"\x89PNG")
            if ours:
                yield name, _digest(content)


def narrow(file: Path | int, allowed: int) -> None:
    """Take from a file's group and from others each permission that ``allowed`` lacks."""
    mode = stat.S_IMODE(os.stat(file).st_mode)  # noqa: PTH116 (it may be a descriptor)
    if mode & ~allowed & 0o077:
        os.chmod(file, mode & (allowed | 0o700))  # noqa: PTH101


def _foreign_file_error(path: Path) -> InputError:
    return InputError(
        f"{path}: was not written by this run, or was changed since. It is left alone, also with "
        "--force. Move it, or give another folder."
    )


def _is_plain_file(path: Path) -> bool:
    return not path.is_symlink() and path.is_file()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _parse(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(line), dict):
            return value
    return None
