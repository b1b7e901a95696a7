"""Find the files that a DATA argument refers to."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from thalweg._io import kind_of
from thalweg.errors import InputError

_READABLE = ".jsonl, .json, .csv, .tsv, .parquet, .txt or .md"
_SPLITS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "devset"), "held out"),
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation", "evalset"), "held out"),
    **dict.fromkeys(("holdout", "heldout"), "held out"),
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_(info|infos|dict))(\.|$)")
# Files that probably hold rows, though they cannot be read.
_OTHER_DATA = re.compile(
    r"\.(7z|arrow|avro|br|bz2|crdownload|feather|gz|incomplete|lz4|ods|orc|part|pickle|pkl|rar"
    r"|tar|tfrecord|tgz|xlsx?|xml|xz|zip|zstd?)$"
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def find_files(
    data: Path, notify: Callable[[str], None], *, out: Path | None, held_out: bool = False
) -> list[Path]:
    """Return the files to read, in a fixed order, and say which others were left out.

    Of a folder with splits these are the files to train on or, with ``held_out``, the others.
    """
    if not data.exists():
        raise InputError(f"{data}: no such file or folder.")
    if not data.is_dir():
        if not data.is_file():
            raise InputError(f"{data}: is read more than once, so it must be a file, not a pipe.")
        if kind_of(data) is None:
            raise InputError(f"{data}: unknown kind of file. Save it as {_READABLE}.")
        refuse_pointer(data)
        return [data]

    files = [p.relative_to(data) for p in _walk(data, out and out.resolve(), set())]

    def leave_out(why: str, unwanted: Callable[[Path], object]) -> None:
        if names := [str(path) for path in files if unwanted(path)]:
            notify(f"{data}: left out {some_of(names)} ({why}).")
            files[:] = [path for path in files if not unwanted(path)]

    leave_out("about the data, not data", lambda path: _ABOUT_THE_DATA.match(path.name.lower()))
    # The splits are told apart first, or a train split that cannot be read would leave the rest.
    apart = _held_out(files)
    if held_out and any(map(kind_of, apart)):
        leave_out("not a held-out split", lambda path: path not in apart and kind_of(path))
    elif not held_out and any(_may_be_rows(path) for path in files if path not in apart):
        leave_out("never trained on; --eval-data can use one", lambda path: path in apart)
    _refuse_unreadable(data, files)
    leave_out("not a kind of file that can be read", lambda path: kind_of(path) is None)
    if not files:
        raise InputError(f"{data}: holds no {_READABLE} file.")
    for path in files:
        if not (data / path).is_file():
            raise InputError(f"{data / path}: is a broken link or a pipe, and cannot be read.")
        refuse_pointer(data / path)
    return [data / path for path in files]


def some_of(names: list[str]) -> str:
    """List the first few names, and count the rest."""
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def split_of(path: Path, *, alone: bool = False) -> str | None:
    """Return ``train``, ``held out`` or None, by the whole words of a path within DATA.

    A name that is only a split's name takes priority, and with ``alone`` no other name counts.
    """
    named, mentioned = list[str](), list[str]()
    for name in (*path.parts[:-1], _stem(path)):
        words = [word.lower() for word in _WORD.findall(name) if word != "of"]
        if splits := [_SPLITS[word] for word in words if word in _SPLITS]:
            (named if len(words) == 1 else mentioned).append(splits[-1])
    found = named or ([] if alone else mentioned)
    return "held out" if "held out" in found else next(iter(found), None)


def _stem(path: Path) -> str:
    return Path(_OTHER_DATA.sub("", path.name)).stem


def _may_be_rows(path: Path) -> bool:
    known = kind_of(path) or _OTHER_DATA.search(path.name.lower())
    return bool(known or split_of(path, alone=True) == "train")


def _held_out(files: list[Path]) -> set[Path]:
    has_train = any(split_of(path) == "train" and _may_be_rows(path) for path in files)
    # The title of an essay may have "test" in it.
    return {
        path
        for path in files
        if split_of(path, alone=kind_of(path) == "text" and not has_train) == "held out"
    }


def _refuse_unreadable(data: Path, files: list[Path]) -> None:
    """Refuse a split or a shard that cannot be read, unless it is also there in a form that can."""
    readable = {path.with_name(_stem(path) or path.name) for path in files if kind_of(path)}
    series = {re.sub(r"\d+", "0", str(path)) for path in readable}
    for path in files:
        if kind_of(path) or not _OTHER_DATA.search(path.name.lower()):
            continue
        stem = path.with_name(_stem(path) or path.name)
        needed = split_of(path) == "train" or re.sub(r"\d+", "0", str(stem)) in series
        if stem not in readable and (needed or not readable):
            raise InputError(
                f"{data / path}: is part of the data, but not a kind of file that can be read. "
                f"Save it as {_READABLE}, or move it out of the folder."
            )


def refuse_pointer(path: Path) -> None:
    """Refuse the few lines that a clone without Git LFS has in place of a large file."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    if start == _LFS_POINTER:
        raise InputError(f"{path}: is a Git LFS pointer, not the file itself. Run git lfs pull.")


def _walk(folder: Path, out: Path | None, seen: set[Path]) -> list[Path]:
    seen.add(folder.resolve())
    files = []
    try:
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.name == "__MACOSX":
                continue
            if not path.is_dir():
                files.append(path)
            elif path.resolve() != out and path.resolve() not in seen:
                files += _walk(path, out, seen)
    except OSError as error:
        raise InputError(f"{folder}: cannot be read ({error.strerror}).") from error
    return files


def fingerprint(files: list[Path]) -> str:
    """Return a hash of the files' bytes, which does not change when they are moved."""
    total = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    return total.hexdigest()
