"""The ``verify`` function, which checks its options before any heavy library is loaded."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from thalweg._checks import check_choice
from thalweg._io import check_target
from thalweg.verify._catalogue import list_papers
from thalweg.verify._machine import hardware, versions

VERSION = 1


def verify(
    names: str | Sequence[str] | None = None,
    *,
    full: bool = False,
    report: str | os.PathLike[str] | None = None,
    force: bool = False,
    on_paper: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Run the papers' experiments on this machine, and judge their claims.

    Args:
        names: The papers, from :func:`list_papers`. None means all.
        full: Whether to use more seeds, whole hyperparameter grids and longer runs.
        report: An HTML file to write. It is rewritten after each paper.
        force: Write over an existing report.
        on_paper: Called with each paper's entry as soon as it is checked.

    Returns:
        ``papers``, each with its ``name``, ``seconds``, ``scale``, raw ``figures``, ``claims`` and
        ``error`` (a traceback if the check itself broke); and ``versions`` and ``hardware``. A
        claim has the ``claim``, its ``verdict`` ("holds", "not shown" or "not tested"), the
        ``paper``'s figure, what was ``measured`` and the ``rule``.

    Raises:
        ValueError: If a name is unknown, or the report cannot be written where asked.
    """
    titles = list_papers()
    wanted = (
        [names]
        if isinstance(names, str)
        else list(dict.fromkeys(titles if names is None else names))
    )
    for name in wanted:
        check_choice("NAME", name, titles)
    page = None if report is None else check_target(Path(report).expanduser(), force=force)
    from thalweg._report import drawn
    from thalweg.verify._check import LOG, check_paper
    from thalweg.verify._page import write_report

    result: dict[str, Any] = {"version": VERSION, "full": full, "papers": []}
    result |= {"versions": versions(), "hardware": hardware()}
    blocks = {}
    for number, name in enumerate(wanted, 1):
        LOG.info("Checking %s (%s of %s)", name, number, len(wanted))
        entry, evidence = check_paper(name, titles[name], full=full)
        result["papers"].append(entry)
        if on_paper is not None:
            on_paper(entry)
        if page is not None:
            # Another command may have taken the name while the first paper ran.
            check_target(page, force=force or number > 1)
            blocks[name] = drawn(evidence)
            # A pipe takes one page only.
            if number == len(wanted) or page.is_file() or not page.exists():
                write_report(page, result, blocks)
    if page is not None:
        LOG.info("Report: %s", page)
    return result
