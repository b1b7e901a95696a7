"""The figures of ReshuffleRomberg."""

from . import block, load, paper, table

SCRIPT, NAME = "reshuffle_romberg", "reshuffle-romberg"
PAPER = {"SGD": "1", "SGD, 2 chains": "at least 1.5", "reshuffling": "1"}
PAPER |= {"reshuffling, 2 chains": "3", "reshuffling, 3 chains": ""}


def orders() -> str:
    """The exact order of each way's bias."""
    rows = [
        {"Order of the bias": problem}
        | {way: f"{slopes[way]:.2f}" if way in slopes else "no bias" for way in PAPER}
        for problem, slopes in paper(NAME)["figures"]["slopes"].items()
    ]
    return table([{"Order of the bias": "the paper"} | PAPER, *rows])


def accuracy() -> str:
    """The error at equal work."""
    short, long, rows = load(SCRIPT, "accuracy"), load(SCRIPT, "longer"), {}
    for run in short["rows"] + long["rows"]:
        cell = f"{run['error']:.2e}{'†' if run['at an edge'] else ''}".replace("e-0", "e-")
        row = rows.setdefault(run[""], {"Epochs, summed over the chains": run[""]})
        row[f"{run['epochs']:,}"] = cell
    setting = (
        "The relative distance to the saddle: the root mean square of 24 seeds (12 in the last "
        "column), with each step tuned on others. A † marks a step at an edge of its grid."
    )
    return block(short.caption(setting, beside=[long]), table(rows.values()))


def coverage() -> str:
    """How often the intervals hold the saddle."""
    saved, rows = load(SCRIPT, "coverage"), {}
    for run in saved["rows"]:
        cell = f"{run['covered']:.1%}, {run['width']:.1e} wide".replace("e-0", "e-")
        rows.setdefault(run["chains"], {"chains": run["chains"]})[f"`bias={run['bias']}`"] = cell
    setting = "The share of 95% intervals that hold the saddle, over 20 seeds."
    return block(saved.caption(setting), table(rows.values()))


def speed() -> str:
    """The time of a step."""
    saved = load(SCRIPT, "speed")
    setting = "A step of two chains on the AUC problem, on one thread."
    return block(saved.caption(setting, "torch"), table(saved["rows"]))


def result() -> str:
    """The one result on the method's page."""
    return block(
        f"On AUC maximisation, two chains have {_less_error(600):.1f} times less error than one "
        f"with a tuned constant step after 600 epochs of work, and {_less_error(2400):.1f} times "
        "less after 2,400."
    )


def _less_error(epochs: int) -> float:
    runs = load(SCRIPT, "accuracy")["rows"] + load(SCRIPT, "longer")["rows"]
    errors = {run[""]: run["error"] for run in runs if run["epochs"] == epochs}
    return errors["1 chain"] / errors["2 chains"]
