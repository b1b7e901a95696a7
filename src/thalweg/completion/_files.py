"""``thalweg complete``: from a file with gaps to the same file without them."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from thalweg._io import (
    Edit,
    Source,
    any_number,
    atomic_write,
    body,
    check_target,
    column_name,
    is_identifier,
    splice,
)
from thalweg._io.arrays import (
    Grid,
    NpyFile,
    Reading,
    check_memory,
    check_no_columns,
    is_npy,
    listed,
    read_grid,
)
from thalweg.completion._categories import find_categories, to_codes
from thalweg.completion._estimator import DeepMatrixImputer
from thalweg.completion._scores import fill_and_score
from thalweg.completion._table import moments
from thalweg.errors import InputError

LOG = logging.getLogger("thalweg.completion")
_DIGITS = 4
# What a fit takes for each cell, with its indices, their transpose and the held-out copy.
_CELL_BYTES = 160


@dataclass
class _Categorical:
    """A column of text that repeats a few values. ``codes`` has each cell's place among them."""

    name: str
    place: int
    categories: list[str]
    codes: np.ndarray


def complete_file(
    data: str,
    out: str,
    *,
    options: dict[str, Any],
    reading: Reading,
    encoding: str | None,
    force: bool,
    on_step: Callable[[dict[str, Any]], None],
) -> dict[str, Any]:
    """Write the file with its gaps filled, and return the error on cells that were held out.

    Args:
        data: A table or a .npy.
        out: The file to write, of the same kind.
        options: For :class:`DeepMatrixImputer`.
        reading: What the user says of the table.
        encoding: Of the table.
        force: Whether to replace ``out``.
        on_step: Called with the ``stage`` and the share that is ``done``.
    """
    path = Path(data).expanduser()
    target = check_target(Path(out).expanduser(), force=force, inputs=[path])
    imputer = DeepMatrixImputer(layout="table", **options)
    source = Source(path, encoding, LOG.warning)
    imputer._check_options()
    if path.exists() and is_npy(path) != (target.suffix.lower() == ".npy"):
        wanted = "end" if is_npy(path) else "not end"
        raise InputError(f"{target}: is written in the form of {path}, so must {wanted} in .npy.")
    on_step({"stage": "reading", "done": 0.0})
    grid = None if is_npy(path) else read_grid(source, reading)
    matrix = _load_npy(path, reading) if grid is None else grid.values
    names = [str(place) for place in range(matrix.shape[1])] if grid is None else grid.names
    gaps = np.isnan(matrix)
    if (empty := gaps.all(0)).all():
        raise InputError(f"{path}: has no numbers to fill the gaps from.")
    if empty.any():
        left = listed([names[place] for place in np.flatnonzero(empty)])
        LOG.warning("%s: left empty, as they have no number to go by: %s.", path, left)
    used, gaps[:, empty] = np.flatnonzero(~empty), False
    texts = [] if grid is None else _read_categories(source, grid, reading)
    values = np.column_stack([matrix[:, used].astype(np.float64), *(one.codes for one in texts)])
    levels = np.array([0] * len(used) + [len(one.categories) for one in texts])
    filled, scores = fill_and_score(imputer, values, levels, on_step)
    matrix[gaps] = filled[:, : len(used)][gaps[:, used]]
    if grid is None:
        with atomic_write(target, no_wider_than=[path], force=force) as file:
            np.save(file, matrix, allow_pickle=False)
    else:
        edits = _edits(grid, gaps, texts, filled[:, len(used) :])
        splice(source, grid.form, edits, target, force=force)
    on_step({"stage": "written", "done": 1.0})
    counts = np.isnan(values).sum(0).tolist()
    names = [names[place] for place in used] + [one.name for one in texts]
    columns = [
        {"name": name, "filled": count} | score
        for name, count, score in zip(names, counts, scores.pop("columns"), strict=True)
    ]
    summary = {
        "out": str(target),
        "rows": len(matrix),
        "filled": sum(counts),
        "rank": imputer.rank_,
    }
    passed = [name for name in grid.text if name not in names] if grid else []
    return summary | scores | {"columns": columns, "text_columns": passed}


def _read_categories(source: Source, grid: Grid, reading: Reading) -> list[_Categorical]:
    """Return the columns of text that hold categories."""
    left_alone = {column_name(name) for name in reading.text_columns}
    wanted = {column_name(name): name for name in grid.text if not is_identifier(name)}
    names = [column_name(name or str(at)) for at, name in enumerate(grid.form.names, 1)]
    places = [at for at, name in enumerate(names) if name in wanted.keys() - left_alone]
    if not (places := [at for at in places if at not in grid.places]):
        return []
    lines, rows, gaps = set(grid.lines.tolist()), list[list[str]](), np.isnan(grid.values)
    # NA may be a country or a grade, so it is a gap only where the numbers' gaps are spelled so.
    marks = {"", *reading.missing}
    for line, cells in body(source, grid.form):
        if line in lines:
            cells = [cell.strip() for cell in cells] + [""] * (len(names) - len(cells))
            marks |= {cells[grid.places[at]] for at in np.flatnonzero(gaps[len(rows)])}
            rows.append([cells[at] for at in places])
    found = []
    for place, column in zip(places, zip(*rows, strict=True), strict=True):
        known, name = find_categories(c for c in column if c not in marks), wanted[names[place]]
        # Beside a single value, a blank means "no" and is no gap.
        several = len({*(known or ())} - {"NA"}) > 1
        if known and several and not any(sign in one for one in known for sign in '"\r\n'):
            codes = to_codes(column, [cell in marks for cell in column], known)
            found.append(_Categorical(name, place, known, codes))
            if "NA" in known:
                cause = "is read as a category. If it marks a gap, pass --missing NA"
                LOG.warning("%s: NA in column %r %s.", source.path, name, cause)
    return found


def _load_npy(path: Path, reading: Reading) -> np.ndarray:
    check_no_columns(path, reading)
    file = NpyFile(path)
    fix = "Complete it in parts, or pass a sparse matrix to DeepMatrixImputer."
    check_memory(_CELL_BYTES * math.prod(file.shape), f"{path}: completing it", fix)
    matrix = file[:]
    for gap in reading.missing:
        value = any_number(gap)
        if value is None or not (found := matrix == value).any():
            LOG.warning("%s: no cell matches --missing %r.", path, gap)
        else:
            # Whole numbers have no NaN, and could not hold what is filled in.
            matrix = np.where(found, np.nan, matrix)
    if (infinite := np.argwhere(np.isinf(matrix))).size:
        row, column = infinite[0]
        raise InputError(f"{path}: row {row}, column {column} (from 0) is infinite. A gap is NaN.")
    return matrix


def _edits(
    grid: Grid, gaps: np.ndarray, texts: list[_Categorical], codes: np.ndarray
) -> Iterator[Edit]:
    deviations = moments(grid.values)[1]
    for row in np.flatnonzero(gaps.any(1) | np.isnan([one.codes for one in texts]).any(0)):
        cells = {
            one.place: one.categories[int(code)]
            for one, code in zip(texts, codes[row], strict=True)
            if np.isnan(one.codes[row])
        }
        for at in np.flatnonzero(gaps[row]):
            number = _spelled(float(grid.values[row, at]), float(deviations[at]), grid.decimal)
            cells[grid.places[at]] = grid.styles[at].spell(number)
        yield int(grid.lines[row]), cells


def _spelled(value: float, deviation: float, decimal: str) -> str:
    """Return a number to four digits of its column's deviation: more would be noise."""
    if deviation > 0:
        value = round(value, _DIGITS - 1 - math.floor(math.log10(deviation)))
    return repr(value + 0.0).removesuffix(".0").replace(".", decimal)
