"""The requests and replies of a proposer, and the candidate programs parsed from the replies."""

import re
import textwrap
from dataclasses import KW_ONLY, dataclass, field

from thalweg._checks import check_number
from thalweg.errors import InputError

_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*[\w+.-]*[ \t]*$")
_DEFINES_ACT = re.compile(r"^(?:def[ \t]+act[ \t]*\(|act[ \t]*=)", re.MULTILINE)
_LONGEST_IDEA = 1000


@dataclass(frozen=True)
class Candidate:
    """One program of a search.

    Attributes:
        id: Its index in the search, from 0.
        operator: The operator that requested it; ``"initial"`` for one that was given.
        parents: The ids of the programs that the proposer was shown.
        code: The source text; empty if the reply had none.
        thought: The proposer's idea; empty if it stated none.
        status: An evaluation's status, or ``"no_code"`` or ``"duplicate"``.
        score: Its score on the training seeds; None unless the status is ``"ok"``.
        error: Why it has no score.
    """

    id: int
    operator: str
    parents: tuple[int, ...]
    code: str = field(repr=False)
    thought: str
    status: str
    score: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Request:
    """A request to a proposer for a new program.

    Attributes:
        operator: ``"init"``, or one of the search's operators.
        parents: The candidates that ``text`` shows.
        text: The whole prompt.
        images: PNG bytes: the parent's worst episode for ``"m1_m"`` and ``"m2_m"``, else none.
        seed: For a proposer that draws random numbers. A resumed search repeats it.
    """

    operator: str
    parents: tuple[Candidate, ...]
    text: str = field(repr=False)
    images: tuple[bytes, ...] = field(default=(), repr=False)
    seed: int = 0


@dataclass(frozen=True)
class Reply:
    """A proposer's answer.

    Attributes:
        text: Its last fenced block that defines ``act`` is the program, and ``<idea>...</idea>``
            the idea.
        cost: What it cost, in the unit of ``max_spend``.
        cut_off: Whether the reply was truncated. No program is taken from a truncated reply.

    Raises:
        ValueError: If the text is not a string, or the cost is negative or not finite.
    """

    text: str
    _: KW_ONLY
    cost: float = 0.0
    cut_off: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InputError(f"A reply's text must be a string, got {self.text!r}.")
        check_number("A reply's cost", self.cost)


def find_code(text: str) -> str:
    """Return the last fenced block that defines ``act``; nothing if that one is never closed."""
    code, fence = "", ""
    block: list[str] = []
    for line in re.split(r"\r\n?|\n", text):
        mark = line.strip()
        if not fence:
            # Only the end of a line can open a block, which also bounds the search.
            if opened := _FENCE.search(line[-80:]):
                fence, block = opened[1], []
        elif mark.startswith(fence) and not mark.strip(fence[0]):
            code, fence = _program(block) or code, ""
        else:
            block.append(line)
    # The block before an unfinished one is usually a draft, or the parent quoted.
    return "" if fence and _program(block) else code


def _program(lines: list[str]) -> str:
    source = textwrap.dedent("\n".join(lines)).strip("\n")
    return source + "\n" if _DEFINES_ACT.search(source) else ""


def find_idea(text: str) -> str:
    """Return the last idea, on one line.

    Example:
        >>> find_idea("It drifts. <idea>Lean  against the drift.</idea>")
        'Lean against the drift.'
    """
    _, opened, idea = text.rpartition("</idea>")[0].rpartition("<idea>")
    return " ".join(idea.split())[:_LONGEST_IDEA] if opened else ""
