"""Whether ``--replay`` keeps a chat model's everyday answers while it learns to extract JSON.

THALWEG_DATA=folder python benchmarks/finetune_replay.py      # three minutes
"""

import tempfile

from _measure import MODEL, Rows, run_parts
from _tasks import write_task

from thalweg.finetune import finetune


def extraction() -> Rows:
    """Return the default run, and the same with a quarter of its rows replayed."""
    rows = []
    for share in (0.0, 0.25):
        with tempfile.TemporaryDirectory() as folder:
            data, others = write_task(folder, "extraction", 12)
            record = finetune(MODEL, data, out=f"{folder}/out", eval_data=others, replay=share)
        chat = record["chat"]
        row = {"replay": share, "before": record["eval_loss_before"]}
        row |= {"after": record["eval_loss_after"], "answer": chat["answers"][0]["after"]}
        rows.append(row | {name: chat[name] for name in ("changed", "similarity")})
        print(chat["answers"], flush=True)
    return rows


if __name__ == "__main__":
    run_parts("finetune_replay", {"extraction": extraction})
