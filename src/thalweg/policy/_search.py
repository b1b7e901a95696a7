"""Multimodal evolutionary search (Hu et al., ICLR 2026, arXiv:2508.05433)."""

import os
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from thalweg._checks import check_choice, check_integer, check_number
from thalweg.errors import InputError
from thalweg.policy._buyer import Buyer, Proposer
from thalweg.policy._evaluate import Evaluation, check_program, check_start, check_task, evaluate
from thalweg.policy._files import REPORT
from thalweg.policy._folder import RunFolder
from thalweg.policy._messages import Candidate, Reply, Request, find_code, find_idea
from thalweg.policy._page import write_report
from thalweg.policy._prompts import OPERATORS, prompt
from thalweg.policy._sandbox import Limits, check_limits
from thalweg.policy._selection import draw_parents, fittest
from thalweg.policy._source import digest, tree_digest
from thalweg.policy._spaces import to_json
from thalweg.policy._task import LOG, Task


class Search:
    """An evolutionary search in which a proposer writes programs, saved in a resumable folder.

    With ``N = population``, candidate ``i`` takes its parents from the best ``N`` valid candidates
    below ``N floor(i / N)``, by rank ``r`` with a chance ``~ exp(-pressure r)``. With none there,
    its operator is ``"init"``, and else ``operators[i % len(operators)]``. Its random numbers come
    from ``(seed, i)`` alone, so neither concurrency nor an interruption changes the requests.

    Args:
        task: The environment and the score.
        proposer: A function from a :class:`Request` to text or a :class:`Reply`. It may have a
            method ``max_cost(request)``. An error with a ``status_code`` of 408 or 5xx, or an SDK's
            lost connection, is retried four times, and one of 429 seven times. A request that the
            server rejected (503, 529, or 4xx other than 408) costs nothing.
        run_dir: The folder that holds the search's state. An existing one is resumed, also with
            another proposer, cap, concurrency or limits, and with the same operators with or
            without pictures.
        initial: Programs to start from. They take the first ids.
        population: The number of programs that survive, which is also the size of a generation.
        operators: The operators, used in rotation. ``"e1"`` asks for a design unlike two parents,
            and ``"e2"`` for one on their shared idea. ``"m1_m"`` changes one parent's logic and
            ``"m2_m"`` its constants, with a picture of its worst episode; ``"m1"`` and ``"m2"`` do
            so without.
        pressure: The selection pressure. 0 draws parents uniformly; more favours the best.
        max_spend: The cap on the total cost of all runs in the folder. A call is made only if its
            ``max_cost`` still fits, and one that reports no cost is charged its ``max_cost``.
        concurrency: The maximum number of concurrent calls. Above 1, the proposer is called from
            threads.
        limits: The resource limits of each evaluation; by default ``Limits()``, in the sandbox.
        seed: The random seed for choosing parents.
        force: Delete an earlier run in ``run_dir``, with its record of what was spent.

    Attributes:
        stop_reason: Why the last :meth:`run` returned: ``"proposals"``, ``"spend"``, or
            ``"no_code"`` after five replies in a row that were paid for or cut off and held no
            program.

    Raises:
        ValueError: If an option is out of range, a cap is given for a proposer without
            ``max_cost``, or ``run_dir`` is in use, damaged, or made with other settings.

    Example:
        >>> import tempfile
        >>> def proposer(request):
        ...     return "```python\\ndef act(obs, memory): return int(obs[3] > 0)\\n```"
        >>> task = Task("CartPole-v1", train_seeds=[0, 1], max_steps=50)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     search = Search(task, proposer, run_dir=folder, limits=Limits(isolation="process"))
        ...     search.run(2, report=False).score, [one.status for one in search.candidates]
        (50.0, ['ok', 'duplicate'])
    """  # noqa: D301 (the example's line breaks are escaped)

    def __init__(
        self,
        task: Task,
        proposer: Proposer,
        *,
        run_dir: str | os.PathLike[str],
        initial: Sequence[str] = (),
        population: int = 16,
        operators: Sequence[str] = ("e1", "e2", "m1_m", "m2_m"),
        pressure: float = 0.5,
        max_spend: float | None = None,
        concurrency: int = 1,
        limits: Limits | None = None,
        seed: int = 0,
        force: bool = False,
    ) -> None:
        check_task(task)
        _check_proposer(proposer, max_spend)
        for name, several in (("initial", initial), ("operators", operators)):
            if isinstance(several, str):
                raise InputError(f"{name} must be a list of strings, not one string.")
        self._initial, self._operators = list(initial), list(operators)
        for code in self._initial:
            check_program(code, task)
        for operator in self._operators or [""]:
            check_choice("Each of operators", operator, list(OPERATORS))
        check_integer("population", population, least=1)
        check_integer("concurrency", concurrency, least=1)
        check_integer("seed", seed, least=0)
        check_number("pressure", pressure)
        self._task, self._proposer, self._limits = task, proposer, check_limits(limits)
        self._size, self._pressure, self._seed = int(population), float(pressure), int(seed)
        self._cap, self._concurrency = max_spend, int(concurrency)
        self._buyer: Buyer | None = None
        self.stop_reason: str | None = None
        settings = {"method": "search", "seed": self._seed, "population": self._size}
        settings |= {"operators": self._operators, "pressure": self._pressure}
        settings |= {"initial": list(map(digest, self._initial))}
        self._folder = RunFolder(run_dir, task, settings)
        if force:
            self._folder.clear()
        elif self._folder.begun:
            with self._folder.held():
                pass

    @property
    def candidates(self) -> list[Candidate]:
        """All candidates, by id."""
        return self._folder.history.ordered()

    @property
    def population(self) -> list[Candidate]:
        """The best valid candidates, best first."""
        return fittest(self.candidates, self._size)

    @property
    def best(self) -> Candidate | None:
        """The candidate with the best training score, if any is valid."""
        return next(iter(self.population), None)

    @property
    def spent(self) -> float:
        """The folder's cost over all runs. During a run, calls in flight are not yet counted."""
        return float(self._folder.history.spent) if self._buyer is None else self._buyer.settled

    def lineage(self, id: int) -> list[Candidate]:
        """Return a candidate and its ancestors, by id."""
        if id not in self._folder.history.candidates:
            raise InputError(f"id must be that of a candidate, got {id!r}.")
        return self._folder.history.lineage(id)

    def run(
        self,
        proposals: int,
        *,
        on_candidate: Callable[[Candidate], object] | None = None,
        report: bool = True,
    ) -> Candidate | None:
        """Search until the folder has that many proposals, or the cap is reached.

        Args:
            proposals: The total for the folder: failures count, and ``initial`` does not.
            on_candidate: Called with each new candidate, in the order of their ids.
            report: At the end, score the best on the test seeds and write ``report.html``.

        Returns:
            The best candidate, or None if none is valid.

        Raises:
            ValueError: If the sandbox cannot start, before any call is made. An error of the
                proposer is raised as it is, once the calls in flight are in the journal.
        """
        check_integer("proposals", proposals, least=0)
        self.stop_reason, total = None, len(self._initial) + proposals
        check_start(self._limits)
        with self._folder.held() as history:
            self._folder.check_free([REPORT] if report else [])
            try:
                buyer = Buyer(history, self._proposer, self._cap, self._concurrency)
                with buyer as self._buyer:
                    for candidate in self._grow(buyer, total):
                        if on_candidate is not None:
                            on_candidate(candidate)
            finally:
                self._buyer = None
            complete = len(history.ordered(total)) == total
            self.stop_reason = "proposals" if complete else buyer.stop_reason
            if report:
                write_report(self._folder, self._limits)
        return self.best

    def _grow(self, buyer: Buyer, total: int) -> Iterator[Candidate]:
        history = self._folder.history
        for id, code in enumerate(self._initial):
            if id not in history.candidates:
                given = self._score_and_save(Candidate(id, "initial", (), code, "", ""))
                if given.score is None:
                    LOG.warning("Initial program %s has no score: %s.", id, given.error)
                yield given
        for first in range(0, total, self._size):
            generation = range(first, min(first + self._size, total))
            if not (missing := [id for id in generation if id not in history.candidates]):
                continue
            elders = fittest(history.ordered(first), self._size)
            requests = {id: self._request(id, elders) for id in missing}
            buyer.order({id: one for id, one in requests.items() if id not in history.replies})
            for id, request in requests.items():
                if (reply := buyer.reply(id)) is None:
                    return
                # A reply from before a change of pictures keeps the operator that it answered.
                asked = replace(request, operator=history.operators.get(id, request.operator))
                yield self._score_and_save(_draft(id, asked, reply))

    def _request(self, id: int, elders: list[Candidate]) -> Request:
        generator = random.Random(f"{self._seed} {id}")
        seed = int(generator.random() * 2**31)
        name = self._operators[id % len(self._operators)] if elders else "init"
        parents = draw_parents(elders, OPERATORS[name].parents, self._pressure, generator)
        drawn = [self._folder.picture(one.id) for one in parents if OPERATORS[name].picture]
        text = prompt(self._task, name, parents)
        return Request(name, parents, text, tuple(filter(None, drawn)), seed)

    def _score_and_save(self, draft: Candidate) -> Candidate:
        """Score a program, unless it duplicates an earlier one, and save it."""
        history, marks = self._folder.history, {"tree": tree_digest(draft.code)}

        def twin(kind: str, alike: str) -> Evaluation | None:
            ids = [id for id, seen in history.marks.items() if seen.get(kind) == marks[kind]]
            if (first := min(ids, default=draft.id)) >= draft.id:
                return None
            return Evaluation("duplicate", error=f"the same {alike} as program {first}")

        if draft.status == "no_code":
            result, marks = Evaluation(draft.status, error=draft.error), {}
        else:
            result = twin("tree", "code") or evaluate(draft.code, self._task, limits=self._limits)
        if result.status == "ok":
            marks["behaviour"] = digest(to_json([one.actions for one in result.episodes]))
            result = twin("behaviour", "actions") or result
        candidate = replace(draft, status=result.status, score=result.score, error=result.error)
        # The population only gets better, so one that misses it now never needs a picture.
        enters = candidate in fittest([*history.ordered(draft.id), candidate], self._size)
        worst = min(result.episodes, key=lambda one: one.total) if enters else None
        self._folder.record(candidate, marks, worst)
        return candidate


def _draft(id: int, request: Request, reply: Reply) -> Candidate:
    code = "" if reply.cut_off else find_code(reply.text)
    known = (id, request.operator, tuple(one.id for one in request.parents))
    if code:
        return Candidate(*known, code, find_idea(reply.text), "")
    cause = "was cut off" if reply.cut_off else "has no closed code block that defines act"
    return Candidate(*known, code, find_idea(reply.text), "no_code", error=f"the reply {cause}")


def _check_proposer(proposer: object, max_spend: float | None) -> None:
    if not callable(proposer):
        raise InputError(f"proposer must be a function of a Request, got {proposer!r}.")
    if max_spend is not None:
        check_number("max_spend", max_spend)
        if not callable(getattr(proposer, "max_cost", None)):
            raise InputError(
                "max_spend needs a proposer with a method max_cost(request), which gives the most "
                "that a call can cost. Without it, no cap can be kept."
            )
