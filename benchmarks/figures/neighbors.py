"""The figures of DenoisedNeighbors."""

from statistics import median

from . import block, load, pick, relabel, table

OURS = "DenoisedNeighbors"
PCA = ("scikit-learn PCA + NearestNeighbors", "FAISS PCA32,Flat")


def speed() -> str:
    """The search and the fit."""
    search, fit = load("neighbors", "search"), load("neighbors", "fit")
    setting = (
        "A search for 10 neighbours of each of 2,000 queries among 50,000 × 768 in float32; then "
        "fits alone. The data has rank 32 and noise of 0.2, and the baselines get the rank. "
        "Medians and ranges of turns on one thread."
    )
    caption = search.caption(setting, "scikit-learn", "faiss-cpu", beside=[fit])
    fits = relabel(pick(fit["rows"], "", "ours, s", "peer, s"))
    return block(caption, table(search["rows"]), table(fits))


def recall() -> str:
    """The recall on noisy digits."""
    saved = load("neighbors", "recall")
    columns = ("noise", "raw search", "ours", "tuned PCA", "project", "split", "expected_recall")
    setting = (
        "Recall of the clean neighbour among 4,000 MNIST digits (LeCun, Cortes and Burges) with "
        "pixels from 0 to 1, over 3 × 1,000 queries. PCA's rank is the best of 12 on these very "
        'queries. The split is at the rank of `"project"`.'
    )
    rows = [row | {"noise": f"{row['noise']:g}"} for row in pick(saved["rows"], *columns)]
    return block(saved.caption(setting), table(rows))


def memory() -> str:
    """The peak memory on large files."""
    saved = load("neighbors", "memory")
    setting = (
        "The peak on a float32 .npy: the arrays of a fit, and the whole process of the command "
        "with 500 queries."
    )
    return block(saved.caption(setting), table(saved["rows"]))


def result() -> str:
    """The one result on the method's page."""
    return block(
        f"On 50,000 noisy rows of 768 columns, it answers {_faster(*PCA):.1f} times as many "
        "queries a second as the faster of scikit-learn's and FAISS's PCA search, at equal recall."
    )


def _faster(*peers: str) -> float:
    rates = {n: median(row["queries/s"]) for n, row in load("neighbors", "search").named().items()}
    return rates[OURS] / max(rates[peer] for peer in peers)


def clean() -> str:
    """The true neighbours that are found in data with no added noise."""
    saved, rows = load("neighbors", "clean"), {}
    for run in saved["rows"]:
        rows.setdefault(run[""], {"": run[""]})[f"{run['rows']:,} rows"] = f"{run['found']:.1%}"
    setting = (
        "This is the share of the 10 true neighbours that the defaults find in sentence embeddings "
        "and images with no added noise."
    )
    return block(saved.caption(setting), table(rows.values()))
