"""The dataclasses that define a paper's check: its claims, experiment and evidence."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thalweg._report import Block


class NotTestedError(Exception):
    """An experiment or a rule lacks something. The message says what, and how to get it."""


@dataclass(frozen=True)
class Claim:
    """One claim.

    Attributes:
        sentence: What is claimed.
        paper: The paper's own figure.
        rule: When it holds, in words.
        judge: The rule itself. From the figures it returns whether the claim holds, and what was
            measured with how sure that is; or it raises :class:`NotTestedError`.
    """

    sentence: str
    paper: str
    rule: str
    judge: Callable[[dict[str, Any]], tuple[bool, str]]


@dataclass(frozen=True)
class Evidence:
    """What an experiment found.

    Attributes:
        scale: The model, the data and the length of the runs, and what that cannot show.
        figures: The measurements that the rules judge, in JSON's types.
        blocks: Tables and plots for the report, with every control row.
    """

    scale: str
    figures: dict[str, Any]
    blocks: Sequence[Block] = ()


@dataclass(frozen=True)
class Paper:
    """A paper's credit, its claims, and ``experiment(full)``, which serves them all."""

    authors: str
    link: str
    claims: Sequence[Claim]
    experiment: Callable[[bool], Evidence]


def find_data(name: str) -> Path | None:
    """Return a file of the real data sets, if ``THALWEG_DATA`` has it."""
    folder = os.environ.get("THALWEG_DATA")
    return path if folder and (path := Path(folder, name)).is_file() else None
