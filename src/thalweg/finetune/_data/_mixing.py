"""Mix several data sources in one run, each with its own held-out rows, weight and loss."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._store import Rows

Part = TypeVar("Part", bound=Rows | Pairs)


def joined(parts: Sequence[Any]) -> Any:
    """Return the rows, or the pairs, of one token file in turn."""
    whole = parts[0]
    for part in parts[1:]:
        whole = whole.followed_by(part)
    return whole


def without_leaks(splits: list[tuple[Part, Part]]) -> list[Any]:
    """Return each source's training rows, without the rows and prompts that another holds out."""
    if len(splits) == 1:
        return [splits[0][0]]
    contents = np.concatenate([held.index["content"] for _, held in splits])
    # A source that had to divide a document, or a prompt, has it on both sides anyway.
    documents = np.concatenate(
        [np.setdiff1d(held.index["document"], train.index["document"]) for train, held in splits]
    )
    return [
        train.take(
            ~np.isin(train.index["content"], contents)
            & ~np.isin(train.index["document"], documents)
        )
        for train, _ in splits
    ]


def weighted(rows: Part, weight: float) -> Any:
    """Repeat the rows ``weight`` times. A fractional part takes rows chosen by content hash."""
    if weight == 1 or not len(rows):
        return rows
    whole, rest = divmod(max(1, round(weight * len(rows))), len(rows))
    some = np.sort(np.argsort(rows.index["content"], kind="stable")[:rest])
    return rows.take(np.concatenate([np.tile(np.arange(len(rows)), whole), some]))


def with_losses(
    summary: dict[str, Any], held_out: Rows | Pairs, before: dict[str, Any], after: dict[str, Any]
) -> dict[str, Any]:
    """Return the summary with each source's held-out losses, from those of the rows or pairs."""
    if "sources" not in summary:
        return summary
    counts = np.ones(len(held_out)) if isinstance(held_out, Pairs) else held_out.index["trained"]
    sources, start = [], 0
    for source in map(dict, summary["sources"]):
        rows, start = slice(start, start + source["eval_rows"]), start + source["eval_rows"]
        for name, scores in (("eval_loss_before", before), ("eval_loss_after", after)):
            losses = (scores.get("row_losses") or scores.get("pair_losses") or [])[rows]
            source[name] = float(sum(losses) / counts[rows].sum()) if losses else None
        sources.append(source)
    return summary | {"sources": sources}


def describe_source(source: dict[str, Any]) -> str:
    """Return one source's part in a run, and its held-out loss if that is known."""
    weight = "" if source["weight"] == 1 else f" at weight {source['weight']:g}"
    text = (
        f"{source['name']}: {source['train_rows']:,} rows{weight} with "
        f"{source['trained_tokens']:,} trained tokens, and {source['eval_rows']:,} held out"
    )
    before, after = (source.get(f"eval_loss_{when}") for when in ("before", "after"))
    return text if before is None or after is None else f"{text}; loss {before:.4f} to {after:.4f}"
