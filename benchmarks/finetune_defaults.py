"""Whether the defaults carry over to another model and other data, and what voting costs.

    THALWEG_DATA=folder python benchmarks/finetune_defaults.py [defaults] [voting]   # ten minutes

Every run has a fixed number of steps, so nothing here depends on the clock.
"""

from typing import Any

from _measure import Rows, data_file, run_finetune, run_parts

SECOND_MODEL = "distilbert/distilgpt2"
DATA = {"GSM8K": "gsm8k/test.jsonl.xz", "Tiny Shakespeare": "tinyshakespeare/input.txt.gz"}


def change(record: dict[str, Any], name: str) -> str:
    """Return a loss before and after."""
    return f"{record[f'{name}_before']:.3f} to {record[f'{name}_after']:.3f}"


def carry_over(model: str, data: str) -> dict[str, Any]:
    """Run with no flag but the lengths of the run and of a row, and the held-out set's size."""
    flags = ("--max-steps", 8, "--max-length", 192, "--eval-rows", 8)
    record = run_finetune(model, data_file(DATA[data]), *flags)
    return {
        "model": model.partition("/")[2],
        "data": data,
        "weights": record["settings"]["dtype"],
        "learning rate": f"{record['settings']['lr']:g}",
        "held-out loss": change(record, "eval_loss"),
        "general loss": change(record, "general_loss"),
    }


def voters(processes: int) -> dict[str, Any]:
    """Run the same batches of six rows, split among some processes."""
    record = run_finetune(
        *(SECOND_MODEL, data_file(DATA["Tiny Shakespeare"]), "--max-length", 64, "--samples", 0),
        *("--batch-size", 6, "--max-steps", 24, "--eval-rows", 64, "--optimizer", "layerwise"),
        processes=processes,
    )
    return {"processes": processes, "held-out loss": change(record, "eval_loss")}


def carried_over() -> Rows:
    """Return a row for each model and data that the learning rate was not calibrated on."""
    pairs = [(SECOND_MODEL, "GSM8K"), (SECOND_MODEL, "Tiny Shakespeare")]
    return [carry_over(*pair) for pair in pairs]


if __name__ == "__main__":
    parts = {"defaults": carried_over, "voting": lambda: [voters(count) for count in (1, 2, 3)]}
    run_parts("finetune_defaults", parts)
