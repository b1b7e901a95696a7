"""The figures of the collapse probe."""

from statistics import mean

from . import block, load, ratio, span, table

SCRIPT, BOTH, CORRELATED = "neural_collapse", "both labels", "correlated labels"


def speed() -> str:
    """The probe beside two passes."""
    setting = (
        "Milliseconds on one thread for 20,480 cached features of width 512. Ours computes every "
        "measure. The baseline, a plain one of our own, makes two passes a task for `nc1` alone."
    )
    saved = load(SCRIPT, "speed")
    rows = [
        {key: row[key] for key in ("classes", "ours", "two passes")}
        | {"relative gap in `nc1`": row["gap"]}
        for row in saved["rows"]
    ]
    return block(saved.caption(setting), table(rows))


def fashion() -> str:
    """The measures on two overlaid garments."""
    runs = (saved := load(SCRIPT, "fashion"))["rows"]
    by_name = {name: [r for r in runs if r["run"] == name] for name in (r["run"] for r in runs)}
    shown = [(f"{BOTH}, epoch 1", BOTH, "first"), *((name, name, "last") for name in by_name)]
    rows = [
        {"run": title} | _measures(by_name[name], stage)
        for title, name, stage in [*shown, (f"{BOTH}, held out", BOTH, "test")]
    ]
    setting = (
        f"Two Fashion-MNIST garments overlaid on one canvas, {runs[0]['samples']:,} samples, an "
        f"MLP with 64 features, {runs[0]['epochs']} epochs and a weight decay of 5e-3. Means of "
        f"{len(by_name[BOTH])} seeds, for the first task, on the training samples."
    )
    cosine, expected, control = (
        mean(run[key] for run in by_name[name])
        for name, key in ((CORRELATED, "cosine"), (CORRELATED, "expected"), (BOTH, "cosine"))
    )
    aligned = (
        f"With half the samples forced to equal labels, the two heads' rows for one class have a "
        f"cosine of {cosine:.2f}, where `expected_alignment` says {expected:.2f}. With independent "
        f"labels it is {abs(control):.2f}."
    )
    return block(saved.caption(setting), table(rows), aligned)


def result() -> str:
    """The one result on the method's page."""
    faster = span((ratio(r["two passes"], r["ours"]) for r in load(SCRIPT, "speed")["rows"]), ".1f")
    return block(
        f"With two to eight tasks, its one pass for all measures is {faster} times as fast as the "
        "usual two passes a task for `nc1` alone."
    )


def _measures(runs: list[dict], stage: str) -> dict[str, str]:
    keys = [key for key in runs[0][stage] if "/" in key]
    found = {k.removeprefix("task0/"): f"{mean(run[stage][k] for run in runs):.3f}" for k in keys}
    if stage == "last":
        found["test accuracy"] = f"{mean(run['test']['accuracy'] for run in runs):.1f}%"
    return found
