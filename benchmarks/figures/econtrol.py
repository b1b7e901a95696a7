"""The figures of EControl."""

from statistics import median

from . import block, claims, load, paper, spread, table

DDP, POWER, AVERAGING = "DDP all-reduce", "PowerSGD", "DDP, with dual averaging"
OURS = ("EControl", "classic")


def step() -> str:
    """The time of one process's step."""
    saved = load("econtrol", "step")
    setting = 'One thread, at 4.2M weights, with `feedback="econtrol"`.'
    return block(saved.caption(setting), table(saved["rows"]))


def link() -> str:
    """The steps, bytes and seconds to the gap."""
    sent, slow, fast = (load("econtrol", part) for part in ("bytes", "link", "loopback"))
    rows = [
        {"": name, "lr": f"{row['lr']:g}", "steps": median(row["steps"])}
        | {"not zero": f"{median(row['density']):.0%}"}
        | {"MB": spread(size / 1e6 for size in row["bytes"])}
        | {"s at 10 Mbit/s": slow.named().get(name, {}).get("seconds")}
        | {"s on loopback": fast.named().get(name, {}).get("seconds")}
        for name, row in sent.named().items()
    ]
    density = sent["rows"][0]["optimum's density"]
    setting = f"At the optimum, {density:.0%} of the weights are not zero."
    findings = (
        f"At 10 Mbit/s the best setting is {_less('link', POWER):.0f} times as fast as PowerSGD. "
        "Of the gain over DDP, a factor of "
        f"{_less('bytes', DDP, AVERAGING):.1f} is dual averaging's shorter run, which needs no "
        "compression. `TopK` with its default, classic feedback sends "
        f"{_less('bytes', DDP, 'classic, TopK'):.0f} times fewer bytes than DDP, and "
        f"{_less('bytes', POWER, 'classic, TopK'):.0f} times fewer than PowerSGD."
    )
    return block(sent.caption(setting, "torch", beside=(slow, fast)), table(rows), findings)


def network(part: str) -> str:
    """The accuracy of a small network, by feedback or by hook."""
    saved, rows = load("econtrol", part), {}
    for row in saved["rows"]:
        cell = spread(row["accuracy"], ".1%")
        cell += f", {row['bytes'] / 1000:,.1f} kB" if "bytes" in row else ""
        rows.setdefault(row[""], {"": row[""]})[row["data"]] = cell
    return block(saved.caption("", "torch"), table(rows.values()))


def check() -> str:
    """The check's claims, and its race."""
    rows = [
        {"": name, "final gap": f"{arm['means']['test']:.4f}"}
        | {"not zero": f"{arm['means']['density']:.0%}"}
        | {"steps to 0.01": arm["means"].get("steps") or "not reached"}
        for name, arm in paper("econtrol")["figures"]["arms"].items()
    ]
    return block(claims("econtrol"), table(rows))


def result() -> str:
    """The one result on the method's page."""
    fewer, faster = _less("bytes", DDP), _less("link", DDP)
    return block(
        f"On a sparse linear classifier, the best setting sends {fewer:.0f} times fewer bytes than "
        f"DDP to reach the same loss, and is {faster:.0f} times as fast over a 10 Mbit/s link."
    )


def _less(part: str, peer: str, ours: str | tuple[str, ...] = OURS) -> float:
    """Return the peer's cost over ours. Each side is the best of the rows whose names begin so."""
    rows, cost = load("econtrol", part).named(), "bytes" if part == "bytes" else "seconds"
    theirs, own = (
        min(median(row[cost]) for name, row in rows.items() if name.startswith(side))
        for side in (peer, ours)
    )
    return theirs / own
