"""The verdict on a run: whether its loss improved, with a confidence interval."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

LEAST_ROWS = 10
_LEVEL = 0.95
# One loss is clearly below another if it is lower by this much, and by this share of the other.
_CLEARLY = 0.02


def paired_interval(
    before: ArrayLike, after: ArrayLike, counts: ArrayLike
) -> tuple[float, float, float] | None:
    """Return the change in a mean over tokens, and the ends of its 95% interval.

    The rows are the sampled units, so this is Student's t interval for a ratio of two sums over
    rows. It is None for fewer than ten rows, whose variance is too uncertain.

    Args:
        before: Each row's sum over its tokens.
        after: The same, for the same rows.
        counts: Each row's number of tokens.

    Example:
        >>> change = paired_interval([4.0] * 10, [3.0, 1.0] * 5, [2] * 10)
        >>> [round(value, 2) for value in change]
        [-1.0, -1.38, -0.62]
    """
    from scipy.special import stdtrit

    changes, tokens = np.subtract(after, before, dtype=float), np.asarray(counts, dtype=float)
    if len(changes) < LEAST_ROWS:
        return None
    change = float(changes.sum() / tokens.sum())
    error = (changes - change * tokens).std(ddof=1) / math.sqrt(len(changes)) / tokens.mean()
    half = float(stdtrit(len(changes) - 1, (1 + _LEVEL) / 2) * error)
    return change, change - half, change + half


def clearly_lower(loss: float, other: float | None) -> bool:
    """Whether a loss beats another by more than noise. None is one that is not finite."""
    return other is None or other - loss > _CLEARLY * max(1.0, other)


def lowest(validations: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the earliest validation of trained weights with the lowest loss."""
    trained = (line for line in validations if line["step"] and line["eval_loss"] is not None)
    return min(trained, key=lambda line: line["eval_loss"], default=None)


def worse_than_earlier(validations: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the best validation, if it is clearly better than the last."""
    best = lowest(validations)
    return best if best and clearly_lower(best["eval_loss"], validations[-1]["eval_loss"]) else None


def verdict(record: dict[str, Any]) -> tuple[str, str]:
    """Return a few sentences on the held-out loss, and their tone: "good", "bad" or ""."""
    before, after = record["eval_loss_before"], record["eval_loss_after"]
    if before is None:
        return "No rows were held out, so whether the model improved is unknown.", ""
    if after is None or after >= before:
        return "The model did not improve on the held-out rows.", "bad"
    rows, interval = record["data"]["eval_rows"], record["eval_change_interval"]
    fall, doubts = f"fell by {before - after:.3f}", []
    if interval is not None:
        fall += f" (95% interval: {-interval[1]:.3f} to {-interval[0]:.3f})"
    if rows < LEAST_ROWS:
        doubts.append("That is too few rows to be sure; hold out more with --eval-rows.")
    elif interval is None:
        doubts.append("No interval is known for that.")
    elif interval[1] >= 0:
        doubts.append("That could be chance.")
    if trained := record["eval_rows_trained"]:
        doubts.append(f"{trained:,} of the rows were also trained on, which flatters the model.")
    if asked := record["eval_prompts_trained"]:
        doubts.append(f"{asked:,} of the rows have a prompt that was also trained on.")
    if doubts:
        counted = "one validation row" if rows == 1 else f"{rows:,} validation rows"
        return " ".join([f"The loss on {counted} {fall}.", *doubts]), ""
    return (
        f"The model improved on {rows:,} rows that it never trained on: their loss {fall}.",
        "good",
    )


def describe_forgetting(record: dict[str, Any]) -> str:
    """Return the change in the loss on general text, expressed as a change in perplexity."""
    before, after = record["general_loss_before"], record["general_loss_after"]
    if before is None or after is None:
        return "not measured"
    return f"perplexity {math.expm1(min(after - before, 10)):+.0%}; over +35% is forgetting"
