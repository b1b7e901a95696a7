"""What ``evolve`` leaves: the policy's file, the animation, the report and the result."""

import json
from typing import Any

from thalweg import __version__
from thalweg._report import Block, Paragraph, Picture
from thalweg.policy._animation import animation
from thalweg.policy._evaluate import evaluate
from thalweg.policy._export import standalone
from thalweg.policy._files import ANIMATION, POLICY, REPORT, RESULT, VERSION
from thalweg.policy._folder import RunFolder
from thalweg.policy._messages import Candidate
from thalweg.policy._page import ends, figure, winner, write_report
from thalweg.policy._pictures import facts
from thalweg.policy._replay import NoReplayError
from thalweg.policy._sandbox import Limits
from thalweg.policy._task import LOG

_ORIGINS = {
    "initial": "It is the program that the run started from.",
    "tune": "Its constants were tuned by CMA-ES, which is not the paper's method (MLES).",
}


def write_policy(folder: RunFolder, best: Candidate) -> None:
    """Write ``policy.py``, and remove the results that describe another program."""
    test = folder.history.tests.get(best.id)
    held_out = "not yet measured" if test is None else figure(test.score)
    remarks = [
        f"Program {best.id} for {folder.task.name}. Training score {figure(best.score)}, "
        f"test score {held_out}.",
        _ORIGINS.get(best.operator, "A language model wrote it."),
    ]
    folder.files.remove(RESULT, REPORT, ANIMATION)
    folder.files.write(POLICY, standalone(best.code, folder.task, remarks))


def finish(folder: RunFolder, limits: Limits, effort: dict[str, Any]) -> dict[str, Any]:
    """Score the best on the test seeds, write all results, and return ``result.json``."""
    task, film = folder.task, None
    LOG.info("Scoring on the test seeds, and drawing the report.")
    start, best = ends(folder)[0], winner(folder, limits)
    result = {"version": VERSION, "thalweg": __version__, "environment": task.name}
    result |= {"method": folder.method, "isolation": limits.isolation} | effort
    result |= {"train_seeds": len(task.train_seeds), "test_seeds": len(task.test_seeds)}
    for name, one in (("start", start), ("best", best)):
        result[name] = None
        if one is not None:
            test = folder.test(one, limits)
            scores = {"train_score": one.score, "test_score": test.score, "test_error": test.error}
            result[name] = {"id": one.id, "thought": one.thought} | scores
    if best is not None:
        write_policy(folder, best)
        film = _animation_block(folder, best, limits)
    write_report(folder, limits, film)
    files = {"policy": POLICY, "report": REPORT, "animation": ANIMATION}
    result |= {key: name if (folder.path / name).exists() else None for key, name in files.items()}
    folder.files.write(RESULT, json.dumps(result, indent=2, allow_nan=False).encode() + b"\n")
    return result


def _animation_block(folder: RunFolder, best: Candidate, limits: Limits) -> Block:
    # The first test seed, whatever happens on it: the best episode would flatter.
    played = evaluate(best.code, folder.task, seeds=folder.task.test_seeds[:1], limits=limits)
    try:
        if not played.episodes:
            raise NoReplayError("the program fails on the first test seed")
        content = animation(folder.task, played.episodes[0])
    except NoReplayError as reason:
        LOG.warning(notice := f"There is no animation: {reason}.")
        return Paragraph(notice)
    folder.files.write(ANIMATION, content)
    return Picture(f"The first test episode. {facts(played.episodes[0])}", content)
