"""The figures of DeepMatrixImputer."""

from statistics import median

from . import block, load, span, spread, table

OURS, SOFT, ITERATIVE = "depth 3", "SoftImpute", "IterativeImputer"
DATA = {
    "synthetic": "300 × 300 of rank 5, 10%",
    "digits": "digits, 60%",
    "photo": "a photo, 30%",
    "volcano": "a volcano, 20%",
    "movielens": "MovieLens-100k, 80%",
}


def peers() -> str:
    """The error and the time on each data set."""
    saved, rows = load("completion", "peers"), []
    for data, label in DATA.items():
        cells = dict.fromkeys((OURS, "depth 2", SOFT, ITERATIVE), "not run")
        for name, (error, seconds) in _race(data).items():
            cells[name] = f"**{error:#.4g}** in {spread(seconds)}"
        rows.append({"data, share observed": label} | cells)
    setting = (
        "The RMSE on the hidden entries of one mask, and the seconds on one thread: the median and "
        "range of five turns, or one run where that takes over 15."
    )
    return block(saved.caption(setting, "fancyimpute", "scikit-learn"), table(rows))


def tables() -> str:
    """The errors and the time on real tables."""
    saved, rows = load("completion", "tables"), {}
    for row in saved["rows"]:
        cell = f"{row['RMSE']:.3f}" + ("" if row["wrong"] is None else f", {row['wrong']:.0%}")
        if row["method"] != "column means":
            cell += f" in {row['seconds']:.2g} s"
        rows.setdefault(row["data"], {"": row["data"]})[row["method"]] = cell
    setting = (
        "15% of the cells are hidden, under one mask. A cell has the numbers' RMSE in standard "
        "deviations, the share of wrong categories, and the CPU time on one thread. `linear` is "
        "the default `IterativeImputer`, and `forest` is five rounds of it with random forests of "
        "50 trees. Both get standardised columns and an indicator for each category. That suits "
        "their categories badly, since an indicator is predicted from the others' first guesses."
    )
    ours, forest = (
        [row for row in saved["rows"] if row["method"] == name]
        for name in ("DeepMatrixImputer", "forest")
    )
    errors = [a["RMSE"] / b["RMSE"] for a, b in zip(ours, forest, strict=True)]
    speeds = [b["seconds"] / a["seconds"] for a, b in zip(ours, forest, strict=True)]
    found = (
        f"Its error is {min(errors):.2f} to {max(errors):.2f} times the forest's, and it is "
        f"{min(speeds):.0f} to {max(speeds):.0f} times as fast."
    )
    return block(saved.caption(setting, "scikit-learn"), table(rows.values()), found)


def scaling() -> str:
    """Time and memory against the number of entries."""
    saved = load("completion", "scaling")
    return block(saved.caption("A fit on sparse input of rank 5."), table(saved["rows"]))


def result() -> str:
    """The one result on the method's page."""
    faster = span((_faster(data, SOFT) for data in DATA), ".0f")
    return block(
        f"It has a lower error than tuned SoftImpute on {_wins(SOFT)} of {len(DATA)} matrices, "
        f"and is {faster} times as fast."
    )


def _race(data: str) -> dict[str, tuple[float, list[float]]]:
    rows = [row for row in load("completion", "peers")["rows"] if row["data"] == data]
    return {row["method"]: (min(row["RMSE of each fill"]), row["seconds"]) for row in rows}


def _wins(*peers: str) -> int:
    races = map(_race, DATA)
    return sum(all(race[OURS][0] <= race[p][0] for p in peers if p in race) for race in races)


def _faster(data: str, peer: str) -> float:
    race = _race(data)
    return median(race[peer][1]) / median(race[OURS][1])
