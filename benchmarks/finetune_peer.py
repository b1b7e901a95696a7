"""``thalweg finetune`` beside LoRA in TRL's ``SFTTrainer``: tokens a second, and time to a loss.

    THALWEG_DATA=folder python benchmarks/finetune_peer.py [speed] [DATA-ARM...]     # 35 minutes

Run nothing beside it. The learning rates are those that ``finetune_rates.py`` saved.
"""

import functools
import math
import time

import numpy as np
import torch
from _arms import BATCH, DATA, has_bf16, score, splits, train
from _measure import Rows, run_parts
from figures import load

ROUNDS, ROWS_A_ROUND = 2, 24
MINUTES = 5.0
TUNING_MINUTES = 1.0


def matmul_rate() -> float:
    """Return the machine's best GFLOP/s on a large product, in the type that a run would use."""
    matrix, seconds = torch.randn(2048, 2048).to(torch.bfloat16 if has_bf16() else None), []
    for _ in range(12):
        started = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds) / 1e9


def pace(arm: str, data: str, turn: int, batch: int, rows: int = ROWS_A_ROUND) -> float:
    """Return the tokens a second of a few steps, without the first and without padding."""
    some = splits(data)["train"][turn * 2 * ROWS_A_ROUND :][: rows + batch]
    tokens, seconds = np.sum(train(arm, some, batch_size=batch)[1][1:], axis=0)
    print(f"{data} {arm} batch {batch}: {tokens / seconds:.0f} tokens/s", flush=True)
    return float(tokens / seconds)


def speed() -> Rows:
    """Return both sides' tokens a second in each round. TRL runs at its fastest batch."""
    tried = {batch: pace("trl8", "prose", 0, batch, 8) for batch in (4, 8)}
    fastest, rows = max(tried, key=tried.__getitem__), []
    for data in DATA:
        sides = {"thalweg": ("spectral", 8, ROWS_A_ROUND), "TRL": ("trl8", fastest, 16)}
        found: dict[str, list[float]] = {name: [] for name in (*sides, "GFLOP/s")}
        for turn in range(ROUNDS):
            found["GFLOP/s"].append(matmul_rate())
            for name in list(sides)[:: (-1) ** turn]:
                arm, batch, count = sides[name]
                found[name].append(pace(arm, data, turn, batch, count))
        rows.append({"": data, "TRL's batch": fastest, "bf16": has_bf16()} | found)
    return rows


def tuned(data: str, arm: str) -> tuple[float, float]:
    """Return the learning rate at the low point of a parabola through the best three; and that."""
    runs = [run for run in load("finetune_rates", f"{data}-{arm}")["rows"] if run["rows"] != "test"]
    best = min(range(len(runs)), key=lambda number: runs[number]["loss"])
    near = runs[best - 1 : best + 2]
    curve = np.polyfit([math.log(run["lr"]) for run in near], [run["loss"] for run in near], 2)
    return math.exp(-curve[1] / (2 * curve[0])), runs[best]["loss"]


def by_the_clock(data: str, side: str) -> Rows:
    """Return an arm's test loss after five minutes. Ours takes the command's default batch."""
    rank = min((8, 64), key=lambda rank: tuned(data, f"lora{rank}")[1])
    arm, batch = (f"trl{rank}", BATCH) if side == "trl" else (side, 8)
    # A longer run wants a lower rate, by the same rule for all.
    lr = tuned(data, arm.replace("trl", "lora"))[0] * (TUNING_MINUTES / MINUTES) ** (1 / 3)
    model, steps = train(arm, splits(data)["train"], lr=lr, minutes=MINUTES, batch_size=batch)
    tokens, seconds = np.sum(steps, axis=0).tolist()
    loss = score(model, splits(data)["test"])
    return [{"": arm, "lr": lr, "seconds": seconds, "tokens": int(tokens), "loss": loss}]


if __name__ == "__main__":
    arms = [(data, side) for data in DATA for side in ("trl", "spectral")]
    parts = {"-".join(arm): functools.partial(by_the_clock, *arm) for arm in arms}
    run_parts("finetune_peer", {"speed": speed} | parts, ("trl", "peft"))
