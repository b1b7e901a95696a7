"""What ``run.json`` holds, and what in it should worry the user."""

from typing import Any

from thalweg import __version__
from thalweg.finetune._output._checkpoint import Progress
from thalweg.finetune._output._folder import VERSION

_FORGETTING = 0.3


def build_record(
    plan: dict[str, Any],
    settings: dict[str, Any],
    progress: Progress,
    after: dict[str, Any],
    cases: list[dict[str, str]],
) -> dict[str, Any]:
    """Put together the plan, the settings as used, and the scores after training."""
    before = plan["before"]
    answers = zip(cases, before["answers"], after["answers"], strict=False)
    accuracies = {name: after[name] for name in after if name.endswith("_accuracy")}
    return accuracies | {
        "version": VERSION,
        "thalweg": __version__,
        "settings": settings,
        "data": {k: v for k, v in plan["data"].items() if k not in ("examples", "stop_ids")},
        "steps": progress.step,
        "skipped_steps": progress.skipped_steps,
        "tokens": progress.tokens,
        "eval_loss_before": before["eval_loss"],
        "eval_loss_after": after["eval_loss"],
        "general_loss_before": before["general_loss"],
        "general_loss_after": after["general_loss"],
        "peak_memory_bytes": progress.peak_memory_bytes,
        "seconds": progress.seconds,
        "train_seconds": progress.train_seconds,
        "samples": [case | {"before": old, "after": new} for case, old, new in answers],
        "identity": plan["identity"],
    }


def describe_accuracy(record: dict[str, Any]) -> str | None:
    """Return how many held-out pairs moved the right way, if there are any."""
    if (share := record.get("pair_accuracy")) is None:
        return None
    safety = record["safety_accuracy"]
    unsafe = "" if safety is None else f"; {safety:.0%} of those with an unsafe answer"
    return f"{share:.0%} of {record['data']['eval_rows']} held-out pairs{unsafe}"


def improved(record: dict[str, Any]) -> bool | None:
    """Whether the held-out loss fell; None if nothing was held out."""
    before, after = record["eval_loss_before"], record["eval_loss_after"]
    return None if before is None else after is not None and after < before


def concerns(record: dict[str, Any]) -> list[str]:
    """Return a sentence for each thing that went badly."""
    found = []
    if improved(record) is False:
        after = record["eval_loss_after"]
        found.append(
            f"THE MODEL DID NOT IMPROVE: held-out loss went from {record['eval_loss_before']:.4f} "
            f"to {'not finite' if after is None else f'{after:.4f}'}, so it is no better or worse "
            "than the one you began with. Try a lower --lr, fewer epochs or more data."
        )
    before, after = record["general_loss_before"], record["general_loss_after"]
    if before is not None and after is not None and after > before + _FORGETTING:
        found.append(
            f"Loss on general text rose from {before:.3f} to {after:.3f}: the model has forgotten "
            "some of what it knew. A lower --lr or a shorter run forgets less."
        )
    if record["skipped_steps"]:
        found.append(
            f"{record['skipped_steps']} steps were skipped for a loss that was not finite."
        )
    return found
