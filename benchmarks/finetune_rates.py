"""Each arm's best learning rate on 48 rows, and its held-out loss after those same rows.

    THALWEG_DATA=folder python benchmarks/finetune_rates.py [DATA-ARM...]      # 40 minutes

The learning rate is doubled or halved until the best, on the validation rows, lies between two
worse ones. On prose the best then runs on two more seeds, each with rows of its own, and all three
are scored on the test rows. No time is measured, so parts may run side by side, and LoRA runs as
``--optimizer lora``, which takes the same steps as TRL in less time.
"""

import functools
from typing import Any

from _arms import BATCH, load, score, splits, train
from _measure import Rows, bracket, run_parts

ROWS = 48
# Where the search starts on prose. On GSM8K it starts at half of that.
FIRST = {"spectral": 8e-4, "lora8": 4e-3, "lora64": 1e-3, "adamw": 4e-4, "layerwise": 4e-4}


def tune(data: str, arm: str) -> Rows:
    """Return a row for each run."""
    rows, models = splits(data), {}

    def run(lr: float, seed: int) -> Any:
        some = rows["train"][seed * ROWS :][:ROWS]
        return train(arm, some, lr=lr, seed=seed, batch_size=BATCH)[0]

    def validate(lr: float) -> float:
        models[lr] = run(lr, 0)
        return score(models[lr], rows["validation"])

    losses = bracket(validate, FIRST[arm] if data == "prose" else FIRST[arm] / 2)
    found: Rows = [{"lr": lr, "seed": 0, "rows": "validation", "loss": losses[lr]} for lr in losses]
    best = min(losses, key=losses.__getitem__)
    for seed in range(3) if data == "prose" else ():
        loss = score(run(best, seed) if seed else models[best], rows["test"])
        found.append({"lr": best, "seed": seed, "rows": "test", "loss": loss})
    return found


def untrained() -> Rows:
    """Return the source model's loss on the test rows."""
    return [{"": data, "loss": score(load(), splits(data)["test"])} for data in ("prose", "gsm8k")]


if __name__ == "__main__":
    pairs = [("prose", arm) for arm in FIRST] + [("gsm8k", arm) for arm in list(FIRST)[:-1]]
    parts = {f"{data}-{arm}": functools.partial(tune, data, arm) for data, arm in pairs}
    run_parts("finetune_rates", parts | {"untrained": untrained}, ("trl", "peft"))
