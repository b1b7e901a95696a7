"""Selection of the population, and of parents from it."""

import bisect
import heapq
import itertools
import math
import random
from collections.abc import Iterable, Sequence

from thalweg.policy._messages import Candidate


def fittest(candidates: Iterable[Candidate], size: int) -> list[Candidate]:
    """Return the best valid candidates, best first. Of equals, the earlier is the better."""
    valid = ((-one.score, one.id, one) for one in candidates if one.score is not None)
    return [one for _, _, one in heapq.nsmallest(size, valid)]


def draw_parents(
    population: Sequence[Candidate], count: int, pressure: float, generator: random.Random
) -> tuple[Candidate, ...]:
    """Draw up to ``count`` without replacement, rank ``r`` with a chance ``~ exp(-pressure r)``."""
    ranks, drawn = list(range(len(population))), []
    for _ in range(min(count, len(ranks))):
        # Relative to the best that is left, so that the weights cannot all underflow.
        weights = [math.exp(-pressure * (rank - ranks[0])) for rank in ranks]
        # random() is the one stream that Python promises to keep, and journals rely on it.
        point = generator.random() * sum(weights)
        place = bisect.bisect(list(itertools.accumulate(weights[:-1])), point)
        drawn.append(population[ranks.pop(place)])
    return tuple(drawn)
