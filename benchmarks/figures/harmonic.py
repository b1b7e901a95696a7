"""The figures of HARMONIC."""

from statistics import mean

from . import block, load, span, table

OURS, SHARE = "HARMONIC", "÷ plain sum"


def speed() -> str:
    """A whole step, alone and in DeepXDE; and the aggregator."""
    step, host, alone = (load("harmonic", part) for part in ("step", "deepxde", "aggregator"))
    rows = step["rows"] + [row | {"": f"in DeepXDE: {row['']}"} for row in host["rows"]]
    setting = (
        "A whole step on the wave equation with 4 losses, and then the aggregator alone. All on "
        "one thread; ratios are medians over turns."
    )
    caption = step.caption(setting, "torchjd", "conflictfree", "deepxde", beside=(host, alone))
    return block(caption, table(rows), table(alone["rows"]))


def poisson() -> str:
    """The errors on Poisson2d-C."""
    saved = load("harmonic", "poisson")
    rows = [
        {"": name, "mean error": mean(row["errors"]), "range": span(row["errors"])}
        for name, row in saved.named().items()
    ]
    setting = (
        "The relative L2 error of three seeds, with 3 × 32 units, at the paper's learning rate "
        "and its 50,000 steps. The fixed weight on the conditions is the tuned 10,000."
    )
    return block(saved.caption(setting), table(rows))


def kovasznay() -> str:
    """The errors on Kovasznay flow."""
    saved = load("harmonic", "kovasznay")
    rows = [
        {"": name, "weight": row.get("weight")}
        | {length: f"{error:#.2g}" for length, error in row.items() if length.endswith("steps")}
        for name, row in saved.named().items()
    ]
    setting = (
        "The relative L2 error at Re 40, with six losses, on one seed. Each method keeps its best "
        "learning rate and weight at 8,000 steps."
    )
    return block(saved.caption(setting), table(rows))


def result() -> str:
    """The one result on the method's page."""
    shares = {name: row[SHARE] for name, row in load("harmonic", "step").named().items()}
    baseline = min(share for name, share in shares.items() if name.startswith("TorchJD"))
    return block(
        f"On a wave equation with four losses, a training step takes {shares[OURS]:.2f} times as "
        f"long as with a plain sum, and is {baseline / shares[OURS]:.1f} times as fast as with "
        "TorchJD's UPGrad."
    )
