"""The figures of the late switch."""

from statistics import mean

from . import block, load, relabel, table


def law() -> str:
    """The law's errors and times."""
    saved = load("late_switch", "law")
    setting = "The mean absolute error on the held-out runs. The plan has up to 100,000 steps."
    return block(saved.caption(setting), table(relabel(saved["rows"])))


def result() -> str:
    """The one result on the method's page."""
    share = mean(row["error"] / row["peer"] for row in load("late_switch", "law")["rows"])
    return block(
        "On held-out loss curves of language models of 25M to 400M parameters, the law's error "
        f"averages {share:.2f} times the published error of the Multi-Power Law."
    )
