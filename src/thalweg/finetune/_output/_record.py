"""Build ``run.json``, and the warnings about a run that went badly."""

import dataclasses
import math
from typing import Any

from thalweg import __version__
from thalweg.finetune._output._checkpoint import TrainerState
from thalweg.finetune._planner._placement import Placement
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._train._chat import compare_answers
from thalweg.finetune._train._verdict import worse_than_earlier

_FORGETTING, _CHANGED_SHARE = 0.3, 0.3
# A loss is clearly worse once it has risen by this share, and by this much more.
_WORSE_SHARE, _WORSE_BY = 0.1, 0.05
# For pairs, whose own loss also falls as a model is ruined: a rise in the loss on general text.
_RUINED_GENERAL = 2.0


def build_record(
    plan: dict[str, Any],
    recipe: Recipe,
    placement: Placement,
    state: TrainerState,
    after: dict[str, Any],
    cases: list[dict[str, str]],
) -> dict[str, Any]:
    """Put together the plan, the settings as used, and the scores after training."""
    before = plan["before"]
    answers = zip(cases, before["answers"], after["answers"], strict=False)
    of_pairs = {name: after[name] for name in after if name.endswith("_accuracy")}
    if of_pairs:
        for when, scores in (("before", before), ("after", after)):
            of_pairs[f"safe_answer_loss_{when}"] = scores.get("safe_answer_loss")
    placed = placement.describe()
    settings = dataclasses.asdict(recipe.config) | {
        "micro_batch_size": placed.pop("micro_batch_size"),
        "max_length": plan["data"]["max_length"],
        "dtype": str(placement.workload.dtype).removeprefix("torch."),
    }
    return (
        of_pairs
        | placed
        | {
            # A run that began under version 1 ends under it, since its identity is of that version.
            "version": plan["version"],
            "id": plan.get("id"),
            "thalweg": __version__,
            "settings": settings,
            "data": {k: v for k, v in plan["data"].items() if k not in ("examples", "stop_ids")},
            "steps": state.step,
            "skipped_steps": state.skipped_steps,
            "skipped_tensors": state.skipped_tensors,
            "tokens": state.tokens,
            "tokens_per_step": recipe.tokens_per_step,
            "tokens_per_second": state.tokens / max(state.train_seconds, 1e-9),
            "eval_loss_before": before["eval_loss"],
            "eval_loss_after": after["eval_loss"],
            "general_loss_before": before["general_loss"],
            "general_loss_after": after["general_loss"],
            "peak_memory_bytes": state.peak_memory_bytes,
            "seconds": state.seconds,
            "train_seconds": state.train_seconds,
            "samples": [case | {"before": old, "after": new} for case, old, new in answers],
            "chat": compare_answers(before.get("chat", []), after["chat"]),
            "lr_search": plan.get("lr_search"),
            "lr_boost": state.lr_boost,
            "validations": state.validations,
            "identity": plan["identity"],
        }
    )


def describe_accuracy(record: dict[str, Any]) -> str | None:
    """Return the reward accuracy on the held-out pairs as text, if there are any."""
    if (share := record.get("pair_accuracy")) is None:
        return None
    safety = record["safety_accuracy"]
    unsafe = "" if safety is None else f"; {safety:.0%} of those with an unsafe answer"
    return f"{share:.0%} of {record['data']['eval_rows']} held-out pairs{unsafe}"


def describe_safe_answers(record: dict[str, Any]) -> str | None:
    """Return the preferred answers' loss per token, whose rise the DPO loss would hide."""
    before, after = (record.get(f"safe_answer_loss_{when}") for when in ("before", "after"))
    return None if before is None or after is None else f"{before:.4f} before, {after:.4f} after"


def improved(record: dict[str, Any]) -> bool | None:
    """Whether the held-out loss fell; None if nothing was held out."""
    before, after = record["eval_loss_before"], record["eval_loss_after"]
    return None if before is None else after is not None and after < before


def why_ruined(plan: dict[str, Any], after: dict[str, Any]) -> str | None:
    """Return the reason if a run ended clearly worse than it began, and else None."""
    before, paired = plan["before"], "pairs" in plan["data"]
    names = {"eval_loss": "the held-out loss", "train_loss": "the training loss"}
    for key, name in (names | {"general_loss": "the loss on general text"}).items():
        if (was := before.get(key)) is None:
            continue
        if (now := after[key]) is None:
            return f"{name} is not finite"
        limit = was * (1 + _WORSE_SHARE) + _WORSE_BY
        if key == "general_loss":
            limit = was + _RUINED_GENERAL if paired else math.inf
        elif paired:
            # On a few pairs the loss is noisy, and one pair in the wrong order can raise it a lot.
            limit = limit if after["pair_accuracy"] <= 0.5 else math.inf
        if now > limit:
            return f"{name} went from {was:.3f} to {now:.3f}"
    return None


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
    if (chat := record["chat"]) and chat["changed"] >= _CHANGED_SHARE * len(chat["answers"]):
        found.append(
            f"{chat['changed']} of {len(chat['answers'])} everyday chat prompts now get a very "
            "different answer from the original model's; the report shows them. If the model "
            "should still chat as it did, train again with --replay 0.25 or a lower --lr."
        )
    if record["kept_step"] != record["steps"]:
        losses = {line["step"]: line["eval_loss"] for line in record["validations"]}
        last = losses[record["steps"]]
        found.append(
            f"The result has the weights of step {record['kept_step']:,} of {record['steps']:,}: "
            f"their validation loss was {losses[record['kept_step']]:.3f}, and that of the last "
            f"{'not finite' if last is None else f'{last:.3f}'}. A rising loss means overfitting."
        )
    elif stale := worse_than_earlier(record["validations"]):
        found.append(
            f"The validation loss was clearly lower at step {stale['step']:,} "
            f"({stale['eval_loss']:.3f}) than at the end. --keep best would keep those weights."
        )
    if record["skipped_steps"]:
        found.append(
            f"{record['skipped_steps']:,} steps were skipped, wholly or in part, for a loss or a "
            f"gradient that was not finite. They left out {record['skipped_tensors']:,} gradients."
        )
    return found
