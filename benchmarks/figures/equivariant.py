"""The figures of the equivariant networks."""

import math

from . import block, load, ratio, table

NAME, OURS, DENSE = "equivariant", "ours", "nn.Linear"


def speed() -> str:
    """A layer beside the dense one of its size, and beside EMLP's."""
    layers, emlp = load(NAME, "layers"), load(NAME, "emlp")
    setting = (
        "Milliseconds on one thread for a forward and a backward pass, with 16 channels on each "
        "side and a batch of 64. Medians and ranges."
    )
    rows = [row | {"path": row["path"].removesuffix("Mixer").lower()} for row in layers["rows"]]
    peer = emlp.caption("The same, where both builds include a first pass.", "emlp", "jax")
    return block(layers.caption(setting), table(rows), peer, table(emlp["rows"]))


def graphs() -> str:
    """Layers from pairs to pairs by the number of nodes, and the analyser's time."""
    layers, analyser = load(NAME, "graphs"), load(NAME, "analyser")
    setting = (
        "Milliseconds for both passes from pairs to pairs, with 16 channels and a batch of 4: the "
        "closed form, and the path that any other group takes."
    )
    analysed = "`separation` on all graphs of 7 nodes, and the connected ones of 8."
    rows = [
        {"nodes": r["nodes"], "graphs": r["graphs"], "pairs confused": r["confused"], "ms": r[OURS]}
        for r in analyser["rows"]
    ]
    small, large = (next(row for row in layers["rows"] if row["nodes"] == n) for n in (32, 256))
    power = math.log(ratio(large["closed"], small["closed"]), 256 / 32)
    growth = f"From 32 to 256 nodes, the closed form's time grows as n to the power {power:.2f}."
    timed = block(layers.caption(setting), table(layers["rows"]), growth)
    return block(timed, analyser.caption(analysed), table(rows))


def result() -> str:
    """The one result on the method's page."""
    return block(
        "On a set of 64 points, a layer's forward and backward pass is "
        f"{_faster('symmetric(64)'):.0f} times as fast as an `nn.Linear` of the same size."
    )


def _faster(action: str) -> float:
    row = next(row for row in load(NAME, "layers")["rows"] if row["action"] == action)
    return ratio(row[DENSE], row[OURS])
