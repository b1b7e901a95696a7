"""The saved runs of ``thalweg verify``, which ``benchmarks/claims.py`` writes."""

from typing import Any

from ._markdown import block, table
from ._saved import Saved


def run_name(name: str, *, full: bool, data: bool) -> str:
    """Return where a run is saved, under ``results/`` and without its suffix."""
    return f"claims/{name}{'.full' if full else ''}{'.data' if data else ''}"


def paper(name: str, *, full: bool = False, data: bool = False) -> dict[str, Any]:
    """Return a paper's entry in a saved run: its ``claims``, ``scale`` and raw ``figures``."""
    return saved_run(name, full=full, data=data)["papers"][0]


def claims(name: str, *, full: bool = False, data: bool = False) -> str:
    """Return a saved run's command and scale, and each claim with its verdict."""
    run = saved_run(name, full=full, data=data)
    (entry,) = run["papers"]
    rows = [
        {"Claim": one["claim"], "Verdict": one["verdict"], "Measured": one["measured"]}
        for one in entry["claims"]
    ]
    return block(run.caption(entry["scale"]), table(rows))


def saved_run(name: str, *, full: bool = False, data: bool = False) -> Saved:
    """Return a whole saved run."""
    command = f"thalweg verify {name}{' --full' if full else ''}"
    if data:
        command = f"THALWEG_DATA=DIR {command}"
    return Saved(run_name(name, full=full, data=data), command)
