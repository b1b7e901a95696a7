"""How close ``--lr auto`` comes to a tuned learning rate, on unlike models and data.

    THALWEG_DATA=folder python benchmarks/finetune_auto.py [PAIR...]      # an hour

The automatic learning rate is doubled or halved until the best lies between two worse ones. The
trials' cost is counted in steps and rows, so parts may run side by side.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

from _measure import MODEL, Rows, bracket, run_parts
from _small import pretrain
from _tasks import write_task

from thalweg.finetune import finetune

SMALL = "small"
# The model, the task, the scored rows and the options.
PAIRS: dict[str, tuple[str, str, int, dict[str, Any]]] = {
    "maths": (MODEL, "gsm8k", 12, {"max_steps": 15, "batch_size": 2}),
    "extraction": (MODEL, "extraction", 12, {}),
    "chats": (MODEL.replace("135M", "360M"), "chats", 12, {"max_steps": 15, "batch_size": 2}),
    "prose": ("distilbert/distilgpt2", "prose", 8, {"max_steps": 100, "batch_size": 1}),
    "small-maths": (SMALL, "gsm8k", 48, {"max_steps": 1000, "batch_size": 1}),
    "small-prose": (SMALL, "prose", 48, {"max_steps": 3000, "batch_size": 1}),
}


def measure(pair: str) -> Rows:
    """Return the automatic run, and then each learning rate's held-out loss."""
    model, task, scored, options = PAIRS[pair]
    source = pretrain(Path("runs/small")) if model == SMALL else model
    options = options | {"samples": 0, "keep": "last", "export_anyway": True}

    def run(lr: float | None) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            data, others = write_task(folder, task, scored)
            return finetune(source, data, out=f"{folder}/out", eval_data=others, lr=lr, **options)

    auto = run(None)
    chosen, rows = auto["settings"]["lr"], []
    print(pair, auto["lr_search"], flush=True)
    losses = bracket(lambda lr: (auto if lr == chosen else run(lr))["eval_loss_after"], chosen)
    for lr, loss in losses.items():
        rows.append({"lr": lr, "loss": loss, "auto": lr == chosen, "steps": auto["steps"]})
    trials = (search := auto["lr_search"] or {"trials": [], "steps": 0})["trials"]
    facts = {"trials": len(trials), "trial steps": search["steps"]}
    return [row | facts for row in rows]


if __name__ == "__main__":
    run_parts("finetune_auto", {pair: functools.partial(measure, pair) for pair in PAIRS})
