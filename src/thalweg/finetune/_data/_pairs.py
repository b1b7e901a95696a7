"""Pairs of rows in the token file, with their flags and the reference's log-probabilities."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from thalweg.finetune._data._store import ROW, Rows

PAIRS = "pairs.bin"
PAIR = np.dtype(
    [
        ("rows", ROW, 2),  # the winner and the loser
        ("loser_safe", "?"),
        ("prompt", "<u8"),  # a hash
        ("reference", "<f8", 2),  # NaN until it is scored
    ]
)


@dataclass(frozen=True)
class Pair:
    """The tokens of a preferred (``winner``) and a rejected (``loser``) answer, with prompts.

    Its length is the sum of their lengths.
    """

    winner: np.ndarray
    loser: np.ndarray
    loser_safe: bool
    reference: tuple[float, float]

    def __len__(self) -> int:
        return len(self.winner) + len(self.loser)


class Pairs:
    """Some of a token file's pairs. ``index`` describes each as if it were one row."""

    def __init__(self, folder: Path, entries: np.ndarray) -> None:
        self._folder, self.entries, both = folder, entries, entries["rows"]
        self.winners, self.losers = Rows(folder, both[:, 0]), Rows(folder, both[:, 1])
        self.index = both[:, 0].copy()
        for name in ("length", "trained"):
            self.index[name] = both[name].sum(axis=1)
        # A pass pads both rows to the longer.
        self.index["end"] = 2 * both["end"].max(axis=1)
        self.index["content"] ^= both["content"][:, 1]
        # All the pairs of a prompt are then held out together.
        self.index["document"] = entries["prompt"]

    @classmethod
    def of(cls, folder: Path, rows: Rows, facts: list[tuple[bool, int]]) -> "Pairs":
        """Join winners and losers that were written in turn, with each pair's flag and prompt."""
        entries = np.zeros(len(facts), PAIR)
        entries["rows"], entries["reference"] = rows.index.reshape(-1, 2), np.nan
        entries["loser_safe"] = [safe for safe, _ in facts]
        entries["prompt"] = np.array([prompt for _, prompt in facts], np.uint64)
        return cls(folder, entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, number: int | np.integer) -> Pair:
        safe, reference = (
            self.entries[name][number].tolist() for name in ("loser_safe", "reference")
        )
        return Pair(self.winners[number], self.losers[number], safe, tuple(reference))

    def take(self, which: np.ndarray | slice) -> "Pairs":
        """Return some of these pairs."""
        return Pairs(self._folder, self.entries[which])

    def followed_by(self, others: "Pairs") -> "Pairs":
        """Return these pairs, and then others of the same file."""
        return Pairs(self._folder, np.concatenate([self.entries, others.entries]))
