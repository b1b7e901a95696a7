"""From one file to another, with the figures that the command prints."""

from pathlib import Path
from typing import Any

import numpy as np

from thalweg._checks import check_number
from thalweg._io import check_target
from thalweg.errors import InputError
from thalweg.sparsify._api import open_source, sparsify
from thalweg.sparsify._files._open import HYPER_FORMATS, find_format, format_by_name

MOST_CLUSTERS = 20


def sparsify_file(
    source: Path,
    target: Path,
    options: dict[str, Any],
    *,
    min_cut: bool,
    force: bool,
    round_weights: float | None,
) -> dict[str, Any]:
    """Sparsify a file with the ``options`` of :func:`sparsify`, checking what it can up front."""
    source, target = source.expanduser(), target.expanduser()
    check_target(target, force=force, inputs=[source])
    # The file is opened once, since detecting the encoding takes a pass over it.
    text = open_source(source, options["encoding"])
    kind = find_format(text, options["format"])
    named = format_by_name(target)
    if named not in (None, kind, format_by_name(source)) and {kind, named} != {"snap", "csv"}:
        raise InputError(
            f"{target}: is named like {named} output, but the format would be {kind}. Rename it."
        )
    if min_cut and kind in HYPER_FORMATS:
        raise InputError(f"{source}: is a hypergraph, and --min-cut is for graphs. Leave it out.")
    if round_weights is not None:
        check_number("round_weights", round_weights, positive=True)
    done = sparsify(text, **options)
    sparsifier, hyper = done.sparsifier, kind in HYPER_FORMATS
    figures = {
        "format": kind,
        "nodes": len(done.labels),
        "budget": sparsifier.budget,
        "edges_in": sparsifier.n_seen,
        "edges_out": len(done.result[1]) if hyper else done.result.nnz // 2,
        "error_estimate": sparsifier.error_estimate(),
    }
    if not hyper:
        most = max(MOST_CLUSTERS, options["clusters"] or 0)
        figures["resolved_clusters"] = sparsifier.resolved_clusters(most=most)
    if min_cut:
        value, side = sparsifier.min_cut()
        figures["min_cut"] = {
            "value": value,
            "side": [done.labels[i] for i in np.flatnonzero(side).tolist()],
        }
    done.save(target, force=force, round_weights=round_weights)
    return figures
