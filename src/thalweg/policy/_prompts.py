"""The search's operators, and the prompt that each sends to the model."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from thalweg.policy._messages import Candidate
from thalweg.policy._task import Task

_LONGEST_MANUAL, _LONGEST_SPACE = 5000, 1500
_LOGIC = "Change the program's logic so that it does better."
_NUMBERS = (
    "Keep the program's logic. Work out which of its constants matter most, and give them better "
    "values."
)
_LOOK = (
    "The picture shows this program's worst episode. First describe what happens in it. Then find "
    "what in the code causes the faults that you see."
)
_ANSWER = (
    "State your program's idea in one sentence between <idea> and </idea>. Then give the whole "
    "program in one ```python block, with no test code."
)


class Operator(NamedTuple):
    """An operator's number of parents, whether it shows a picture, and its instruction."""

    parents: int
    picture: bool
    instruction: str


OPERATORS = {
    "init": Operator(0, False, "Design a program for this task."),
    "e1": Operator(2, False, "Design a program that works in a way unrelated to any above."),
    "e2": Operator(
        2,
        False,
        "Name the idea that underlies what is above. Then build a new design on that idea, in "
        "another form.",
    ),
    "m1": Operator(1, False, _LOGIC),
    "m2": Operator(1, False, _NUMBERS),
    "m1_m": Operator(1, True, f"{_LOOK} {_LOGIC}"),
    "m2_m": Operator(1, True, f"{_LOOK} {_NUMBERS}"),
}


def prompt(task: Task, operator: str, parents: Sequence[Candidate]) -> str:
    """Return a request's prompt. It shows no scores, which are used only for selection."""
    parts = [
        f"Write a short, readable Python program that controls the environment {task.name}.",
        task.description or _manual(task),
        "The program defines\n\n    def act(obs, memory):\n\n"
        "which is called at each step and returns the action. `memory` is a dict that is empty "
        "when an episode starts, and keeps what you put in it. You may import numpy and the "
        "standard library, and nothing else. There are no files and no network.\n"
        f"Observation space: {str(task.observation_space)[:_LONGEST_SPACE]}\n"
        f"Action space: {str(task.action_space)[:_LONGEST_SPACE]}",
    ]
    for number, parent in enumerate(parents, 1):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", parent.code))])
        idea = f" Its idea: {parent.thought}" if parent.thought else ""
        parts.append(f"Program {number}.{idea}\n{fence}python\n{parent.code.rstrip()}\n{fence}")
    return "\n\n".join(filter(None, [*parts, OPERATORS[operator].instruction, _ANSWER]))


def _manual(task: Task) -> str:
    """Return the environment's docstring, up to its sections on arguments and version history."""
    return re.split(r"#+ *(?:Arguments|Version History)", task._manual)[0][:_LONGEST_MANUAL].strip()
