"""The data pipeline, from files to tokenised training rows and held-out rows."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from thalweg._io import atomic_write
from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._encoder import token_ids
from thalweg.finetune._data._examples import Examples
from thalweg.finetune._data._files import some_of
from thalweg.finetune._data._inputs import Inputs
from thalweg.finetune._data._layouts import Columns
from thalweg.finetune._data._mixing import joined, weighted, without_leaks
from thalweg.finetune._data._pairs import PAIR, PAIRS, Pairs
from thalweg.finetune._data._split import default_count, hold_out
from thalweg.finetune._data._store import INDEX, ROW, TOKEN, TOKENS, Rows, measure
from thalweg.finetune._data._tokenising import Tokenising
from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._notices import Notify, Tally
from thalweg.preference.internal import describe_counts

_TEXT_LENGTH = 1024
_EXAMPLES = 5


@dataclass(frozen=True)
class Prepared:
    """The rows of a run, and a description of them in plain types.

    Attributes:
        files: The names that the rows' index refers to. They are not stored.
    """

    train: Rows | Pairs
    held_out: Rows | Pairs
    summary: dict[str, Any]
    files: tuple[str, ...] = ()

    def trained_ids(self) -> set[int]:
        """Return the ids of the tokens that some row trains."""
        return sides(self.train)[0].trained_ids()


def prepare(
    settings: FinetuneConfig, info: ModelInfo, inputs: Inputs, folder: Path, notify: Notify
) -> Prepared:
    """Tokenise the training files and the held-out files into ``folder``, and split the rows."""
    with inputs.naming(notify) as named:
        return _prepare(settings, info, inputs, folder, named)


def _prepare(
    settings: FinetuneConfig, info: ModelInfo, inputs: Inputs, folder: Path, notify: Notify
) -> Prepared:
    limit, count = info.position_limit, len(inputs.sources)
    if settings.max_length and limit and settings.max_length > limit:
        raise InputError(f"--max-length {settings.max_length} is over the model's {limit} tokens.")
    named = (settings.prompt_column, settings.completion_column, settings.text_column)
    columns = Columns(*named, plain_dpo=settings.plain_dpo)
    files = (*inputs.sources, inputs.held_out)
    sets = [Examples(paths, columns, settings.encoding, notify) for paths in files if paths]
    _check_kinds(sets, count, settings, notify)
    text_length = settings.max_length or min(_TEXT_LENGTH, limit or _TEXT_LENGTH)
    job = Tokenising(info, text_length, settings.max_length or limit, notify)
    parts = job.run(sets, folder)
    names = [*map(str, settings.sources or ["--demo"]), settings.eval_data or ""]
    _refuse_empty(parts[0], sets[0], names[0])

    # By default a row is truncated only at the model's maximum sequence length.
    lengths = [int(side.index["length"].max(initial=0)) for part in parts for side in sides(part)]
    formats = [examples.format for examples in sets[:count]]
    longest = max(*lengths, text_length if "text" in formats else 2)
    max_length = settings.max_length or min(longest, limit or longest)
    bound = f"--max-length {max_length}" if settings.max_length else f"the model's {limit} tokens"
    cuts = [Tally() for _ in sets]
    for number, examples in enumerate(sets):
        for sentence in examples.census.concerns():
            notify(f"{names[number]}: {sentence}")
        rows = _without_copied_files(parts[number], job.names, examples, notify)
        parts[number] = _cut(rows, (max_length, bound), job.names, examples.skipped, cuts[number])
        _refuse_empty(parts[number], examples, names[number])
        examples.skipped.report(notify, "Skipped")
        cuts[number].report(notify, "Cut")

    usable = joined(parts[:count])
    train, held_out, sources = _mix(parts, formats, names, settings, notify)
    summary = {
        "format": formats[0] if len(set(formats)) == 1 else "mixed",
        "rows": len(usable),
        "skipped": dict(sum((one.skipped.counts for one in sets[:count]), Counter[str]())),
        "cut": sum(cut.counts.total() for cut in cuts[:count]),
        "tokens": int(usable.index["length"].sum()),
        "trained_tokens": int(usable.index["trained"].sum()),
        "train_rows": len(train),
        "eval_rows": len(held_out),
        "max_length": max_length,
        "stop_ids": job.encoder.stop_ids,
        "examples": [_show(row, info.tokenizer) for row in _first_rows(parts[:count])],
    }
    if isinstance(usable, Pairs):
        kinds = sets[0].pair_counts
        summary["pairs"] = {k: sum(one.pair_counts[k] for one in sets[:count]) for k in kinds}
    if count > 1:
        summary["sources"] = sources
    return Prepared(train, held_out, summary, tuple(map(inputs.named, job.names)))


def _mix(
    parts: list[Rows | Pairs],
    formats: list[str],
    names: list[str],
    settings: FinetuneConfig,
    notify: Notify,
) -> tuple[Rows | Pairs, Rows | Pairs, list[dict[str, Any]]]:
    """Return the rows to train on, those to score, and each source's part in them."""
    count = len(formats)
    own, given = parts[:count], parts[count:]
    splits = [(part, part.take(slice(0))) for part in own]
    if given:
        held_out = _split([joined(own), *given], settings.eval_rows, "text" in formats, notify)[1]
    else:
        for number, name in enumerate(names[:count]):
            say = notify if count == 1 else lambda words, name=name: notify(f"{name}: {words}")
            text = formats[number] == "text"
            splits[number] = _split([own[number]], settings.eval_rows, text, say)
        held_out = joined([held for _, held in splits])
    trains, sources = without_leaks(splits), []
    for number, weight in enumerate(settings.data_weights or [1] * count):
        if shared := len(splits[number][0]) - len(trains[number]):
            notify(f"{names[number]}: left out {shared:,} rows that other data holds out.")
        trains[number] = train = weighted(trains[number], weight)
        sources.append(
            {"name": names[number], "format": formats[number], "weight": weight}
            | {"rows": len(own[number]), "train_rows": len(train)}
            | {"eval_rows": len(splits[number][1])}
            | {"trained_tokens": int(train.index["trained"].sum())}
        )
    if not any(map(len, trains)):
        raise InputError(
            "Each DATA holds out what the others have, so nothing is left to train on."
        )
    return joined(trains), held_out, sources


def _first_rows(parts: list[Rows | Pairs]) -> list[np.ndarray]:
    """Return the rows for the dry run to show, from each source in turn."""
    places = [(part, n) for n in range(_EXAMPLES) for part in parts if n < len(part)]
    most = max(len(parts), _EXAMPLES // len(sides(parts[0])))
    return [side[number] for part, number in places[:most] for side in sides(part)]


def sides(rows: Rows | Pairs) -> list[Rows]:
    """Return the preferred rows and the rejected rows; or the rows, if they are not pairs."""
    return [rows.winners, rows.losers] if isinstance(rows, Pairs) else [rows]


def save_prepared(data: Prepared, folder: Path) -> None:
    """Write the split beside the tokens, so that other processes and later starts can use it."""
    with atomic_write(folder / (PAIRS if isinstance(data.train, Pairs) else INDEX)) as file:
        for part in (data.train, data.held_out):
            file.write((part.entries if isinstance(part, Pairs) else part.index).data)


def load_prepared(folder: Path, summary: dict[str, Any]) -> Prepared:
    """Read what :func:`save_prepared` wrote."""
    whole: Rows | Pairs
    try:
        if summary["format"] == "preference":
            whole = Pairs(folder, np.fromfile(folder / PAIRS, dtype=PAIR))
        else:
            whole = Rows(folder, np.fromfile(folder / INDEX, dtype=ROW))
        stored = (folder / TOKENS).stat().st_size // TOKEN.itemsize
    except OSError as error:
        raise InputError(
            f"{folder}: its tokens cannot be read ({error.strerror}). Every process must see the "
            "same --out; if files were removed, delete the run to start again."
        ) from error
    count, last = summary["train_rows"], sides(whole)[-1].index
    if len(last) != count + summary["eval_rows"] or (last["start"] + last["length"]).max() > stored:
        raise InputError(f"{folder}: its tokens are cut short. Delete the run to start again.")
    return Prepared(whole.take(slice(count)), whole.take(slice(count, None)), summary)


def _check_kinds(
    sets: list[Examples], sources: int, settings: FinetuneConfig, notify: Notify
) -> None:
    paired = [examples.format == "preference" for examples in sets]
    if len(set(paired[:sources])) > 1:
        raise InputError("All DATA arguments must be preference data, or none.")
    if len({examples.flagged for examples in sets[:sources]}) > 1:
        raise InputError("Only some DATA has safety flags. Add them, or pass --plain-dpo.")
    if len(set(paired)) > 1:
        raise InputError("DATA and --eval-data must both be preference data, or neither.")
    if not paired[0] and (given := settings.preference_flags()):
        raise InputError(f"{given[0]} is for preference data, and DATA is {sets[0].format}.")
    if paired[0] and not sets[0].flagged and not settings.plain_dpo:
        if "--margin" in settings.preference_flags():
            raise InputError("--margin is for unsafe answers, and DATA has no safety flags.")
        notify("The pairs have no safety flags, so they are trained with plain DPO.")


def _without_copied_files(
    rows: Rows | Pairs, names: list[str], examples: Examples, notify: Notify
) -> Rows | Pairs:
    """Leave out each file whose rows are all in larger or earlier files, as an export's are."""
    files = rows.index["file"]
    sizes = np.bincount(files)
    if np.count_nonzero(sizes) < 2:
        return rows
    order = np.argsort(-sizes[files], kind="stable")
    firsts = order[np.unique(rows.index["content"][order], return_index=True)[1]]
    copies = np.setdiff1d(files, files[firsts])
    for number in copies:
        examples.uncount(names[number])
    if len(copies):
        listed = some_of([names[number] for number in copies])
        notify(f"Left out {listed}: other files have all of the same rows.")
    return rows.take(~np.isin(files, copies))


def _cut(
    rows: Rows | Pairs, limit: tuple[int, str], names: list[str], skipped: Tally, cut: Tally
) -> Rows | Pairs:
    """Truncate the rows to a limit, given with its name; drop those with nothing left to train."""
    max_length, bound = limit
    parts, keep = sides(rows), np.ones(len(rows), dtype=bool)
    odd = [(side.index["length"] > max_length) | (side.index["trained"] == 0) for side in parts]
    for number in np.flatnonzero(np.any(odd, axis=0)):
        entries = [side.index[number] for side in parts]
        had = [int(entry["trained"]) for entry in entries]
        place = (names[entries[0]["file"]], int(entries[0]["line"]))
        for side, entry in zip(parts, entries, strict=True):
            entry["length"] = min(entry["length"], max_length)
            _, entry["trained"], entry["end"] = measure(side[number])
        left, reason = [int(entry["trained"]) for entry in entries], None
        if not all(left):
            reason = "prompt longer than --max-length" if all(had) else "nothing to train"
        elif len(parts) > 1 and np.array_equal(parts[0][number], parts[1][number]):
            reason = f"the answers are equal within {bound}"
        elif left != had:
            cut.add(f"longer than {bound}, so without an end token", *place)
        if reason:
            skipped.add(reason, *place)
            keep[number] = False
    # Pairs are taken anew in any case, so that their index shows the cuts.
    return rows.take(slice(None) if keep.all() else keep)


def _refuse_empty(rows: Rows | Pairs, examples: Examples, name: str) -> None:
    if not len(rows):
        message = [f"{name}: nothing is left to train on."]
        if examples.census.counts["dropped"]:
            message.append(f"Pairs: {describe_counts(examples.census.counts)}.")
        examples.skipped.report(message.append, "Skipped")
        raise InputError(" ".join(message))


def _split(
    parts: list[Rows | Pairs], eval_rows: int | None, text: bool, notify: Notify
) -> tuple[Rows | Pairs, Rows | Pairs]:
    usable = parts[0]
    if eval_rows == 0:
        return usable, usable.take(slice(0))
    if len(parts) > 1:
        chosen = np.argsort(parts[1].index["content"], kind="stable")[:eval_rows]
        held_out = parts[1].take(np.sort(chosen))
        if shared := np.isin(held_out.index["content"], usable.index["content"]).sum():
            notify(f"{shared} rows of --eval-data are also trained on, which flatters its loss.")
        asked = np.isin(held_out.index["document"], usable.index["document"]).sum() - shared
        if asked > 0 and not text:
            notify(f"{asked} rows of --eval-data have a prompt that is also trained on.")
        return usable, held_out
    held, scored = hold_out(usable.index, eval_rows or default_count(len(usable)), divisible=text)
    if not len(scored):
        notify("There are too few different rows to hold any out, so no held-out loss is known.")
    elif (
        not text and np.isin(usable.index["document"][held], usable.index["document"][~held]).any()
    ):
        notify(
            "The data has too few different prompts to hold one out, so the held-out rows are "
            "other answers to prompts that are trained on."
        )
    return usable.take(~held), usable.take(scored)


def _show(row: np.ndarray, tokenizer: Any) -> dict[str, Any]:
    """Return a row's text, and the parts of it that are trained."""

    def decode(ids: np.ndarray) -> str:
        return tokenizer.decode(token_ids(ids).tolist(), clean_up_tokenization_spaces=False)

    edges = np.flatnonzero(np.diff(row >= 0, prepend=False, append=False)).reshape(-1, 2)
    text, spans = decode(row), []
    for start, end in edges:
        # Prefixes are decoded, since a part decoded alone can lose its first space or half a
        # character.
        bounds = [len(os.path.commonprefix([text, decode(row[:at])])) for at in (start, end)]
        spans.append(bounds)
    return {"text": text, "trained": [text[start:end] for start, end in spans], "spans": spans}
