"""Running sums of features, which do not grow with the number of samples.

They are in float64, and so on the CPU: not every device supports that dtype.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Which tasks a sample has a label for.
Pattern = tuple[bool, ...]
_MOST_PATTERNS = 8
_STRIP = 128


@dataclass
class Moment:
    """The count and the sum of some rows, and their second moment about ``shift``.

    The shift is the first rows' mean, so little cancels, however far they are from the origin.
    Only the upper triangle of ``second`` is kept right.
    """

    count: int
    total: Tensor
    shift: Tensor
    second: Tensor

    @classmethod
    def about(cls, shift: Tensor) -> "Moment":
        """Return the moment of no rows."""
        return cls(0, torch.zeros_like(shift), shift, shift.new_zeros(len(shift), len(shift)))

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> tuple[Pattern, "Moment"]:
        """Return the pattern and the moment of one entry of :meth:`Moments.state`."""
        return tuple(state["pattern"]), cls(*(state[one.name] for one in dataclasses.fields(cls)))

    def add(self, rows: Tensor, total: Tensor) -> None:
        """Add rows whose sum is ``total``. Their product is taken in their own dtype."""
        # float32 rows need a shift that float32 holds exactly.
        if rows.dtype != torch.float64 and (self.shift.to(rows.dtype) != self.shift).any():
            self._move(self.shift.to(rows.dtype).double())
        centred = rows - self.shift.to(rows.dtype)
        for start in range(0, rows.shape[1], _STRIP):
            strip = slice(start, start + _STRIP)
            self.second[strip, start:] += (centred[:, strip].T @ centred[:, start:]).double()
        self.count += len(rows)
        self.total += total

    def absorb(self, other: "Moment") -> None:
        """Add another moment's rows, after moving it to this shift."""
        gap = other.mean().cpu() - self.shift
        self.second += other.scatter().cpu().addr(gap, gap, alpha=other.count)
        self.count += other.count
        self.total += other.total.cpu()

    def _move(self, shift: Tensor) -> None:
        if self.count:
            gap = self.mean() - shift
            self.second = self.scatter().addr_(gap, gap, alpha=self.count)
        self.shift = shift

    def mean(self) -> Tensor:
        """Return the rows' mean."""
        return self.total / self.count

    def scatter(self) -> Tensor:
        """Return the sum of the rows' outer products about their mean."""
        gap = self.mean() - self.shift
        return (self.second.triu() + self.second.triu(1).T).addr_(gap, gap, alpha=-self.count)


class Moments:
    """A moment for each pattern, so that one product serves all of a sample's tasks.

    Past 8 patterns, a new one is added to the moment of each of its tasks alone. Fully labelled
    samples always have their own. A task's samples are in the patterns that have it, once each.
    """

    def __init__(self) -> None:
        self.kept: dict[Pattern, Moment] = {}

    def add(self, rows: Tensor, wide: Tensor, present: np.ndarray) -> None:
        """Add ``rows``, which ``wide`` has in float64, by the labels that are ``present``."""
        if present.all():
            self._add((True,) * present.shape[1], rows, wide, None)
            return
        patterns, which = np.unique(present, axis=0, return_inverse=True)
        left = present.copy()
        for number, pattern in enumerate(map(tuple, patterns.tolist())):
            if any(pattern) and self._has_room(pattern):
                self._add(pattern, rows, wide, members := which.ravel() == number)
                left[members] = False
        for task in np.flatnonzero(left.any(axis=0)).tolist():
            self._add(_alone(task, present.shape[1]), rows, wide, left[:, task])

    def absorb(self, others: Iterable[tuple[Pattern, Moment]]) -> None:
        """Add the moments of other samples."""
        for pattern, other in others:
            tasks = [_alone(task, len(pattern)) for task, has in enumerate(pattern) if has]
            for home in [pattern] if self._has_room(pattern) else tasks:
                if home not in self.kept:
                    self.kept[home] = Moment.about(other.mean().cpu())
                self.kept[home].absorb(other)

    def state(self) -> list[dict[str, Any]]:
        """Return a copy in plain types."""
        return [{"pattern": list(key)} | dataclasses.asdict(one) for key, one in self.kept.items()]

    def _has_room(self, pattern: Pattern) -> bool:
        return pattern in self.kept or all(pattern) or len(self.kept) < _MOST_PATTERNS

    def _add(self, key: Pattern, rows: Tensor, wide: Tensor, members: np.ndarray | None) -> None:
        if members is not None:
            chosen = torch.as_tensor(np.flatnonzero(members), device="cpu")
            rows, wide = rows[chosen], wide[chosen]
        total = wide.sum(0)
        if key not in self.kept:
            self.kept[key] = Moment.about(total / len(rows))
        self.kept[key].add(rows, total)


def _alone(task: int, tasks: int) -> Pattern:
    return tuple(other == task for other in range(tasks))


class ClassSums:
    """The count and the sum of each class, with the tasks one after the other."""

    def __init__(self, classes: tuple[int, ...], width: int) -> None:
        self.starts = np.array([0, *itertools.accumulate(classes)])
        self.counts = np.zeros(sum(classes), np.int64)
        self.sums = torch.zeros(sum(classes), width, dtype=torch.float64, device="cpu")

    def add(self, wide: Tensor, labels: np.ndarray) -> None:
        """Add float64 rows under their labels; -1 is none."""
        samples, tasks = np.nonzero(labels >= 0)
        classes = labels[samples, tasks] + self.starts[tasks]
        self.counts += np.bincount(classes, minlength=len(self.counts))
        add_rows(self.sums, classes, wide, samples)

    def seen(self, task: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the classes of a task that have samples, their counts and their means."""
        own = slice(self.starts[task], self.starts[task + 1])
        counts = torch.as_tensor(self.counts[own], device=self.sums.device)
        seen = counts.nonzero()[:, 0]
        return seen, counts[seen], self.sums[own][seen] / counts[seen, None]


class TupleSums:
    """The count and the sum of each tuple of labels that was seen."""

    def __init__(self, width: int) -> None:
        self.places: dict[tuple[int, ...], int] = {}
        self.counts = np.zeros(0, np.int64)
        self.sums = torch.zeros(0, width, dtype=torch.float64, device="cpu")

    def add(self, wide: Tensor, labels: np.ndarray, counts: np.ndarray | int, most: int) -> bool:
        """Add sums of ``counts`` rows under their tuples; -1 marks one to leave out.

        Returns False, and is then of no more use, if that would make over ``most`` tuples.
        """
        samples, places = np.flatnonzero((labels >= 0).all(axis=1)), self.places
        found = [places.setdefault(tuple(row), len(places)) for row in labels[samples].tolist()]
        if len(places) > most:
            return False
        if len(places) > len(self.counts):
            more = min(most, 2 * len(places)) - len(self.counts)
            self.counts = np.pad(self.counts, (0, more))
            self.sums = torch.nn.functional.pad(self.sums, (0, 0, 0, more))
        np.add.at(self.counts, index := np.array(found, np.int64), counts)
        add_rows(self.sums, index, wide, samples)
        return True

    def absorb(self, state: Mapping[str, Tensor], most: int) -> bool:
        """Add another table's state. Returns what :meth:`add` does."""
        labels, counts = (state[key].cpu().numpy() for key in ("labels", "counts"))
        return not len(labels) or self.add(state["sums"].cpu(), labels, counts, most)

    def state(self) -> dict[str, Tensor]:
        """Return a copy of the tuples, their counts and their sums."""
        used = len(self.places)
        labels = torch.tensor(list(self.places), dtype=torch.long)
        counts = torch.tensor(self.counts[:used])
        return {"labels": labels, "counts": counts, "sums": self.sums[:used].clone()}


def add_rows(sums: Tensor, places: np.ndarray, rows: Tensor, samples: np.ndarray) -> None:
    """Add ``rows[samples[i]]`` to ``sums[places[i]]`` for every i."""
    index = torch.as_tensor(np.stack([places, samples]), device=rows.device)
    shape = len(sums), len(rows)
    chosen = torch.sparse_coo_tensor(
        index, rows.new_ones(len(places)), shape, check_invariants=False
    )
    sums.addmm_(chosen, rows)
