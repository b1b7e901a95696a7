"""``tune`` in a run folder: it resumes, and each better program is a candidate."""

import contextlib
import json
from collections.abc import Generator, Sequence

from thalweg.policy._evaluate import Evaluation, Player
from thalweg.policy._folder import RunFolder
from thalweg.policy._messages import Candidate
from thalweg.policy._sandbox import Limits
from thalweg.policy._selection import fittest
from thalweg.policy._source import digest
from thalweg.policy._tune import Standing, Tuner, first_score


def tune_in(
    folder: RunFolder, code: str, limits: Limits, episodes: int, seed: int, target: float | None
) -> Generator[int, None, None]:
    """Yield the number of episodes used after each round.

    The caller must have locked the folder.

    To resume, the rounds run again from the first with their scores from the journal, so the
    strategy's own state is never stored.
    """
    history, seeds = folder.history, folder.task.train_seeds

    def keep(program: str, result: Evaluation, used: int) -> None:
        leaders = fittest(history.ordered(), 1)
        if result.score is None or any(result.score <= (one.score or 0.0) for one in leaders):
            return
        operator, thought = ("tune", f"After {used:,} episodes.") if leaders else ("initial", "")
        id = max(history.candidates, default=-1) + 1
        parents = tuple(one.id for one in leaders)
        candidate = Candidate(id, operator, parents, program, thought, "ok", result.score)
        folder.record(candidate, {}, min(result.episodes, key=lambda one: one.total))

    def score(programs: Sequence[str], chosen: Sequence[int]) -> list[float | None]:
        key = digest(json.dumps([programs, chosen]))
        if key not in history.rounds:
            results = player.score(programs, chosen)
            if len(programs) == 1:
                keep(programs[0], results[0], tuner.used + len(seeds))
            history.add_round(key, [result.score for result in results])
        return history.rounds[key]

    with contextlib.closing(Player(folder.task, limits)) as player:
        if not history.candidates:
            keep(code, first_score(code, player, folder.task)[1], 0)
        start = Standing(code, history.ordered()[0].score or 0.0, len(seeds))
        tuner = Tuner(start, folder.task, score, seed)
        yield tuner.used
        for _ in tuner.rounds(episodes, target):
            yield tuner.used
