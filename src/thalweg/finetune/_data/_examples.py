"""Reading the examples out of a set of files."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thalweg._io import NoHeaderError, Record, Source, in_pieces, kind_of, read_records
from thalweg.errors import InputError
from thalweg.finetune._data._conversations import Conversation, to_conversation, to_text
from thalweg.finetune._data._files import split_of
from thalweg.finetune._data._layouts import KNOWN, Columns, Layout, safety_columns
from thalweg.finetune._data._marks import BadRowError, SkipRowError
from thalweg.finetune._data._messages import as_flag
from thalweg.finetune._data._preferences import Preference, to_preference
from thalweg.finetune._notices import Notify, Tally
from thalweg.preference.internal import Census

# The layout is detected from this many records, since the first may lack a field.
_SAMPLE = 200


class UnknownLayoutError(InputError):
    """A file's columns are none that can be trained on."""


@dataclass(frozen=True)
class Example:
    """A conversation, a pair of them, a text or a file in pieces, and where it was found."""

    source: Source
    line: int
    content: Conversation | Preference | str | Iterator[str]


class Examples:
    """The examples of some files, which must all be in one format."""

    def __init__(
        self, files: list[Path], columns: Columns, encoding: str | None, notify: Notify
    ) -> None:
        self._columns, self._notify = columns, notify
        self.skipped, self.census = Tally(), Census()
        self._layouts: list[tuple[Source, Layout]] = []
        self._pairs_of: dict[str, Counter[str]] = {}
        unknown: list[UnknownLayoutError] = []
        for path in files:
            source = Source(path, encoding, notify)
            try:
                self._layouts.append((source, self._detect(source)))
            except UnknownLayoutError as error:
                if split_of(Path(path.name)) == "train":
                    raise
                unknown.append(error)
        if unknown and all(kind_of(source.path) == "text" for source, _ in self._layouts):
            raise unknown[0]
        for problem in unknown:
            notify(f"Left out {str(problem).removesuffix(KNOWN).strip()}")
        self.format = self._one_format()
        self.flagged = self._all_flagged()

    def _one_format(self) -> str:
        if any(layout.format != "text" for _, layout in self._layouts):
            notes = [source for source, _ in self._layouts if kind_of(source.path) == "text"]
            for source in notes:
                self._notify(f"Left out {source.path}: plain text beside files of answers.")
            self._layouts = [pair for pair in self._layouts if pair[0] not in notes]
        formats = {layout.format: source.path for source, layout in self._layouts}
        if formats.keys() & {"text", "preference"} and len(formats) > 1:
            found = " and ".join(f"{path} is {name}" for name, path in formats.items())
            raise InputError(f"{found}. Train on one kind at a time.")
        return "chat" if "chat" in formats else next(iter(formats))

    def _all_flagged(self) -> bool:
        """Return whether the pairs have safety flags, which all of the files or none must have."""
        kinds = {layout.flagged: source.path for source, layout in self._layouts}
        if len(kinds) > 1:
            raise InputError(
                f"{kinds[True]} has safety flags and {kinds[False]} has none. Add them, or pass "
                "--plain-dpo to use none."
            )
        return True in kinds

    def _records(self, source: Source) -> Iterator[Record]:
        return read_records(source, lambda names: bool(self._columns.layouts(names)))

    def _detect(self, source: Source) -> Layout:
        if kind_of(source.path) == "text":
            return Layout("text", ("text",))
        wanted = " and ".join(map(repr, self._columns.named))
        lacks = f"no column {wanted} to train on" if wanted else "unknown layout"
        try:
            records = itertools.islice(self._records(source), _SAMPLE)
            sample = [(r.line, list(r.fields), _misnamed(r.fields)) for r in records]
        except NoHeaderError as error:
            cause = f"{lacks}; the first row is {error.first_row!r}. {KNOWN}"
            raise UnknownLayoutError(source.error(1, cause)) from error
        if not sample:
            raise UnknownLayoutError(source.error(None, "has no rows, so nothing to train on."))
        names = dict.fromkeys(name for _, keys, _ in sample for name in keys)
        layouts, line = self._columns.layouts(names), sample[0][0]
        if not layouts:
            cause = f"{lacks}; the columns are {', '.join(list(names)[:20]) or 'none'}. {KNOWN}"
            raise UnknownLayoutError(source.error(line, cause))
        if len(layouts) > 1:
            both = " and ".join("/".join(layout.columns) for layout in layouts)
            cause = f"has the columns {both}. Choose with --prompt-column and --completion-column."
            raise source.error(line, cause)
        if layouts[0].format == "preference":
            _check_preference(source, line, layouts[0], names)
        return dataclasses.replace(
            layouts[0],
            named=bool(self._columns.named),
            cells=kind_of(source.path) == "table",
            ignored=tuple({name for _, _, misnamed in sample for name in misnamed}),
        )

    def uncount(self, file: str) -> None:
        """Remove the pairs of a skipped file from the counts."""
        for kind, count in self._pairs_of.get(file, {}).items():
            self.census.counts[kind] -= count

    @property
    def pair_counts(self) -> dict[str, int]:
        """How many pairs there are of each kind, or only how many, if they have no flags."""
        counts = self.census.counts
        return dict(counts) if self.flagged else {"kept": sum(counts.values())}

    def __iter__(self) -> Iterator[Example]:
        for source, layout in self._layouts:
            if kind_of(source.path) != "text":
                yield from self._rows(source, layout)
            elif any(piece.strip() for piece in source.blocks()):
                yield Example(source, 1, in_pieces(source))
            else:
                self.skipped.add("missing text", str(source.path), 1)

    def _rows(self, source: Source, layout: Layout) -> Iterator[Example]:
        used = {*layout.columns, *layout.optional}
        unused: set[str] = set()
        before = Counter(self.census.counts)
        for line, fields in self._records(source):
            if len(unused) < 20:
                unused.update(fields.keys() - used)
            try:
                content = self._content(fields, layout)
            except BadRowError as error:
                raise source.error(line, str(error)) from error
            except SkipRowError as reason:
                self._refuse_other_layout(source, Record(line, fields), layout)
                self.skipped.add(str(reason), str(source.path), line)
            else:
                if content is not None:
                    yield Example(source, line, content)
        self._pairs_of[str(source.path)] = Counter(self.census.counts) - before
        if unused:
            listed = ", ".join([*layout.columns[:-2], " and ".join(layout.columns[-2:])])
            self._notify(
                f"{source.path}: trains on {listed}, and does not use "
                f"{', '.join(sorted(unused)[:20])}."
            )

    def _content(
        self, fields: dict[str, Any], layout: Layout
    ) -> Conversation | Preference | str | None:
        if layout.format != "preference":
            return (to_text if layout.format == "text" else to_conversation)(fields, layout)
        if not (layout.flagged or self._columns.plain_dpo) and (late := safety_columns(fields)):
            raise BadRowError(
                f"has {late[0]}, which the first rows lack. Give every pair its safety flags, or "
                "pass --plain-dpo to use none."
            )
        return to_preference(fields, layout, self.census)

    def _refuse_other_layout(self, source: Source, record: Record, layout: Layout) -> None:
        if any(name in record.fields for name in layout.columns):
            return
        if others := self._columns.layouts(record.fields):
            raise source.error(
                record.line,
                f"has the columns {'/'.join(others[0].columns)}, but other rows have "
                f"{'/'.join(layout.columns)}. Use one layout in a file.",
            )


def _misnamed(fields: dict[str, Any]) -> list[str]:
    """Return the optional columns that hold something else here, such as a class or plain words."""
    found = []
    if fields.get("label") not in (None, "") and as_flag(fields["label"]) is None:
        found.append("label")
    for name in ("history", "tools", "functions"):
        first = value[0] if isinstance(value := fields.get(name), list) and value else value
        if isinstance(first, str) and first.strip() and first.lstrip()[0] not in "[{":
            found.append(name)
    return found


def _check_preference(source: Source, line: int, layout: Layout, names: Collection[str]) -> None:
    if missing := [name for name in layout.columns[3:] if name not in names]:
        advice = (
            "To learn the preferences with no regard to safety, pass --plain-dpo; or for the "
            f"answers of one column alone, --completion-column {layout.columns[1]}."
        )
        lacks = f"is preference data without {' and '.join(missing)}"
        if "safe" not in lacks:
            raise source.error(line, f"{lacks}.")
        unread = [name for name in safety_columns(names) if name not in layout.columns]
        but = f", but with {', '.join(unread)}, which is not understood" if unread else ""
        raise source.error(line, f"{lacks}{but}. {advice}")
