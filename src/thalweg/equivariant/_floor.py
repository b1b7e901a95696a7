"""The error floor: the lowest squared error that a last layer can reach, summed over the target."""

import warnings

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from thalweg._io.arrays import check_memory
from thalweg.equivariant._colours import means
from thalweg.equivariant._labels import distinct, first_places
from thalweg.equivariant._table import Table

_STEPS = 20_000
_FIX = "Pass fewer inputs, or give the network a readout."


def class_means(y: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Return (colours, channels): the mean of ``y`` over each colour."""
    flat, values = colours.ravel(), y.reshape(colours.size, -1)
    # Subtract one member first, so that a colour whose values are equal has exactly that mean.
    members = values[first_places(flat)]
    sums = np.stack([np.bincount(flat, column) for column in (values - members[flat]).T], axis=1)
    return members + sums / np.bincount(flat)[:, None]


def within_colours(y: np.ndarray, colours: np.ndarray) -> float:
    """Return the error of a readout, which is any function of the output's colour."""
    return float(np.square(y - class_means(y, colours)[colours]).sum())


def beyond_counts(y: np.ndarray, colours: np.ndarray, hidden: np.ndarray, table: Table) -> float:
    """Return the extra error without a readout, where the output is linear in colour counts."""
    # Entries of one colour have the same counts, so one weighted row stands for them all.
    inputs, entries = np.divmod(first_places(colours), colours.shape[1])
    check_memory(64 * len(inputs) * hidden.shape[1], "The error floor without a readout", _FIX)
    pairs = table.pairs[entries].astype(np.int64) * (int(hidden.max()) + 1) + hidden[inputs]
    columns = distinct(np.hstack([pairs, -1 - table.rows[entries, None]]))
    weights = np.sqrt(np.bincount(colours.ravel()))
    rows = np.arange(len(inputs)).repeat(columns.shape[1])
    design = scipy.sparse.csr_array((weights[rows], (rows, columns.ravel())))
    design = design @ scipy.sparse.diags_array(1 / scipy.sparse.linalg.norm(design, axis=0))
    error = 0.0
    for wanted in (class_means(y - y.mean((0, 1)), colours) * weights[:, None]).T:
        found, reason = scipy.sparse.linalg.lsqr(
            design, wanted, atol=1e-14, btol=1e-14, conlim=0, iter_lim=_STEPS
        )[:2]
        if reason > 5:
            warnings.warn(
                f"Least squares did not converge, so the true floor may be lower. {_FIX}",
                RuntimeWarning,
                stacklevel=3,
            )
        error += float(np.square(design @ found - wanted).sum())
    return error


def of_one_layer(y: np.ndarray, x: np.ndarray, table: Table, tol: float) -> float:
    """Return the error of a lone layer, which is linear in the neighbourhoods' means."""
    error = 0.0
    for band in table.bands():
        rows = len(x) * len(band.entries)
        check_memory(32 * rows * len(band.orbits) * x.shape[2], "The floor of one layer", _FIX)
        design = np.concatenate(list(means(x, band)), axis=-1).reshape(rows, -1)
        wanted = y[:, band.entries].reshape(rows, -1)
        basis, sizes, _ = np.linalg.svd(design - design.mean(0), full_matrices=False)
        # A mean that is constant on paper varies by rounding, and nothing may be fitted to that.
        basis = basis[:, sizes > tol * np.sqrt(rows)]
        wanted = wanted - wanted.mean(0)
        error += float(np.square(wanted - basis @ (basis.T @ wanted)).sum())
    return error
