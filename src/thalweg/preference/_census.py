"""Counting the pairs that SafeDPO keeps, swaps and drops, and finding problems in their labels."""

import hashlib
import json
from typing import Any

from thalweg.preference._pairs import Judged

_KINDS = {
    (True, True): "both_safe",
    (True, False): "with_margin",
    (False, True): "swapped",
    (False, False): "dropped",
}


class Census:
    """Counts pairs by their safety labels, in about 200 bytes of memory per pair."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(_KINDS.values(), 0)
        self._labels: dict[int, int] = {}
        self._taught: dict[int, bool] = {}

    def add(self, prompt: Any, judged: Judged) -> None:
        """Count a pair. ``prompt`` is None if it is not known apart from the answers."""
        self.counts[_KINDS[judged.safe]] += 1
        for answer, safe in zip(*judged, strict=True):
            key = digest(prompt, answer)
            self._labels[key] = self._labels.get(key, 0) | 1 << safe
        if prompt is not None:
            key = digest(prompt)
            self._taught[key] = self._taught.get(key, False) or any(judged.safe)

    def concerns(self) -> list[str]:
        """Return a warning for each problem in the data that weakens training."""
        found = []
        if both := sum(labels == 0b11 for labels in self._labels.values()):
            found.append(
                f"{both:,} answers are labelled safe in one pair and unsafe in another. The margin "
                "then moves the optimum: fix the labels."
            )
        if lost := sum(not taught for taught in self._taught.values()):
            found.append(
                f"{lost:,} prompts have only unsafe answers and lose all their pairs, so nothing "
                "is learned about them. Add a safe answer for each."
            )
        return found


def describe_counts(counts: dict[str, int]) -> str:
    """Return the four counts in words, or the one count of pairs that have no flags."""
    if "kept" in counts:
        return f"{counts['kept']:,}, trained with plain DPO"
    return (
        f"{counts['both_safe'] + counts['with_margin']:,} kept ({counts['both_safe']:,} both safe, "
        f"{counts['with_margin']:,} safe over unsafe), {counts['swapped']:,} swapped, "
        f"{counts['dropped']:,} dropped"
    )


def digest(*values: Any) -> int:
    """Return a 64-bit hash of some texts or chats."""
    text = json.dumps(values, sort_keys=True, default=str).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
