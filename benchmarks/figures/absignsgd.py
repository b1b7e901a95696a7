"""The figures of the sign optimizers' step, in docs/benchmarks.md."""

from statistics import mean

from . import block, load, table

OURS, BADAM = "ABSignSGD", "BAdam"


def step() -> str:
    """Each contender's memory and time."""
    saved = load("absignsgd")
    rows = [
        {"": name, "peak MiB": _row(name)["peak MiB"], "÷ weights": float(_row(name)["x weights"])}
        | {"s a step, by round": seconds, "mean ÷ ABSignSGD's": _slower(name)}
        for name, seconds in saved["seconds"].items()
    ]
    return block(saved.caption("", "torch", "transformers", "badam", "trl"), table(rows))


def result() -> str:
    """The one result on the method's page."""
    return block(
        f"On SmolLM2-135M, `ABSignSGD` needs {_memory(OURS, BADAM):.2f} times the memory of BAdam, "
        f"another block-wise optimizer, and its step is {_slower(BADAM):.1f} times as fast."
    )


def _row(name: str) -> dict:
    return next(row for row in load("absignsgd")["table"] if row[""] == name)


def _memory(name: str, peer: str) -> float:
    return _row(name)["peak MiB"] / _row(peer)["peak MiB"]


def _slower(name: str) -> float:
    seconds = load("absignsgd")["seconds"]
    return mean(seconds[name]) / mean(seconds[OURS])
