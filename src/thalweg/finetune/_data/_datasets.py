"""Rows that are not in a file: on the hub, in a ``save_to_disk`` folder, or in memory.

They are written out as JSON Lines, so that they are read, checked and hashed as any file is.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from thalweg._checks import import_extra
from thalweg._io import kind_of, storage_errors, without_nulls
from thalweg.errors import InputError
from thalweg.finetune._data._files import split_of
from thalweg.finetune._data._given import InMemory

_WORD = r"\w[\w.-]*"
_ON_HUB = re.compile(
    rf"(?P<name>{_WORD}/{_WORD})(?:/(?P<subset>{_WORD}))?"
    r"(?:@(?P<revision>[^:]+))?(?::(?P<split>.+))?"
)


def find_rows(
    source: str, notify: Callable[[str], None], *, held_out: bool
) -> Iterable[Mapping[str, Any]] | None:
    """Return the rows of a source, or None if it is an ordinary file or folder, or is missing."""
    path, split = Path(source), None
    if isinstance(source, InMemory):
        data = source.rows
    elif _is_saved(path):
        data = _load(source, lambda datasets: datasets.load_from_disk(source))
    elif path.exists():
        return None
    elif _is_saved(Path(folder := source.rpartition(":")[0] or source)):
        data = _load(source, lambda datasets: datasets.load_from_disk(folder))
        split = source.rpartition(":")[2]
    elif (found := _ON_HUB.fullmatch(source)) and not _is_mistyped_path(path):
        named = {"name": found["subset"], "revision": found["revision"], "split": found["split"]}
        data = _load(source, lambda datasets: datasets.load_dataset(found["name"], **named))
    else:
        return None
    if isinstance(data, Mapping):
        split = split or _choose_split(source, list(data), held_out=held_out)
        if split not in data:
            raise InputError(f"{source}: has no such split, only {', '.join(data)}.")
        if len(data) > 1:
            notify(f"{source}: using the split {split}, of {', '.join(data)}.")
        data = data[split]
    elif split is not None:
        raise InputError(f"{source}: has no splits. Drop :{split}.")
    return _rows_of(source, data)


def write_rows(rows: Iterable[Mapping[str, Any]], path: Path, source: str) -> Path:
    """Write one line per row, so that an error's line number is the row's number."""
    with storage_errors(path), path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            try:
                line = json.dumps({str(key): value for key, value in row.items()}, default=_plain)
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{source}, line {number}: cannot be read ({error}).") from error
            file.write(line + "\n")
    return path


def _is_saved(path: Path) -> bool:
    one = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return one or (path / "dataset_dict.json").is_file()


def _is_mistyped_path(path: Path) -> bool:
    """Whether a name that is not there was meant as a path, and so must not be sent to the hub."""
    return kind_of(path) is not None or Path(path.parts[0]).exists()


def _load(source: str, load: Callable[[Any], Any]) -> Any:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    purpose = f"{source}, which is no ordinary file or folder,"
    datasets = import_extra("datasets", extra="datasets", purpose=purpose)
    try:
        return load(datasets)
    except MemoryError:
        raise
    except Exception as error:  # The hub and each kind of file raise their own.
        reason = " ".join(str(error).split())[:400]
        missing = "" if Path(source).exists() else "no such file or folder, and it "
        raise InputError(f"{source}: {missing}cannot be loaded as a data set: {reason}") from error


def _choose_split(source: str, names: list[str], *, held_out: bool) -> str:
    wanted = "held out" if held_out else "train"
    fitting = [name for name in names if split_of(Path(name)) == wanted] or names
    if len(fitting) != 1:
        how = "Pass one" if isinstance(source, InMemory) else f"Name one, as in {source}:SPLIT"
        raise InputError(f"{source}: has the splits {', '.join(names) or 'none'}. {how}.")
    return fitting[0]


def _rows_of(source: str, data: Any) -> Iterable[Mapping[str, Any]]:
    library = type(data).__module__.partition(".")[0]
    if library == "datasets":
        return map(_without_padding, data)
    if library == "polars":
        return map(_without_padding, data.iter_rows(named=True))
    if library == "pyarrow":
        return (
            _without_padding(row) for batch in data.to_batches(256) for row in batch.to_pylist()
        )
    if library == "pandas":
        if data.ndim != 2 or not data.columns.is_unique:
            raise InputError(f"{source}: must be a data frame whose columns have different names.")
        rows = data.astype(object).where(data.notna(), None).itertuples(index=False, name=None)
        return (dict(zip(data.columns, row, strict=True)) for row in rows)
    return data


def _without_padding(row: Mapping[str, Any]) -> dict[str, Any]:
    return without_nulls(dict(row))


def _plain(value: Any) -> Any:
    """Convert an array to a list and a date to text, and any other object to a placeholder."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__module__ in ("datetime", "decimal", "uuid") or hasattr(value, "isoformat"):
        return str(value)
    # Not text, so a column of these that would be trained on is refused.
    return {"object": type(value).__name__}
