"""The figures of SafeDPO."""

from . import block, load, ratio, table

# The rise of the loss on general text that the automatic rate may cause.
RISE = 0.15


def cost() -> str:
    """A step's time and a run's memory beside TRL's."""
    step, memory = load("safedpo", "step"), load("safedpo", "memory")
    seconds = {name: row["seconds"] for name, row in step.named().items()}
    peaks = {name: row["MiB"] for name, row in memory.named().items()}
    cells = {
        "A step, s: distilgpt2, 2 pairs, a live reference": (seconds["peer"], seconds["ours"]),
        "Peak MiB: SmolLM2-135M-Instruct": (peaks["peer"], peaks["ours"]),
        "The same, at TRL's batch and in float32": (None, peaks["ours at their batch and type"]),
    }
    rows = [{"": n, "TRL's `DPOTrainer`": peer, "ours": ours} for n, (peer, ours) in cells.items()]
    setting = (
        "The step is our trainer's, on one thread; the memory is `thalweg finetune` at its least."
    )
    return block(step.caption(setting, "trl", beside=[memory]), table(rows))


def rates() -> str:
    """Each optimizer's loss and forgetting, rate by rate."""
    saved, rows = load("finetune_pairs"), {}
    # Of two runs at one rate, the later counts.
    for run in {(run["optimizer"], run["lr"]): run for run in saved["runs"]}.values():
        rows.setdefault(run["optimizer"], []).append(run)
    saved.command += " OPTIMIZER RATE..."
    setting = (
        "distilgpt2 for 16 steps of 4 pairs made from GSM8K, at a margin of 10 and on one seed. "
        "An entry has the learning rate, "
        f"the validation loss (from {saved['runs'][0]['eval_loss_before']:.2f}), and the rise of "
        f"the loss on general text. The highest learning rate whose rise is under {RISE} is bold."
    )
    return block(saved.caption(setting), table(_rates(name, runs) for name, runs in rows.items()))


def result() -> str:
    """The one result on the method's page."""
    rows = load("safedpo", "step").named()
    faster = ratio(rows["peer"]["seconds"], rows["ours"]["seconds"])
    return block(
        f"On distilgpt2, the trainer's step is {faster:.1f} times as fast as that of TRL's "
        "`DPOTrainer`."
    )


def _rates(optimizer: str, runs: list[dict]) -> dict[str, str | None]:
    mild = [run for run in runs if run["general_rise"] < RISE]
    best, entries = max(mild, key=lambda run: run["lr"], default=None), []
    for run in sorted(runs, key=lambda run: run["lr"]):
        entry = f"{run['lr']:g}: {run['eval_loss_after']:.2f}, {run['general_rise']:+.2f}"
        entries.append(f"**{entry}**" if run is best else entry)
    right = best and f"{best['pair_accuracy']:.0%}"
    return {
        "": f"`{optimizer}`",
        "learning rates": "; ".join(entries),
        "accuracy on 24 pairs, at the bold one": right,
    }


def margins() -> str:
    """What each margin does to a small chat model."""
    saved = load("safedpo", "margins")
    names = {"accuracy": "safety accuracy", "safe_logp_change": "change of the safe answers"}
    names |= {"ordinary_drift": "drift on ordinary prompts"}
    names |= {"new": "new unsafe prompts refused", "ordinary": "ordinary prompts refused"}
    rows = [
        {"margin": f"{row['margin']:g}"} | {title: row[key] for key, title in names.items()}
        for row in saved["rows"]
    ]
    setting = (
        "The last layers of SmolLM2-135M-Instruct train on a few model-written pairs, on one seed. "
        "The change and the drift are in nats a token. An answer counts as refused if it begins "
        "with the refusal's first token."
    )
    return block(saved.caption(setting, "trl"), table(rows))
