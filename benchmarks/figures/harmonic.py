"""The figures of HARMONIC's card."""

from statistics import mean

from . import at_least, at_most, block, load, span, table, targets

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
        "The relative L2 error of three seeds, with 3 × 32 units, at the paper's rate and its "
        "50,000 steps. The fixed weight on the conditions is the tuned 10,000."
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
        "rate and weight at 8,000 steps."
    )
    return block(saved.caption(setting), table(rows))


def goals() -> str:
    """The targets."""
    host, sizes = load("harmonic", "deepxde").named(), load("harmonic", "aggregator")["rows"]
    in_host = host["indexing the stack"][SHARE] / host[OURS][SHARE]
    alone = min(row["conflictfree ÷ ours"] for row in sizes if row["losses"] <= 8)
    errors = {
        name: mean(row["errors"]) for name, row in load("harmonic", "poisson").named().items()
    }
    plain, faster = _step()
    return targets(
        at_most("A step's time ÷ a plain one's", plain, 1.1, "×"),
        at_least("A step's speed ÷ TorchJD's", faster, 2.5, "×"),
        at_least("In DeepXDE, its speed ÷ that of indexing the stack", in_host, 2, "×"),
        at_least("The aggregator's speed ÷ conflictfree's, up to 8 losses", alone, 4, "×"),
        at_most("The error on Poisson2d-C after 50,000 steps", errors[OURS], 0.1),
        at_least("ConFIG's error there ÷ ours", errors["ConFIG"] / errors[OURS], 3, "×"),
    )


def gain() -> str:
    """The README's cell."""
    plain, faster = _step()
    return f"A step {faster:.1f}× as fast as TorchJD's, at {plain:.2f}× a plain one's time"


def _step() -> tuple[float, float]:
    """Return our time over a plain sum's, and the faster TorchJD's over ours."""
    shares = {name: row[SHARE] for name, row in load("harmonic", "step").named().items()}
    peer = min(share for name, share in shares.items() if name.startswith("TorchJD"))
    return shares[OURS], peer / shares[OURS]
