"""How close ``--lr auto`` comes to a tuned learning rate, on unlike models and data.

    THALWEG_DATA=folder python benchmarks/finetune_auto.py [PART...]      # an hour and a half

The part PAIR is the automatic run. PAIR-tuned doubles or halves a fixed learning rate until the
best lies between two worse ones, and need not run again when only the automatic choice changes.
"""

import contextlib
import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from _measure import MODEL, Rows, bracket, run_parts
from _small import pretrain
from _tasks import write_task

from thalweg.finetune import _run, finetune
from thalweg.finetune._train._validation import Validator

SMALL, LARGER = "small", MODEL.replace("135M", "360M")
# The model, the task, the scored rows, the steps, the batch size, and where the sweep begins.
PAIRS = {
    "maths": (MODEL, "gsm8k", 12, 15, 2, 5.7e-4),
    "extraction": (MODEL, "extraction", 12, None, None, 5.7e-4),
    "chats": (LARGER, "chats", 12, 15, 2, 4e-4),
    "prose": ("distilbert/distilgpt2", "prose", 8, 100, 1, 8e-5),
    "prose-135m": (MODEL, "prose", 8, 60, 1, 4e-4),
    "small-maths": (SMALL, "gsm8k", 48, 1000, 1, 1.4e-3),
    "small-prose-short": (SMALL, "prose", 48, 200, 2, 4e-3),
    "small-prose": (SMALL, "prose", 48, 3000, 1, 1.4e-3),
}


def run(pair: str, lr: float | None) -> dict[str, Any]:
    """Return the record of one run."""
    model, task, scored, steps, batch, _ = PAIRS[pair]
    source = pretrain(Path("runs/small")) if model == SMALL else model
    options = {"lr": lr, "max_steps": steps, "batch_size": batch, "samples": 0, "keep": "last"}
    with tempfile.TemporaryDirectory() as folder:
        data, others = write_task(folder, task, scored)
        out = f"{folder}/out"
        return finetune(source, data, out=out, eval_data=others, export_anyway=True, **options)


def automatic(pair: str) -> Rows:
    """Return the automatic run, with the seconds of its trials and of its periodic validation."""
    with timing(_run, "find_rate") as trials, timing(Validator, "after_step") as validation:
        record = run(pair, None)
    search = record["lr_search"] or {"trials": [], "steps": 0}
    row = {"lr": record["settings"]["lr"], "boost": record["lr_boost"]}
    row |= {"loss": record["eval_loss_after"], "steps": record["steps"]}
    row |= {"trials": len(search["trials"]), "trial steps": search["steps"]}
    row |= {"trial seconds": sum(trials), "validation seconds": sum(validation)}
    return [row | {"seconds": record["seconds"]}]


def tuned(pair: str) -> Rows:
    """Return each fixed learning rate's held-out loss."""
    losses = bracket(lambda lr: run(pair, lr)["eval_loss_after"], PAIRS[pair][-1])
    return [{"lr": lr, "loss": loss} for lr, loss in losses.items()]


@contextlib.contextmanager
def timing(owner: Any, name: str) -> Iterator[list[float]]:
    """Collect the seconds of each call of a function."""
    real, seconds = getattr(owner, name), []

    def timed(*arguments: Any, **options: Any) -> Any:
        started = time.monotonic()
        result = real(*arguments, **options)
        seconds.append(time.monotonic() - started)
        return result

    with mock.patch.object(owner, name, timed):
        yield seconds


if __name__ == "__main__":
    parts = {pair: functools.partial(automatic, pair) for pair in PAIRS}
    parts |= {f"{pair}-tuned": functools.partial(tuned, pair) for pair in PAIRS}
    run_parts("finetune_auto", parts)
