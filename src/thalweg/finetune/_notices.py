"""Notices to the user about a run: guesses that it made, rows it skipped and limits it met."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable

LOG = logging.getLogger("thalweg.finetune")
_PLACES_SHOWN = 10
Notify = Callable[[str], None]


class Notices:
    """Logs each sentence once as a warning, and keeps it for ``run.json`` and the report."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.said: list[str] = []
        self._quiet = quiet

    def __call__(self, sentence: str) -> None:
        if sentence not in self.said:
            self.said.append(sentence)
            if not self._quiet:
                LOG.warning("%s", sentence)

    def carry_on(self, earlier: list[str]) -> list[str]:
        """Add the notices from before a resume, and return the list that new ones are added to."""
        self.said[:] = dict.fromkeys(earlier + self.said)
        return self.said


class Tally:
    """Counts rows by reason, and remembers where the first few were."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._places: dict[str, list[tuple[str, int]]] = defaultdict(list)

    def add(self, reason: str, file: str, line: int) -> None:
        """Count one row."""
        self.counts[reason] += 1
        if self.counts[reason] <= _PLACES_SHOWN:
            self._places[reason].append((file, line))

    def report(self, notify: Callable[[str], None], verb: str) -> None:
        """Report, for each reason, the number of rows and their line numbers."""
        for reason, count in self.counts.items():
            files: dict[str, list[str]] = defaultdict(list)
            for file, line in self._places[reason]:
                files[file].append(f"line {line}")
            places = "; ".join(f"{file}, {', '.join(lines)}" for file, lines in files.items())
            more = f" and {count - _PLACES_SHOWN:,} more" if count > _PLACES_SHOWN else ""
            notify(f"{verb} {count:,} row{'' if count == 1 else 's'} ({reason}): {places}{more}.")
