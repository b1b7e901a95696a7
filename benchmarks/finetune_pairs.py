"""The rate for preference data: each optimizer's held-out loss and forgetting, rate by rate.

    python benchmarks/finetune_pairs.py OPTIMIZER RATE...

Runs are added to the saved ones. One seed; it measures no time.
"""

import json
import sys
import tempfile

from _measure import RESULTS, print_table, save
from _pairs import gsm8k_pairs, write_pairs

from thalweg.finetune import finetune

OPTIONS = {"max_steps": 16, "batch_size": 4, "eval_rows": 24, "samples": 0, "export_anyway": True}


def measure(optimizer: str, lr: str) -> dict[str, object]:
    """Train distilgpt2 once."""
    with tempfile.TemporaryDirectory() as folder:
        data = write_pairs(folder, gsm8k_pairs(150, short=True))
        own = {"out": f"{folder}/out", "optimizer": optimizer, "lr": lr}
        found = finetune("distilbert/distilgpt2", data, margin=10, **own, **OPTIONS)
    scores = {
        name: found[name] for name in ("eval_loss_before", "eval_loss_after", "pair_accuracy")
    }
    scores["general_rise"] = found["general_loss_after"] - found["general_loss_before"]
    rounded = {name: round(score, 3) for name, score in scores.items()}
    return {"optimizer": optimizer, "lr": found["settings"]["lr"]} | rounded


if __name__ == "__main__":
    path = RESULTS / "finetune_pairs.json"
    for rate in sys.argv[2:]:
        run = measure(sys.argv[1], rate)
        runs = json.loads(path.read_text())["runs"] if path.exists() else []
        runs = sorted([*runs, run], key=lambda one: (one["optimizer"], one["lr"]))
        save("finetune_pairs", {"runs": runs})
    print_table(runs)
