"""What a majority vote among processes costs in held-out loss.

    THALWEG_DATA=folder python benchmarks/finetune_voting.py      # five minutes

Every run has a fixed number of steps, so nothing here depends on the clock.
"""

from typing import Any

from _measure import data_file, run_finetune, run_parts

MODEL = "distilbert/distilgpt2"
DATA = "tinyshakespeare/input.txt.gz"


def change(record: dict[str, Any], name: str) -> str:
    """Return a loss before and after."""
    return f"{record[f'{name}_before']:.3f} to {record[f'{name}_after']:.3f}"


def voters(processes: int) -> dict[str, Any]:
    """Run the same batches of six rows, split among some processes."""
    record = run_finetune(
        *(MODEL, data_file(DATA), "--max-length", 64, "--samples", 0),
        *("--batch-size", 6, "--max-steps", 24, "--eval-rows", 64, "--optimizer", "layerwise"),
        *("--reduce", "vote"),
        processes=processes,
    )
    return {"processes": processes, "held-out loss": change(record, "eval_loss")}


if __name__ == "__main__":
    run_parts("finetune_voting", {"voting": lambda: [voters(count) for count in (1, 2, 3)]})
