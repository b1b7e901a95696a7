"""Sparsifying a whole file, matrix or networkx graph in one call."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
from scipy import sparse

from thalweg._checks import check_integer, check_number
from thalweg._io import Source, check_target, compressed_write
from thalweg._io.arrays import check_memory
from thalweg.errors import InputError
from thalweg.sparsify._files import _open as files
from thalweg.sparsify._files._format import GraphFile, Options
from thalweg.sparsify._settings import check_options
from thalweg.sparsify._sources import read_source
from thalweg.sparsify._sparsifier import GraphSparsifier, HypergraphSparsifier

LOG = logging.getLogger("thalweg.sparsify")
# The epsilon at which the search for a size that keeps some clusters begins, and the bytes that a
# reduction needs for each edge of the budget.
_FIRST_EPSILON, _BYTES_PER_EDGE = 0.5, 500


@dataclass(frozen=True)
class Sparsified:
    """What :func:`sparsify` returns.

    Attributes:
        result: As the sparsifier's ``result()`` gives it.
        labels: Each node's name in the source. An edge list's labels are strings.
        sparsifier: For ``error_estimate()``, ``resolved_clusters()``, ``min_cut()`` and the
            counters.
    """

    result: Any
    labels: Sequence[Any] = field(repr=False)
    sparsifier: Any
    _file: GraphFile | None = field(default=None, repr=False)
    _restore: Callable[[Any], Any] | None = field(default=None, repr=False)

    def like_source(self) -> Any:
        """Return the result in the type of the graph that was given.

        An ``edge_index`` comes back as ``(edge_index, edge_weight)``, with both directions. A
        networkx graph keeps its nodes' attributes, and of its edges' only the weight.

        Raises:
            ValueError: If the source was a file; see :meth:`save`.
        """
        if self._restore is None:
            raise InputError("The source was a file. Use save(path) to write one like it.")
        return self._restore(self.result)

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
        with compressed_write(target, no_wider_than=[self._file.source.path], force=force) as file:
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


def sparsify(
    source: Any,
    *,
    budget: int | None = None,
    epsilon: float | None = None,
    clusters: int | None = None,
    window: int | None = None,
    weight: str | None = "weight",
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

    In a list of edges repeats add up, so one that has each edge in both directions doubles every
    weight; an ``edge_index`` is read as a matrix, and does not. Any guess about a file is logged as
    a warning.

    Args:
        source: A path; a square matrix, sparse or dense; an ``edge_index`` or ``(edge_index,
            edge_weight)`` as in PyG; a data frame of edges; a networkx graph; or a hypergraph's
            ``(incidence, weights)``. A directed graph stands for ``(A + A.T) / 2``.
        budget: The maximum number of edges in the result; at least twice the number of nodes.
        epsilon: In place of a budget, the error to aim for.
        clusters: In place of either, the number of clusters that spectral clustering must still
            find. The size doubles from that of ``epsilon=0.5`` until they are resolved, and each
            size reads the source again.
        window: Sparsify only this many of the last edges or hyperedges (a sliding window).
        weight: The attribute of a networkx graph, or the column of a data frame, that holds the
            weights. None gives every edge a weight of 1.
        format: ``"snap"``, ``"csv"``, ``"mtx"``, ``"hmetis"`` or ``"hif"``. By default it is
            detected from the file's name or first line.
        seed: The random seed of the sampling.
        encoding: The file's text encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        separator: The delimiter of an edge list; ``"space"`` means any whitespace.
        header: Whether an edge list has a header row.
        columns: The columns of an edge's two nodes and optionally its weight, by name or counted
            from 1.
        decimal: The decimal mark of the weights, ``"."`` or ``","``.
        on_step: Called with the ``stage``, which is the pass for ``"labels"`` or ``"edges"``, and
            the fraction of the file that is ``done`` in it.

    Raises:
        ValueError: If an option is out of range, or the source is faulty. A file's line is named.
            Also if it would take over half of the edges to keep ``clusters``.

    Example:
        >>> small = sparsify(sparse.csr_array(1 - np.eye(100)), epsilon=0.5)
        >>> small.sparsifier.n_seen, small.result.nnz // 2
        (4950, 1600)
    """
    if clusters is not None:
        check_integer("clusters", clusters, least=2)
        if budget is not None or epsilon is not None:
            raise InputError("clusters chooses the size, so leave out budget and epsilon.")
        epsilon = _FIRST_EPSILON
    check_options(budget, epsilon, window, seed)
    options = files.read_options(separator, header, columns, decimal)
    text, memory, kind = None, None, ""
    if isinstance(source, str | os.PathLike | Source):
        if weight != "weight":
            raise InputError(
                "weight is for networkx graphs and data frames. For a file, use columns."
            )
        text = source if isinstance(source, Source) else open_source(source, encoding)
        kind = files.find_format(text, format)
    elif options != Options() or format is not None or encoding is not None:
        raise InputError("format, encoding, separator, header, columns and decimal are for files.")
    else:
        memory = read_source(source, weight)
    hyper = memory.hyper if memory else kind in files.HYPER_FORMATS
    if hyper and clusters is not None:
        raise InputError("clusters is for graphs. For a hypergraph, give epsilon or budget.")

    def report(stage: str, share: float) -> None:
        if on_step is not None:
            on_step({"stage": stage, "done": share})

    def run(budget: int | None, epsilon: float | None) -> Sparsified:
        batches: Iterable[tuple[Any, Any]]
        if memory:
            file, labels, batches = None, memory.labels, [memory.batch]
        else:
            file = files.open_graph(
                cast(Source, text), kind, options, functools.partial(report, "labels")
            )
            labels, batches = file.labels, file.batches(functools.partial(report, "edges"))
        try:
            sparsifier = (HypergraphSparsifier if hyper else GraphSparsifier)(
                len(labels), budget=budget, epsilon=epsilon, window=window, seed=seed
            )
        except InputError as error:
            raise InputError(f"{text.path}: {error}" if text else str(error)) from None
        for batch in batches:
            sparsifier.update(*batch)
        restore = memory.restore if memory else None
        return Sparsified(sparsifier.result(), labels, sparsifier, file, restore)

    done = run(budget, epsilon)
    while clusters and (budget := _budget_to_try(done.sparsifier, clusters, window)):
        done = run(budget, None)
    return done


def _budget_to_try(sparsifier: GraphSparsifier, clusters: int, window: int | None) -> int | None:
    """Return a larger budget, or None if this one keeps the clusters."""
    if not sparsifier.error_estimate():
        return None
    if (resolved := sparsifier.resolved_clusters(most=clusters)) == clusters:
        return None
    edges, budget = min(sparsifier.n_seen, window or sparsifier.n_seen), 2 * sparsifier.budget
    if 2 * budget > edges:
        raise InputError(
            f"No sparsifier with at most half of the {edges:,} edges keeps {clusters} clusters: "
            f"one of {sparsifier.budget:,} resolves {resolved}. The groups are too weakly set "
            "apart. Use a narrower kernel, or keep each node's heaviest edges instead."
        )
    fix = "Use a narrower kernel, or ask for fewer."
    check_memory(_BYTES_PER_EDGE * budget, f"Keeping {clusters} clusters", fix)
    return budget
