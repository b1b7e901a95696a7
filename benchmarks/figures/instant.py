"""The figures of INSTANT."""

import operator
from statistics import mean

from . import block, load, pick, ratio, table

FORWARD, BACKWARD, SAVED = "forward, s", "backward, s", "saved, MiB"


def speed() -> str:
    """The whole model, and single layers."""
    model, layers = load("instant", "model"), load("instant", "layers")
    rows = pick(model["rows"], "", FORWARD, BACKWARD, SAVED)
    for row, (first, *_, last) in zip(
        rows, (one["cosine by block"] for one in model["rows"]), strict=True
    ):
        row["cosine, first / last block"] = f"{first:.2f} / {last:.2f}"
    setting = (
        "All of dinov2-small on 4 images of 224 pixels, with the bases from other images; and one "
        "layer's backward pass. In float32, on one thread. The checkpointed rows leave out the "
        "block being recomputed."
    )
    single = [row | {"ranks": ", ".join(map(str, row["ranks"]))} for row in layers["rows"]]
    steps = {row[""]: [*map(operator.add, row[FORWARD], row[BACKWARD])] for row in rows}
    faster = ratio(steps["checkpointing"], steps["INSTANT + checkpointing"])
    found = f"Under gradient checkpointing, INSTANT makes a whole step {faster:.2f} times as fast."
    caption = model.caption(setting, "torch", beside=[layers])
    return block(caption, table(rows), table(single), found)


def accuracy() -> str:
    """Accuracy and loss by the depth that is trained."""
    saved, rows = load("instant", "accuracy"), {}
    for run in saved["rows"]:
        row = rows.setdefault(run["blocks"], {"Last blocks trained": run["blocks"]})
        row["seeds"] = len(run["loss"])
        row[run["way"]] = f"{mean(run['accuracy']):.1f}%, {mean(run['loss']):.3f}"
    setting = (
        "Accuracy and loss on 800 images of Fashion-MNIST, after 60 steps of 16. So few images "
        "leave a standard error of over a point. Each depth has one learning rate for all."
    )
    return block(saved.caption(setting), table(rows.values()))


def in_finetune() -> str:
    """The command's loss at equal time, with the flag and without."""
    saved, rows, losses = load("finetune_instant"), {}, {}
    for run in saved["runs"]:
        name, way = run["optimizer"], "INSTANT" if run["instant"] else "plain"
        cell = f"{run['after']:.3f} ({run['steps']})"
        rows.setdefault(name, {"": f"`{name}`"})[f"{way}: loss (steps)"] = cell
        losses[name, way] = run["after"]
    saved.command += " " + " ".join(rows)
    setting = (
        "distilgpt2 on Tiny Shakespeare for 30 s, with one seed, from a held-out loss of "
        f"{saved['runs'][0]['before']:.3f}."
    )
    ahead = [f"`{name}`" for name in rows if losses[name, "INSTANT"] < losses[name, "plain"]]
    finding = f"INSTANT ends at a lower loss with {', '.join(ahead) or 'none of them'}."
    return block(saved.caption(setting), table(rows.values()), finding)


def result() -> str:
    """The one result on the method's page."""
    ways = load("instant", "model").named()
    faster = ratio(ways["plain"][BACKWARD], ways["INSTANT"][BACKWARD])
    first, *_, last = ways["INSTANT"]["cosine by block"]
    return block(
        f"With all of dinov2-small trained, the backward pass is {faster:.1f} times as fast. Its "
        f"cosine to the exact gradient is {last:.2f} in the last block, and only {first:.2f} in "
        "the first."
    )
