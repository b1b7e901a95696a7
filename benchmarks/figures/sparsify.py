"""The figures of the sparsifiers."""

from statistics import median

from . import block, load, number, pick, relabel, span, table

RATE = "M edges/s"
GRAPHS = {
    "digits": "The digits as a complete graph",
    "tags-math": "tags-math, as 1.6M pairs",
    "grid": "A grid's 15th power",
}
KINDS = {"GraphSparsifier": "graphs", "HypergraphSparsifier": "hypergraphs"}


def peer() -> str:
    """Error and time beside offline sampling."""
    rows = [
        {"": label}
        | {n: f"{number(r['error'])} ({number(r['seconds'])})" for n, r in _race(graph).items()}
        for graph, label in GRAPHS.items()
    ]
    setting = "The error at equal edges, and in brackets the seconds; medians of five."
    return block(load("sparsify", "peer").caption(setting, "approx-chol"), table(relabel(rows)))


def streams() -> str:
    """Long streams, and the command on files."""
    saved, files = load("sparsify", "streams"), load("sparsify", "files")
    rows = [
        {"": f"{row['edges'] / 1e6:g}M edges, {row['nodes']:,} nodes, {row['shape']}"}
        | {RATE: row[RATE]}
        | {f"peak {when}": median(row[when]) for when in ("MiB after 1M", "MiB at the end")}
        for row in saved["rows"]
    ]
    forms = ("SNAP", "CSV with long labels and weights")
    rows += [
        {"": f"The whole command, on {row['edges'] / 1e6:g}M lines of {form}", RATE: row[RATE]}
        for form, row in zip(forms, files["rows"], strict=True)
    ]
    return block(saved.caption("Each run is a new process.", beside=[files]), table(rows))


def modes() -> str:
    """Hypergraphs, windows and online sampling."""
    saved = load("sparsify", "modes")
    setting = "tags-math at `epsilon=0.5`, as pairs and as hyperedges. A window is 500,000 items."
    rows = pick(saved["rows"], "input", "mode", "error", "estimate", "M items/s")
    return block(saved.caption(setting), table(r | {"input": KINDS[r["input"]]} for r in rows))


def calibration() -> str:
    """How well epsilon and the estimate tell the error."""
    saved, rows = load("sparsify", "calibration"), []
    for kind, label in KINDS.items():
        runs = [run for run in saved["rows"] if run["kind"] == kind]
        inputs = len({run["input"] for run in runs})
        rows.append(
            {"": f"{inputs} {label}, of up to {max(run['nodes'] for run in runs):,} nodes"}
            | {
                k: span((r[k] for r in runs), ".2f")
                for k in ("error ÷ epsilon", "estimate ÷ error")
            }
        )
    setting = "At `epsilon` 0.3, 0.5 and 0.8, with hyperedges of up to 100 nodes."
    return block(saved.caption(setting), table(rows))


def clusters() -> str:
    """Spectral clustering before and after."""
    saved = load("sparsify", "clusters")
    setting = (
        "Ten clusters among scikit-learn's 1,797 digits and 2,500 of MNIST's, under the kernel "
        "`exp(−d² / (width · median d²))`. A cell has the adjusted Rand index against the labels, "
        "and in brackets the edges a node; one seed. Clusters are counted up to 20."
    )
    return block(saved.caption(setting), table(saved["rows"]))


def result() -> str:
    """The one result on the method's page."""
    return block(
        f"On {len(GRAPHS)} graphs, its one pass has at most {_worst_error():.2f} times the error "
        "of offline sampling by effective resistance, at the same number of edges."
    )


def _race(graph: str) -> dict[str, dict[str, float]]:
    rows = [row for row in load("sparsify", "peer")["rows"] if row["graph"] == graph]
    return {row["method"]: {k: median(row[k]) for k in ("error", "seconds")} for row in rows}


def _share(graph: str, what: str) -> float:
    race = _race(graph)
    return race["ours"][what] / race["peer"][what]


def _worst_error() -> float:
    return max(_share(graph, "error") for graph in GRAPHS)
