"""The options of a sparsifier, checked."""

import math
from fractions import Fraction

import psutil

from thalweg._checks import check_integer, check_number
from thalweg.errors import InputError

# Edges per node at epsilon = 1. It is calibrated on graphs and hypergraphs, and not proved.
_CALIBRATION = 4
# About what a reduction needs for each node, whether it has edges or not.
_NODE_BYTES = 700


def check_options(budget: int | None, epsilon: float | None, window: int | None, seed: int) -> None:
    """Raise ``InputError`` for options that are invalid for any number of nodes."""
    if (budget is None) == (epsilon is None):
        raise InputError(f"Give exactly one of budget and epsilon, got {budget=} and {epsilon=}.")
    if epsilon is None:
        check_integer("budget", budget, least=1)
    else:
        check_number("epsilon", epsilon, positive=True)
        if epsilon > 1:
            raise InputError(f"epsilon must be at most 1, such as 0.5, got {epsilon!r}.")
    if window is not None:
        check_integer("window", window, least=1)
    check_integer("seed", seed, least=0)


def check_nodes(n_nodes: int) -> None:
    """Raise ``InputError`` if this many nodes cannot be indexed, or do not fit in memory."""
    check_integer("n_nodes", n_nodes, least=1)
    most = min(2**31 - 1, psutil.virtual_memory().total // _NODE_BYTES)
    if n_nodes > most:
        raise InputError(
            f"{n_nodes:,} nodes are more than this machine's memory holds ({most:,}). Number the "
            "nodes that have edges from 0, without gaps."
        )


def budget_for(n_nodes: int, budget: int | None, epsilon: float | None) -> int:
    """Return the maximum number of edges in a result.

    Example:
        >>> budget_for(1000, None, 0.5)
        16000
    """
    if budget is None:
        return min(math.ceil(_CALIBRATION * n_nodes / Fraction(str(epsilon)) ** 2), 2**60)
    if budget < 2 * n_nodes:
        raise InputError(
            f"budget must be at least twice the {n_nodes:,} nodes, {2 * n_nodes}, got {budget}."
        )
    return min(int(budget), 2**60)
