"""Sparsifying a whole file, matrix or networkx graph in one call."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from thalweg._checks import check_number
from thalweg._io import Source, check_target, packing
from thalweg.errors import InputError
from thalweg.sparsify._files import _open as files
from thalweg.sparsify._files._format import GraphFile, Options
from thalweg.sparsify._input import read_matrix
from thalweg.sparsify._settings import check_options
from thalweg.sparsify._sparsifier import GraphSparsifier, HypergraphSparsifier

LOG = logging.getLogger("thalweg.sparsify")


@dataclass(frozen=True)
class Sparsified:
    """What :func:`sparsify` returns.

    Attributes:
        result: As the sparsifier's ``result()`` gives it.
        labels: What the source calls each node. An edge list's labels are text.
        sparsifier: For ``error_estimate()``, ``min_cut()`` and the counters.
    """

    result: Any
    labels: Sequence[Any] = field(repr=False)
    sparsifier: Any
    _file: GraphFile | None = field(default=None, repr=False)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        force: bool = False,
        round_weights: float | None = None,
    ) -> None:
        """Write the result in the format that was read, with the original labels.

        Args:
            path: The file, which is compressed if its name ends in .gz, .xz, .bz2 or .zst.
            force: Replace a file that exists, though never the source.
            round_weights: Multiply the weights by this and round them, for tools that need
                whole numbers.

        Raises:
            ValueError: If the source was no file, ``path`` is taken, or a weight would round to 0.
        """
        if self._file is None:
            raise InputError("Only what was read from a file can be saved. Use scipy.io.mmwrite.")
        target = check_target(Path(path).expanduser(), force=force, inputs=[self._file.source.path])
        if isinstance(self.result, tuple):
            edges, weights = self.result
        else:
            upper = sparse.triu(self.result, 1, format="coo")
            edges, weights = np.column_stack([upper.row, upper.col]), upper.data
        if round_weights is not None:
            weights = _rounded(weights, round_weights)
        with packing(target, no_wider_than=[self._file.source.path], force=force) as file:
            for text in self._file.lines(edges, weights):
                file.write(text.encode())


def _rounded(weights: np.ndarray, factor: float) -> np.ndarray:
    check_number("round_weights", factor, positive=True)
    if (
        len(weights)
        and not 0.5 < float(weights.min()) * factor <= float(weights.max()) * factor < 1e15
    ):
        raise InputError(
            f"The weights run from {weights.min():.3g} to {weights.max():.3g}, so times {factor:g} "
            "some would round to 0 or have over 15 digits. Choose another factor."
        )
    return np.rint(weights * factor)


def open_source(path: str | os.PathLike[str], encoding: str | None) -> Source:
    """Return a file whose notices are logged, each once."""
    return Source(Path(path).expanduser(), encoding, functools.cache(LOG.warning))


def _in_memory(source: Any) -> tuple[Sequence[Any], tuple[Any, Any]]:
    """Return the labels and the edges of a matrix, a hypergraph or a networkx graph."""
    # Whoever has such a graph has imported networkx.
    if "networkx" in sys.modules and isinstance(source, sys.modules["networkx"].Graph):
        numbers = {label: number for number, label in enumerate(source)}
        edges = list(source.edges(data="weight", default=1))
        try:
            weights = np.array([weight for *_, weight in edges], float)
        except (TypeError, ValueError) as error:
            raise InputError(f"Each edge's weight must be a number ({error}).") from error
        pairs = np.array([(numbers[u], numbers[v]) for u, v, _ in edges], int).reshape(-1, 2)
        if source.is_directed():
            LOG.warning("The graph is directed, so it stands for (A + A.T) / 2.")
        return list(numbers), (pairs, weights / 2 if source.is_directed() else weights)
    if isinstance(source, tuple) and len(source) == 2 and sparse.issparse(source[0]):
        return range(source[0].shape[-1]), source
    if not sparse.issparse(source):
        raise InputError(
            "source must be a path, a scipy.sparse matrix, (incidence, weights) or a networkx "
            f"graph, got a {type(source).__name__}."
        )
    arrivals, matrix = read_matrix("source", source), sparse.csr_array(source).astype(float)
    if matrix.nnz and abs(matrix - matrix.T).max() > 1e-6 * matrix.max():
        LOG.warning("The matrix is not symmetric, so it stands for (A + A.T) / 2.")
    return range(source.shape[0]), (arrivals.nodes, arrivals.weights)


def sparsify(
    source: Any,
    *,
    budget: int | None = None,
    epsilon: float | None = None,
    window: int | None = None,
    format: str | None = None,
    seed: int = 0,
    encoding: str | None = None,
    separator: str | None = None,
    header: bool | None = None,
    columns: str | Sequence[str | int] | None = None,
    decimal: str | None = None,
    on_step: Callable[[dict[str, Any]], None] | None = None,
) -> Sparsified:
    """Sparsify a graph or a hypergraph. A file is streamed, so it may be larger than memory.

    Repeats add up, so a list that has each edge in both directions doubles every weight. Any guess
    about a file is logged as a warning.

    Args:
        source: A path, a square sparse matrix, a hypergraph's ``(incidence, weights)``, or a
            networkx graph. If it is directed or not symmetric, it stands for ``(A + A.T) / 2``.
        budget: The most edges of the result; at least twice the nodes.
        epsilon: In place of a budget, the error to aim for.
        window: Keep only what stands for this many of the last items.
        format: ``"snap"``, ``"csv"``, ``"mtx"``, ``"hmetis"`` or ``"hif"``. By default the file's
            name or first line tells.
        seed: The source of all coins.
        encoding: The file's, if it is not UTF-8, UTF-16 or Windows-1252.
        separator: What stands between an edge list's cells; ``"space"`` means any blanks.
        header: Whether an edge list has one.
        columns: Its two labels and perhaps its weight, by name or counted from 1.
        decimal: The mark in its weights, ``"."`` or ``","``.
        on_step: Called with the ``stage``, which is the pass for ``"labels"`` or ``"edges"``, and
            the share of the file that is ``done`` in it.

    Raises:
        ValueError: If an option is out of range, or the source is faulty. A file's line is named.

    Example:
        >>> small = sparsify(sparse.csr_array(1 - np.eye(100)), epsilon=0.5)
        >>> small.sparsifier.n_seen, small.result.nnz // 2
        (4950, 1600)
    """
    check_options(budget, epsilon, window, seed)
    options = files.read_options(separator, header, columns, decimal)

    def report(stage: str, share: float) -> None:
        if on_step is not None:
            on_step({"stage": stage, "done": share})

    batches: Iterable[tuple[Any, Any]]
    if isinstance(source, str | os.PathLike | Source):
        text = source if isinstance(source, Source) else open_source(source, encoding)
        kind = files.find_format(text, format)
        file = files.open_graph(text, kind, options, functools.partial(report, "labels"))
        labels, batches = file.labels, file.batches(functools.partial(report, "edges"))
        hyper, where = kind in files.HYPER_FORMATS, f"{text.path}: "
    elif options != Options() or format is not None or encoding is not None:
        raise InputError("format, encoding, separator, header, columns and decimal are for files.")
    else:
        labels, whole = _in_memory(source)
        file, batches, hyper, where = None, [whole], isinstance(source, tuple), ""
    try:
        sparsifier = (HypergraphSparsifier if hyper else GraphSparsifier)(
            len(labels), budget=budget, epsilon=epsilon, window=window, seed=seed
        )
    except InputError as error:
        raise InputError(f"{where}{error}") from None
    for batch in batches:
        sparsifier.update(*batch)
    return Sparsified(sparsifier.result(), labels, sparsifier, file)
