"""The report of a run: its scores, the best program, and how that arose."""

import difflib
import itertools
import tempfile
from collections import Counter
from pathlib import Path

from thalweg._plaintext import printable
from thalweg._report import (
    Block,
    Code,
    Facts,
    Grid,
    Lines,
    Notes,
    Paragraph,
    Picture,
    Section,
    Series,
    write_page,
)
from thalweg.policy._evaluate import Evaluation
from thalweg.policy._files import REPORT
from thalweg.policy._folder import RunFolder
from thalweg.policy._history import History
from thalweg.policy._messages import Candidate
from thalweg.policy._sandbox import Limits
from thalweg.policy._selection import fittest
from thalweg.policy._tune import NOT_THE_PAPER

UNGUARDED = (
    "The programs run without the sandbox (isolation: process). That guards against accidents "
    "only: they can read your files and keys, and use the network."
)
_OPERATORS = {
    "initial": "given",
    "init": "a first design",
    "tune": "constants tuned, from",
    "e1": "a design unlike",
    "e2": "a design on the idea of",
    "m1": "logic changed, from",
    "m2": "constants changed, from",
    "m1_m": "logic changed after the picture of",
    "m2_m": "constants changed after the picture of",
}


def figure(score: float | None) -> str:
    """Return a score as the report and the terminal show it."""
    if score is None:
        return "none"
    return f"{score:,.0f}" if abs(score) >= 1000 else f"{score:.4g}"


def ends(folder: RunFolder) -> tuple[Candidate | None, Candidate | None]:
    """Return the best of the programs that were given, and the best of all."""
    candidates = folder.history.ordered()
    given = [one for one in candidates if one.operator == "initial"]
    start, best = (next(iter(fittest(some, 1)), None) for some in (given, candidates))
    return start, best


def winner(folder: RunFolder, limits: Limits) -> Candidate | None:
    """Return the best program, or the start if the best does no better on the test seeds."""
    start, best = ends(folder)
    if start is None or best is None or (before := folder.test(start, limits).score) is None:
        return best
    after = folder.test(best, limits).score
    return best if after is not None and after > before else start


def write_report(folder: RunFolder, limits: Limits, film: Block | None = None) -> None:
    """Write the page. The best program and the start are scored on the test seeds for it."""
    history, task, (start, leader) = folder.history, folder.task, ends(folder)
    best = winner(folder, limits)
    notes = [NOT_THE_PAPER] if folder.method == "tune" else []
    notes += [UNGUARDED] if limits.isolation == "process" else []
    summary: list[Block] = [Notes(notes)] if notes else []
    sections = [Section("", summary)]
    if best is None:
        lead, tone = f"None of the {len(history.candidates)} programs is valid.", "bad"
        summary.append(Facts(_effort(history)))
    else:
        before, after = folder.test(start, limits) if start else None, folder.test(best, limits)
        lead, tone = _verdict(best, after, before)
        if leader is not None and leader != best:
            lead, tone = _no_gain(leader, folder.test(leader, limits), after), "bad"
        scores = [
            ("Test score", figure(after.score), f"held-out seeds: {len(task.test_seeds)}"),
            ("Training score", figure(best.score), f"seeds: {len(task.train_seeds)}"),
        ]
        if start is not None and before is not None:
            scores.append(
                (
                    "Test score at the start",
                    figure(before.score),
                    f"training: {figure(start.score)}",
                )
            )
        summary += [Facts(scores + _effort(history)), *filter(None, [film]), _progress(folder)]
        sections.append(Section(f"The best program: {best.id}", [Code(printable(best.code))]))
        sections.append(Section("Its lineage", [Paragraph(_LINEAGE)]))
        sections += [_step(folder, one) for one in history.lineage(best.id)]
    sections.append(Section("All programs", [_table(history)]))
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch, REPORT)
        write_page(page, f"A control program for {task.name}", lead, sections, tone=tone)
        folder.files.write(REPORT, page.read_bytes())


_LINEAGE = (
    "The best program and its ancestors, oldest first: each with its idea, its change from its "
    "first parent, and its worst training episode."
)


def _verdict(best: Candidate, after: Evaluation, before: Evaluation | None) -> tuple[str, str]:
    if after.score is None:
        return f"The best program fails on the test seeds: {printable(after.error or '')}.", "bad"
    lead = f"The best program scores {figure(after.score)} on the test seeds"
    if best.operator == "initial":
        return f"Nothing beat the start on the training seeds. {lead}.", ""
    if before is None or before.score is None:
        return f"{lead}.", ""
    return f"{lead}, up from {figure(before.score)}.", "good"


def _no_gain(leader: Candidate, own: Evaluation, start: Evaluation) -> str:
    outcome = "fails" if own.score is None else f"scores {figure(own.score)}"
    return (
        f"No gain over the start, which stays the best. Program {leader.id} leads on the training "
        f"seeds, but {outcome} on the test seeds, where the start scores {figure(start.score)}."
    )


def _effort(history: History) -> list[tuple[str, str, str]]:
    if not history.replies and not history.unbilled:
        return []
    made = Counter(one.status for one in history.ordered() if one.operator != "initial")
    outcomes = ", ".join(f"{count} {status}" for status, count in made.most_common())
    unbilled = float(sum(history.unbilled.values()))
    remark = f"{unbilled:.4f} of it is the worst case of calls without a bill" if unbilled else ""
    return [
        ("Proposals", str(made.total()), outcomes),
        ("Spent", f"{float(history.spent):.4f}", remark or "at the prices given"),
    ]


def _progress(folder: RunFolder) -> Lines:
    valid = [(one.id, one.score) for one in folder.history.ordered() if one.score is not None]
    ids, scores = [id for id, _ in valid], [score for _, score in valid]
    bests = list(itertools.accumulate(scores, max))
    # A staircase: the best stays what it is until a better one comes.
    across = [*sorted(ids + ids[1:]), max(folder.history.candidates)]
    stairs = Series("best so far", across, [best for best in bests for _ in range(2)])
    each = Series("valid programs", ids, scores, "dots" if len(ids) > 60 else "scatter", 1)
    return Lines("Training score", "program", [stairs, each])


def _step(folder: RunFolder, one: Candidate) -> Section:
    blocks: list[Block] = [Paragraph(printable(one.thought))] if one.thought else []
    parent = folder.history.candidates.get(one.parents[0]) if one.parents else None
    score = f"score {figure(one.score)}"
    if parent is None:
        blocks.append(Code(printable(one.code), beside=True))
    else:
        old, new = (printable(each.code).splitlines() for each in (parent, one))
        lines = difflib.unified_diff(old, new, f"program {parent.id}", f"program {one.id}", n=2)
        text = "\n".join(line.rstrip("\n") for line in lines)
        blocks.append(Code(text, diff=True, beside=True))
    if (image := folder.picture(one.id)) is not None:
        blocks.append(Picture(f"The worst training episode of program {one.id}", image))
    origin = f"{_OPERATORS.get(one.operator, '')} {' and '.join(map(str, one.parents))}".strip()
    return Section(f"Program {one.id}, {score}: {origin}", blocks)


def _table(history: History) -> Grid:
    rows = [
        (
            str(one.id),
            one.operator,
            ", ".join(map(str, one.parents)),
            one.status,
            "" if one.score is None else figure(one.score),
            printable(one.error or one.thought),
        )
        for one in history.ordered()
    ]
    header = ("program", "operator", "parents", "status", "score", "idea or error")
    return Grid(header, rows, folded=f"Show all {len(rows)}")
