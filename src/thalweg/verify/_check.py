"""Running one paper's experiment, and applying its rules."""

import logging
import time
import traceback
from typing import Any

from thalweg._report import Block
from thalweg.compare.internal import describe
from thalweg.errors import MissingExtraError
from thalweg.verify._catalogue import load_paper
from thalweg.verify._paper import Claim, Evidence, NotTestedError

LOG = logging.getLogger("thalweg.verify")
_UNTESTED = (NotTestedError, MissingExtraError)


def check_paper(name: str, title: str, *, full: bool) -> tuple[dict[str, Any], list[Block]]:
    """Return a paper's entry in the JSON, and its tables and plots."""
    started, paper, fault = time.perf_counter(), load_paper(name), None
    try:
        evidence = paper.experiment(full)
        findings = [_judge(claim, evidence) for claim in paper.claims]
    except _UNTESTED as missing:
        evidence, findings = Evidence("", {}), [("not tested", str(missing))] * len(paper.claims)
    except Exception as error:
        # An error in one check must not pass for a verdict, or lose the other papers' results.
        fault = traceback.format_exc()
        LOG.error("The check of %s broke:\n%s", name, fault)
        broke = f"The check broke: {type(error).__name__}: {error}"
        evidence, findings = Evidence("", {}), [("not tested", broke)] * len(paper.claims)
    claims = [
        {"claim": claim.sentence, "verdict": verdict, "paper": claim.paper}
        | {"measured": measured, "rule": claim.rule}
        for claim, (verdict, measured) in zip(paper.claims, findings, strict=True)
    ]
    entry: dict[str, Any] = {"name": name, "title": title, "authors": paper.authors}
    entry |= {"link": paper.link, "seconds": time.perf_counter() - started, "claims": claims}
    entry |= {"scale": evidence.scale, "figures": describe(evidence.figures), "error": fault}
    return entry, list(evidence.blocks)


def _judge(claim: Claim, evidence: Evidence) -> tuple[str, str]:
    try:
        holds, measured = claim.judge(evidence.figures)
    except _UNTESTED as missing:
        return "not tested", str(missing)
    return "holds" if holds else "not shown", measured
