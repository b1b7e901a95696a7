"""The figures of FedExProx."""

import math
import operator
from statistics import median

from thalweg.compare._statistics import paired_interval

from . import block, claims, load, paper, spread, table

OURS, ADAM, BOTH = "FedExProxStrategy", "FedAdam, tuned", "FedExProx, momentum=True"
RULES = {
    "FedProx": "alpha=1, momentum=False",
    '`"optimal"`': "alpha='optimal', momentum=False",
    '`"stops"`': "alpha='stops', momentum=False",
    '`"grads"`': "alpha='grads', momentum=False",
    '`"grads"` with `momentum=True`': "alpha='grads', momentum=True",
}
SERVERS = {
    "`FedAdam`, default": "FedAdam, default",
    "`FedAdam`, best of 5 learning rates": ADAM,
    "`FedAvgM`, best of 48 settings": "FedAvgM, tuned",
}
SPEEDUPS = {
    "gamma": "planned `γ`",
    "predicted": "predicted",
    "planned": "measured",
    "best": "best `γ` on a grid",
    "rough": "`γ` from smoothness alone",
    "fedavg": "FedAvg, local steps and server step tuned",
}


def aggregation() -> str:
    """The time of the server's step."""
    saved = load("fedexprox", "aggregation")
    setting = "Ten replies of a million floats, on one thread."
    return block(saved.caption(setting, "flwr"), table(saved["rows"]))


def rounds() -> str:
    """The rounds of each rule, and of Flower's strategies."""
    rows = [
        {"": label, "all clients": _rounds(f"{rule}, 10 clients")} for label, rule in RULES.items()
    ]
    rows += [{"": label, "all clients": _rounds(name)} for label, name in SERVERS.items()]
    return block(load("fedexprox", "rounds").caption("", "flwr"), table(rows))


def momentum() -> str:
    """The rounds on eight sets, beside ``momentum=True``."""
    saved, rows = load("fedexprox", "momentum"), []
    ours = _runs(saved.named()[BOTH])
    for name, row in saved.named().items():
        rows.append({"": name, "rounds": spread(runs := _runs(row), ",.0f")})
        if name != BOTH:
            middle, ends = paired_interval([*map(math.log, runs)], [*map(math.log, ours)], 0.95)
            times = "{:.2f} ({:.2f} to {:.2f})".format(*map(math.exp, (middle, *ends)))
            behind = f"{sum(map(operator.gt, runs, ours))} of {len(runs)}"
            rows[-1] |= {
                "÷ the first row's (95% interval)": times,
                "more rounds on": behind,
            }
    setting = "Eight disjoint sets of digits, with the baselines tuned anew on each."
    return block(saved.caption(setting), table(rows))


def network() -> str:
    """The rounds of a small network."""
    saved, rows = load("fedexprox", "network"), {}
    for row in (row for row in saved["rows"] if row["share"] == 1):
        column = f"{row['lr']:g}"
        taken = median(_runs(row))
        cell = taken if taken < math.inf else f"over {row['limit']}"
        rows.setdefault(row[""], {"Local learning rate": row[""]})[column] = cell
    return block(saved.caption("", "flwr"), table(rows.values()))


def check() -> str:
    """The check's claims, and the planner's speed-ups."""
    links = [row for row in paper("fedexprox")["figures"]["speedups"] if row["ratio"] >= 1]
    rows = [
        {"A round trip, in local steps": label} | {f"{one['ratio']:,}": one[key] for one in links}
        for key, label in SPEEDUPS.items()
    ]
    setting = (
        "The speed-up over gradient descent, with each prox solved by `⌈1 + γ·L_max⌉` gradient "
        "steps, and the best constant server step for all:"
    )
    return block(claims("fedexprox"), setting, table(rows))


def result() -> str:
    """The one result on the method's page."""
    return block(
        f"On kernel least squares with 10 clients, it needs {_rounds(OURS):,.0f} rounds where "
        f"Flower's `FedProx` needs {_rounds('FedProx'):,.0f}."
    )


def _runs(row: dict) -> list[float]:
    return [math.inf if taken is None else taken for taken in row["rounds"]]


def _rounds(name: str) -> float:
    return median(_runs(load("fedexprox", "rounds").named()[name]))


def sampled() -> str:
    """The late rounds' accuracy with a part of the clients."""
    saved, rows = load("fedexprox", "sampled"), {}
    for run in saved["rows"]:
        rows.setdefault(run[""], {"": run[""]})[run["data"]] = run["accuracy"]
    setting = (
        "Each round has 3 of 10 clients. A cell is the mean accuracy of rounds 101 to 150: its "
        "median and range over the seeds."
    )
    return block(saved.caption(setting, "flwr"), table(rows.values()))
