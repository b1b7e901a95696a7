"""A plan as a table: ``step,batch_size,lr_factor``.

That is version 1. People also write it by hand, so it has no version marker. A later version would
add a ``version`` column.
"""

from pathlib import Path

import numpy as np

from thalweg._checks import check_version
from thalweg._io import Source, atomic_write
from thalweg.batching._columns import Columns

VERSION = 1
_NEEDED = {"step", "batch_size"}


def write_plan(path: Path, sizes: np.ndarray, factors: np.ndarray, *, force: bool = True) -> None:
    """Write the steps, numbered from 1, with factors that read back bit for bit."""
    with atomic_write(path, force=force) as file:
        file.write(b"step,batch_size,lr_factor\n")
        for step, row in enumerate(zip(sizes.tolist(), factors.tolist(), strict=True), 1):
            file.write(b"%d,%d,%r\n" % (step, *row))


def read_plan(source: Source, decimal: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the sizes, and the factors if the file has them."""
    needs = "the columns step, batch_size and lr_factor"
    table = Columns.read(
        source, lambda row: set(row) >= _NEEDED or "version" in row, needs, decimal
    )
    names = set(table.names)
    if "version" in names:
        newest = np.nan_to_num(table.numbers("version")).max()
        check_version(int(newest), VERSION, of=source.path)
    # With a misspelt column name, the factors would silently all be 1.
    if not names >= _NEEDED or ("lr_factor" not in names and names - _NEEDED - {"version"}):
        raise source.error(None, f"needs {needs}, and has {', '.join(table.names)}.")
    steps, sizes = table.numbers("step"), table.numbers("batch_size")
    table.require(
        steps == np.arange(len(steps)) + (steps[0] != 0),
        "step",
        "the next number, from 0 or 1 on (a plan has a row for every step)",
    )
    whole = np.isfinite(sizes) & (sizes >= 1) & (sizes == sizes.round())
    table.require(whole, "batch_size", "a whole number from 1 up")
    if "lr_factor" not in names:
        return sizes, None
    factors = table.numbers("lr_factor")
    table.require(np.isfinite(factors) & (factors >= 0), "lr_factor", "finite and at least 0")
    return sizes, factors
