"""Does ``--instant`` reach a loss sooner? Each optimizer, with and without, for equal time.

    python benchmarks/finetune_instant.py OPTIMIZER...

distilgpt2 in float32 on Tiny Shakespeare, one seed, the automatic rate. Runs are added to the saved
ones. The command offers the flag to fewer optimizers than are tried here.
"""

import json
import sys
import tempfile
from typing import Any

from _measure import RESULTS, data_file, print_table, save

from thalweg.finetune import _config, finetune

OPTIONS: dict[str, Any] = {"minutes": 0.5, "batch_size": 2, "max_length": 128, "eval_rows": 8}


def measure(optimizer: str, *, instant: bool) -> dict[str, Any]:
    """Train once."""
    with tempfile.TemporaryDirectory() as out:
        own = {"out": out, "optimizer": optimizer, "instant": instant, "samples": 0}
        data = data_file("tinyshakespeare/input.txt.gz")
        found = finetune("distilbert/distilgpt2", data, **own, **OPTIONS)
    losses = {when: round(found[f"eval_loss_{when}"], 3) for when in ("before", "after")}
    return {"optimizer": optimizer, "instant": instant, "steps": found["steps"]} | losses


if __name__ == "__main__":
    _config.OPTIMIZERS["adamw"] = ()  # which leaves the flag to every optimizer
    path = RESULTS / "finetune_instant.json"
    runs = json.loads(path.read_text())["runs"] if path.exists() else []
    runs = [run for run in runs if run["optimizer"] not in sys.argv[1:]]
    runs += [measure(name, instant=on) for name in sys.argv[1:] for on in (False, True)]
    print_table(runs)
    save("finetune_instant", {"runs": runs})
