"""The figures of AdamAR."""

from . import block, claims, load, paper, ratio, table

NAME, DENSE, SPARSE, LARGE = "adaptive-regularization", "dense fused AdamW", "SparseAdam", 2_000_000


def speed() -> str:
    """A step's time on both tables."""
    saved, rows = load("adaptive_regularization", "step"), {}
    for row in saved["rows"]:
        rows.setdefault(row[""], {"": row[""]})[f"ms at {row['rows']:,} rows"] = row["ms"]
    setting = (
        "Lookup, backward and step on a table of width 32, with 2,048 × 26 fresh Zipf IDs a step, "
        f"on one thread. Medians and ranges of {len(saved['rows'][0]['ms'])} turns."
    )
    dense, sparse = (_faster("AdamAR", baseline) for baseline in (DENSE, SPARSE))
    found = (
        f"At {LARGE:,} rows, `AdamAR` is {dense:.0f} times as fast as dense AdamW, and "
        f"{sparse:.1f} times as fast as `SparseAdam`."
    )
    return block(saved.caption(setting, "torch"), table(rows.values()), found)


def epochs() -> str:
    """The full check's claims, and its AUC epoch by epoch."""
    figures, alike, rows = paper(NAME, full=True)["figures"], {}, []
    for name, scores in figures["epochs"].items():
        alike.setdefault(tuple(scores), []).append(name)
    for scores, names in alike.items():
        tuned = figures["arms"].get(names[0], {}).get("settings") or {}
        rows.append(
            {"Test AUC": "; ".join(names)}
            | {"tuned to": ", ".join(f"{key} {value:g}" for key, value in tuned.items())}
            | {f"epoch {epoch}": f"{score:.4f}" for epoch, score in enumerate(scores, 1)}
        )
    return block(claims(NAME, full=True), table(rows))


def result() -> str:
    """The one result on the method's page."""
    epochs = paper(NAME, full=True)["figures"]["epochs"]
    decayed, plain = epochs["AdamAR"], epochs["AdamAR, lr 0.01, alpha 0"]
    return block(
        f"After {len(plain)} epochs on MovieLens, `AdamAR` has a test AUC of {decayed[-1]:.3f}. "
        f"Without the decay, the AUC falls from {plain[0]:.3f} to {plain[-1]:.3f}."
    )


def _faster(name: str, peer: str) -> float:
    rows = load("adaptive_regularization", "step")["rows"]
    times = {row[""]: row["ms"] for row in rows if row["rows"] == LARGE}
    return ratio(times[peer], times[name])
