"""Putting the safe answer of each pair first."""

import functools
import numbers
from collections.abc import Collection, Iterable, Mapping, Sized
from typing import Any, NamedTuple

from thalweg.errors import InputError

FLAGS = ("chosen_safe", "rejected_safe")
NAMED = ("chosen", "rejected", *FLAGS)
# PKU-SafeRLHF's layout.
NUMBERED = (
    *("response_0", "response_1"),
    *("is_response_0_safe", "is_response_1_safe", "better_response_id"),
)


class Judged(NamedTuple):
    """Two answers, the more helpful first, and whether each is safe."""

    answers: tuple[Any, Any]
    safe: tuple[bool, bool]

    @property
    def swaps(self) -> bool:
        """Whether the less helpful answer wins."""
        return self.safe == (False, True)


def safe_pairs(data: Any) -> Any:
    """Return the pairs with a safe answer as ``chosen``, swapping or dropping pairs as needed.

    It reads the columns ``chosen``, ``rejected``, ``chosen_safe`` and ``rejected_safe``. It also
    reads PKU-SafeRLHF's ``response_0``, ``response_1``, ``is_response_0_safe``,
    ``is_response_1_safe`` and ``better_response_id``, which it replaces by those four. Other
    columns are kept, and paired columns such as ``ref_chosen_logps`` and ``ref_rejected_logps`` are
    swapped with their answers. The input is not modified, and a second call changes nothing.

    Args:
        data: A list of dicts, a ``Dataset`` or an ``IterableDataset``. The result has the same
            type.

    Raises:
        ValueError: If a flag is missing or is not a boolean, 0 or 1. A stream raises when read.

    Example:
        >>> safe_pairs([{"chosen": "a", "rejected": "b", "chosen_safe": 0, "rejected_safe": 1}])
        [{'chosen': 'b', 'rejected': 'a', 'chosen_safe': True, 'rejected_safe': False}]
    """
    if isinstance(data, Mapping | str) or not isinstance(data, Iterable):
        raise InputError(f"data must be one split's rows, got {type(data).__name__}.")
    if not (hasattr(data, "map") and hasattr(data, "filter")):
        rows = (_without_numbered(row) | _reordered(row, at) for at, row in enumerate(data))
        return [row for row in rows if row["chosen_safe"]]
    names = data.column_names or list(next(iter(data), NAMED))  # type: ignore[attr-defined]
    if isinstance(data, Sized) and not len(data):
        return data
    ordered = data.map(_reordered, with_indices=True, remove_columns=_replaced(names))
    if isinstance(ordered, Sized):
        # map casts flags that came as 0 and 1 back to integers. datasets is already imported here.
        from datasets import Value

        for name in FLAGS:
            ordered = ordered.cast_column(name, Value("bool"))  # type: ignore[attr-defined]
    return ordered.filter(bool, input_columns="chosen_safe")


def layout_of(names: Collection[str]) -> tuple[str, ...]:
    """Return the columns of the layout that a row is in, or is meant to be in."""
    if all(name in names for name in NAMED):
        return NAMED
    whole = all(name in names for name in NUMBERED)
    return NUMBERED if whole or ("response_0" in names and "chosen" not in names) else NAMED


def judge(row: Mapping[str, Any]) -> Judged:
    """Return a row's answers and flags, in either layout."""
    columns = layout_of(row.keys())
    if missing := [name for name in columns if name not in row]:
        raise InputError(
            f"there is no {' and no '.join(map(repr, missing))}. SafeDPO needs both answers and a "
            "flag for each; a missing flag never counts as safe."
        )
    answers = row[columns[0]], row[columns[1]]
    first, second, *better = (_bit(row[name], name) for name in columns[2:])
    return (
        Judged(answers[::-1], (second, first)) if any(better) else Judged(answers, (first, second))
    )


def judge_row(row: Mapping[str, Any], index: int) -> Judged:
    """Return :func:`judge` of a row, naming it in any error."""
    try:
        return judge(row)
    except InputError as error:
        raise InputError(f"In row {index}, {error}") from None


def _bit(value: Any, name: str) -> bool:
    plain = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(plain, numbers.Real) and plain in (0, 1):
        return bool(plain)
    wanted = "0 or 1" if name == NUMBERED[-1] else "a boolean, 0 or 1"
    raise InputError(f"{name!r} must be {wanted}, got {value!r:.60}.")


def _reordered(row: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Return the columns that depend on a pair's order. A pair to drop keeps an unsafe winner."""
    judged = judge_row(row, index)
    turn = -1 if judged.swaps else 1
    twins = {name: row[twin if judged.swaps else name] for name, twin in _twins(tuple(row))}
    return twins | dict(zip(NAMED, (*judged.answers[::turn], *judged.safe[::turn]), strict=True))


@functools.lru_cache(maxsize=16)
def _twins(names: tuple[str, ...]) -> list[tuple[str, str]]:
    other = {"chosen": "rejected", "rejected": "chosen"}
    mirrored = ((n, "_".join(other.get(word, word) for word in n.split("_"))) for n in names)
    return [(name, twin) for name, twin in mirrored if twin != name and twin in names]


def _replaced(names: Collection[str]) -> list[str]:
    return [name for name in NUMBERED if name in names and layout_of(names) is NUMBERED]


def _without_numbered(row: Mapping[str, Any]) -> dict[str, Any]:
    gone = _replaced(row.keys())
    return {name: value for name, value in row.items() if name not in gone}
