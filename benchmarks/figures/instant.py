"""The figures of INSTANT's card."""

import operator
from statistics import mean

from . import at_least, at_most, block, load, pick, ratio, table, targets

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
    return block(model.caption(setting, "torch", beside=[layers]), table(rows), table(single))


def accuracy() -> str:
    """Accuracy and loss by the depth that is trained."""
    saved, rows = load("instant", "accuracy"), {}
    for run in saved["rows"]:
        row = rows.setdefault(run["blocks"], {"Last blocks trained": run["blocks"]})
        row["seeds"] = len(run["loss"])
        row[run["way"]] = f"{mean(run['accuracy']):.1f}%, {mean(run['loss']):.3f}"
    setting = (
        "Accuracy and loss on 800 images of Fashion-MNIST, after 60 steps of 16. So few images "
        "leave a standard error of over a point. Each depth has one rate for all."
    )
    return block(saved.caption(setting), table(rows.values()))


def goals() -> str:
    """The targets."""
    ways = load("instant", "model").named()
    steps = {n: [*map(operator.add, way[FORWARD], way[BACKWARD])] for n, way in ways.items()}
    checkpointed = ratio(steps["checkpointing"], steps["INSTANT + checkpointing"])
    packed = ways["plain"][SAVED] / ways["INSTANT + pack_saved"][SAVED]
    runs = load("instant", "accuracy")["rows"]
    scores = {run["way"]: mean(run["accuracy"]) for run in runs if run["blocks"] == 2}
    return targets(
        at_least("The whole backward pass's speed ÷ plain", _faster(), 3, "×"),
        at_least("Plain saved bytes ÷ those with INSTANT and `pack_saved`", packed, 5, "×"),
        at_least("A checkpointed step's speed ÷ checkpointing alone", checkpointed, 1.5, "×"),
        at_most("Points of accuracy lost, last 2 blocks", scores["plain"] - scores["INSTANT"], 2),
    )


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
    finding = f"It ends lower with {', '.join(ahead) or 'none of them'}."
    return block(saved.caption(setting), table(rows.values()), finding)


def gain() -> str:
    """The README's cell."""
    return f"Backward {_faster():.1f}× as fast as plain"


def _faster() -> float:
    ways = load("instant", "model").named()
    return ratio(ways["plain"][BACKWARD], ways["INSTANT"][BACKWARD])
