"""``thalweg neighbors``: from a file of rows to a file of their neighbours."""

import csv
import io
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from thalweg._io import Source, check_target, column_name, compressed_write, escape_formula
from thalweg._io.arrays import NpyFile, Reading, check_no_columns, is_npy, listed, read_grid
from thalweg.errors import InputError
from thalweg.neighbors._estimator import DenoisedNeighbors
from thalweg.neighbors._rows import NotFiniteError

LOG = logging.getLogger("thalweg.neighbors")
_PASSES, _ANSWERS, _QUERIES = 3, 2**20, 4096
# The fraction of the progress bar that fitting takes.
_FIT = 0.3


@dataclass
class _Matrix:
    """A file's rows. ``on_read`` is told the number of rows that have been read in all."""

    path: Path
    values: Any
    names: list[str] | None = None
    labels: list[str] | None = None
    on_read: Callable[[int], None] = lambda rows: None
    read: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        batch = self.values[rows]
        self.read += len(batch)
        self.on_read(self.read)
        return batch

    def label(self, row: int) -> str | int:
        return row if self.labels is None else self.labels[row]


def search_file(
    data: str,
    out: str,
    *,
    queries: str | None,
    options: dict[str, Any],
    reading: Reading,
    encoding: str | None,
    force: bool,
    on_step: Callable[[dict[str, Any]], None],
) -> dict[str, Any]:
    """Write a CSV of ``query,rank,neighbor,distance``, and return a summary with the diagnosis.

    Args:
        data: A table or a .npy.
        out: The CSV to write.
        queries: Another such file. None queries every row, and excludes the row itself.
        options: Keyword arguments for :class:`DenoisedNeighbors`.
        reading: The user's options for parsing the tables.
        encoding: The text encoding of the tables.
        force: Whether to replace ``out``.
        on_step: Called with the ``stage`` and the fraction that is ``done``.
    """
    paths = [Path(name).expanduser() for name in (data, queries) if name is not None]
    target = check_target(Path(out).expanduser(), force=force, inputs=paths)
    index = DenoisedNeighbors(**options)
    index._check_options()
    if all(map(is_npy, paths)):
        check_no_columns(paths[0], reading)
    on_step({"stage": "reading", "done": 0.0})
    stored = _load(paths[0], reading, encoding, needs_labels=True)
    asked = None
    if queries is not None:
        asked = _aligned(_load(paths[1], reading, encoding, needs_labels=is_npy(paths[0])), stored)
    if index.n_neighbors > (most := stored.shape[0] - (asked is None)):
        raise InputError(
            f"{paths[0]}: has too few rows for -k {index.n_neighbors}; {most} at most."
        )
    work = _PASSES * stored.shape[0]
    stored.on_read = lambda rows: on_step({"stage": "fitting", "done": _FIT * min(1, rows / work)})
    _finite(stored, index.fit)
    on_step({"stage": "diagnosing", "done": _FIT})
    diagnosis = index.diagnose() if asked is None else _finite(asked, index.diagnose)
    with (
        compressed_write(target, no_wider_than=paths, force=force) as file,
        io.TextIOWrapper(file, "utf-8", newline="") as text,
    ):
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["query", "rank", "neighbor", "distance"])
        writer.writerows(_answers(index, stored, asked, on_step))
    figures = {"expected_recall": diagnosis.expected_recall, "noise_ratio": diagnosis.noise_ratio}
    return (
        {"out": str(target), "rows": stored.shape[0], "columns": stored.shape[1]}
        | {"queries": (asked or stored).shape[0], "k": index.n_neighbors}
        | {"rank": index.rank_, "noise": index.noise_, "regime": diagnosis.regime}
        | {name: value if math.isfinite(value) else None for name, value in figures.items()}
    )


def _load(path: Path, reading: Reading, encoding: str | None, *, needs_labels: bool) -> _Matrix:
    if is_npy(path):
        return _Matrix(path, NpyFile(path))
    source = Source(path, encoding, LOG.warning)
    grid = read_grid(source, reading, needs_labels=needs_labels)
    if (gaps := np.argwhere(np.isnan(grid.values))).size:
        raise source.error(
            int(grid.lines[gaps[0, 0]]),
            f"column {grid.names[gaps[0, 1]]!r} has no number ({len(gaps):,} in all). Fill the "
            "gaps first, as `thalweg complete` does.",
        )
    if grid.text:
        LOG.warning("%s: left out as text: %s.", path, listed(grid.text))
    if grid.labels is None and reading.id_column is not None:
        LOG.warning("%s: has no column %r, so its rows are numbered.", path, reading.id_column)
    if twice := [label for label, count in Counter(grid.labels or ()).items() if count > 1]:
        LOG.warning("%s: more than one row has the label %s.", path, listed(twice))
    labels = None if grid.labels is None else list(map(escape_formula, grid.labels))
    return _Matrix(path, grid.values, grid.names if grid.form.headed else None, labels)


def _aligned(asked: _Matrix, stored: _Matrix) -> _Matrix:
    """Return the queries with the stored rows' columns: by name where both have names."""
    if asked.names is None or stored.names is None:
        if asked.shape[1] != stored.shape[1]:
            raise InputError(
                f"{asked.path}: has {asked.shape[1]} columns of numbers, but {stored.path} has "
                f"{stored.shape[1]}. Give both the same."
            )
        return asked
    places = {column_name(name): place for place, name in enumerate(asked.names)}
    if absent := [name for name in stored.names if column_name(name) not in places]:
        raise InputError(f"{asked.path}: has no numbers for {listed(absent)} of {stored.path}.")
    order = [places.pop(column_name(name)) for name in stored.names]
    if places:
        LOG.warning(
            "%s: these columns are left out, as the data lacks them: %s.",
            *(asked.path, listed(list(places))),
        )
    return replace(asked, values=asked.values[:, order])


def _finite(matrix: _Matrix, call: Callable[[Any], Any]) -> Any:
    try:
        return call(matrix)
    except NotFiniteError as error:
        raise InputError(
            f"{matrix.path}: row {error.row}, column {error.column} (from 0) is NaN or infinite. "
            "Drop the row, or fill the gaps first, as `thalweg complete` does."
        ) from None


def _answers(
    index: DenoisedNeighbors,
    stored: _Matrix,
    asked: _Matrix | None,
    on_step: Callable[[dict[str, Any]], None],
) -> Iterator[tuple[str | int, int, str | int, str]]:
    queries, count = asked or stored, index.n_neighbors
    total, step = queries.shape[0], max(1, min(_QUERIES, _ANSWERS // count))
    for start in range(0, total, step):
        stop = min(start + step, total)
        if asked is None:
            distances, ids = index._search_stored(np.arange(start, stop), count)
        else:
            distances, ids = index.kneighbors(asked[start:stop])
        for query, lengths, rows in zip(range(start, stop), distances, ids, strict=True):
            for rank, (length, row) in enumerate(zip(lengths.tolist(), rows.tolist(), strict=True)):
                yield queries.label(query), rank + 1, stored.label(row), f"{length:.6g}"
        on_step({"stage": "searching", "done": 1 - (1 - _FIT) * (1 - stop / total)})
