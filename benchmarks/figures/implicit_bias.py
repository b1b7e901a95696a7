"""The figures of margins and implicit bias."""

from . import block, load, pick, ratio, relabel, spread, table

SHARE = "peer's margin ÷ ours"


def speed() -> str:
    """The solvers beside their baselines, and Signum's step."""
    saved, signum = load("implicit_bias", "solvers"), load("implicit_bias", "signum")
    rows = [
        row | {SHARE: row[SHARE] if row[SHARE] > 0 else "does not separate"}
        for row in pick(saved["rows"], "", "rows", "ours, ms", "peer, ms", "our gap", SHARE)
    ]
    setting = f"One thread; medians and ranges of {len(rows[0]['ours, ms'])} turns."
    ours, peer = (spread(row["ms"]) for row in signum["rows"])
    step = f"On 8M weights, `Signum`'s step takes {ours} ms, and `SignSGD`'s {peer} ms."
    caption = saved.caption(setting, "scikit-learn", "scipy")
    return block(caption, table(relabel(rows)), signum.caption(step, "pytorch-optimizer"))


def result() -> str:
    """The one result on the method's page."""
    return block(
        f"On a Gaussian data set, `max_margin` is {_faster('l2'):.0f} times as fast as `LinearSVC` "
        f"for the l2 norm, and {_faster('linf'):.0f} times as fast as solving the whole linear "
        "program for l-infinity."
    )


def _faster(norm: str) -> float:
    row = load("implicit_bias", "solvers").named()[f"gaussian, {norm}"]
    return ratio(row["peer, ms"], row["ours, ms"])
